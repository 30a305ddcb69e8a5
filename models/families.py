"""The architectures that Foredraft computes correctly, and where transformers keeps the parts of each."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

from foredraft.decoding.batch import PAGE_SIZE
from foredraft.decoding.errors import StartupError

# 'dynamic' departs from 'default' only beyond max_position_embeddings, which no request reaches. 'longrope' is
# missing because it switches frequencies by the longest sequence in the batch.
ROPE_TYPES = ("default", "linear", "dynamic", "yarn", "llama3")


@dataclass(frozen=True)
class Family:
    """Paths of modules; the defaults are Llama's. An empty path is a part that the family lacks."""

    # From the model:
    layers: str = "model.layers"
    position_embedding: str = ""
    before_head: str = "model.norm"
    # From a layer:
    before_attention: str = "input_layernorm"
    attention: str = "self_attn"
    after_attention: str = ""
    before_mlp: str = "post_attention_layernorm"
    up: tuple[str, ...] = ("mlp.gate_proj", "mlp.up_proj")
    down: str = "mlp.down_proj"
    after_mlp: str = ""
    # From its attention:
    qkv: tuple[str, ...] = ("q_proj", "k_proj", "v_proj")
    output: str = "o_proj"

    activation_key: str = "hidden_act"
    epsilon_key: str = "rms_norm_eps"
    norm_offset: float = 0.0  # Added to the weights of every norm.
    window: Callable[[Any], int | None] = lambda attention: getattr(attention, "sliding_window", None)
    logit_cap: Callable[[Any], float | None] = lambda config: None


LLAMA = Family()
FAMILIES = {
    "llama": LLAMA,
    "qwen2": LLAMA,
    "qwen3": LLAMA,
    "mistral": replace(LLAMA, window=lambda attention: attention.config.sliding_window),
    "gemma3_text": Family(
        after_attention="post_attention_layernorm",
        before_mlp="pre_feedforward_layernorm",
        after_mlp="post_feedforward_layernorm",
        activation_key="hidden_activation",
        norm_offset=1.0,
        logit_cap=lambda config: config.final_logit_softcapping,
    ),
    "gpt2": Family(
        layers="transformer.h",
        position_embedding="transformer.wpe",
        before_head="transformer.ln_f",
        before_attention="ln_1",
        attention="attn",
        before_mlp="ln_2",
        up=("mlp.c_fc",),
        down="mlp.c_proj",
        qkv=("c_attn",),
        output="c_proj",
        activation_key="activation_function",
        epsilon_key="layer_norm_epsilon",
    ),
}


def find(owner: Any, path: str) -> Any:
    """The module at a dotted path, or None."""
    return reduce(lambda module, name: getattr(module, name, None), path.split("."), owner)


def check_architecture(name: str, model_type: str | None) -> None:
    if model_type not in FAMILIES:
        raise StartupError(f"{name} has the architecture {model_type!r}; supported are {', '.join(FAMILIES)}")


def check_options(name: str, config: Any) -> None:
    for option in ("quantization_config", "use_bidirectional_attention", "add_cross_attention"):
        if getattr(config, option, None):
            raise StartupError(f"{name} sets {option}, which is not supported")
    if not getattr(config, "is_causal", True):
        raise StartupError(f"{name} turns is_causal off, which is not supported")
    for kind in getattr(config, "layer_types", None) or ():
        if kind not in ("full_attention", "sliding_attention"):
            raise StartupError(f"{name} has layers of type {kind!r}, which are not supported")
    rope = getattr(config, "rope_parameters", None) or {}
    for parameters in [rope] if "rope_type" in rope else filter(None, rope.values()):
        if (kind := parameters["rope_type"]) not in ROPE_TYPES:
            raise StartupError(f"{name} uses {kind!r} RoPE scaling; supported are {', '.join(ROPE_TYPES)}")


@dataclass(frozen=True)
class Shape:
    vocab_size: int
    context_length: int
    layers: int
    kv_heads: int
    head_size: int

    @classmethod
    def of(cls, config: Any) -> "Shape":
        heads = config.num_attention_heads
        return cls(
            vocab_size=config.vocab_size,
            context_length=config.max_position_embeddings,
            layers=config.num_hidden_layers,
            kv_heads=getattr(config, "num_key_value_heads", None) or heads,
            head_size=getattr(config, "head_dim", None) or config.hidden_size // heads,
        )

    @property
    def values_per_page(self) -> int:
        return 2 * self.layers * self.kv_heads * self.head_size * PAGE_SIZE
