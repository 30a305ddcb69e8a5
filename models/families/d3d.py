"""D3D: a Qwen3 that was trained on to fill a block of mask tokens in one pass, and needs nothing of the target's.

A block's rows see the text and each other. The text passes through the same layers, in segments that are causal.
"""

from typing import Any, NamedTuple

import transformers

from foredraft.decoding.drafter.block_planner import BlockShape
from foredraft.decoding.errors import StartupError
from foredraft.models.families.blocks import CANDIDATES, Config, head_norms, self_attention
from foredraft.models.families.llama import llama_decoder
from foredraft.models.families.rope import rope_table
from foredraft.models.program.builder import Builder
from foredraft.models.program.operations import Operation
from foredraft.models.weights.tensors import Weights
from foredraft.text.configs.supported import check_options

BLOCK_ROWS = 16  # No checkpoint says. Its makers train and decode with this.
DEFAULT_MASK = 151669  # Theirs too: the first row that Qwen3's tokenizer leaves unused.


class D3dConfig(NamedTuple):
    layer: Config
    block: BlockShape
    has_head_norms: bool  # One that was made from a Llama has none.


def read_config(name: str, settings: dict[str, Any]) -> D3dConfig:
    layer = transformers.Qwen3Config.from_dict(settings | {"model_type": "qwen3"})
    check_options(name, layer.to_dict())
    if "sliding_attention" in (layer.layer_types or ()):
        raise StartupError(f"{name} has sliding layers, which D3D does not define for a block")
    mask = DEFAULT_MASK if settings.get("mask_token_id") is None else settings["mask_token_id"]
    if not isinstance(mask, int) or not 0 <= mask < layer.vocab_size:
        raise StartupError(f"the mask token {mask!r} of {name} is not among its {layer.vocab_size}: set mask_token_id")
    return D3dConfig(layer, BlockShape(BLOCK_ROWS, BLOCK_ROWS - 1, mask), settings.get("use_qk_norm", True))


def d3d(b: Builder, config: D3dConfig, w: Weights) -> None:
    """Drafts blocks.

    The output of a slot is [its candidates' logits | their tokens], for the token at the slot's own position.
    """
    c, rope = config.layer, rope_table(b, config.layer)

    def attend(_layer: int, attention: Weights, x: Operation) -> Operation:
        norms = head_norms(c, attention) if config.has_head_norms else None
        return self_attention(b, c, attention, x, c.attention_bias, rope=rope, norms=norms, causal=False)

    b.top_k(llama_decoder(b, c, w, attend), min(CANDIDATES, c.vocab_size))
