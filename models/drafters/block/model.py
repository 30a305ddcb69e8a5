"""The block drafter's network. Products and attention run on our kernels, and the rest in torch.

Its layers are Qwen3's, but for what they attend to. The text before the block never passes through them: each layer
takes its keys and values there straight from the target's features.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
import torch.nn.functional as F
from transformers.activations import ACT2FN

from foredraft.decoding.batch import Segment
from foredraft.models.drafters.block.checkpoint import BlockCheckpoint
from foredraft.models.drafters.block.config import Refinements
from foredraft.models.runner import flatten

CANDIDATES = 64  # For each slot, where no selector names a number. Only these leave the device.
Linear = Callable[[torch.Tensor], torch.Tensor]


class Kernels(Protocol):
    """Attention applies the norms of queries and keys, and RoPE."""

    page_bytes: int

    def place(self, tensor: torch.Tensor) -> torch.Tensor:
        """On the device, and in the type of its activations."""

    def linear(self, weight: torch.Tensor, bias: torch.Tensor | None) -> Linear: ...

    def reserve(self, pages: int) -> None: ...

    def locate(self, segments: Sequence[Segment]) -> Any: ...

    def store(self, layer: int, rows: Any, kv: torch.Tensor) -> None: ...

    def attend(self, layer: int, rows: Any, qkv: torch.Tensor) -> torch.Tensor:
        """Stores the rows' keys and values first."""


class Slots(NamedTuple):
    """What a pass says of each slot, on the host."""

    tokens: np.ndarray  # int64 [slots, candidates]
    logits: np.ndarray  # float32 [slots, candidates]
    queries: np.ndarray  # float32 [slots, the selector's rank or 0]


class _Reader:
    def __init__(self, checkpoint: BlockCheckpoint, kernels: Kernels) -> None:
        self.checkpoint, self.kernels, self.layer = checkpoint, kernels, checkpoint.config.layer

    def linear(self, outputs: dict[str, int], inputs: int, biased: bool = False) -> Linear:
        """The named projections of one input, joined."""
        read = self.checkpoint.read
        weight = torch.cat([read(f"{name}.weight", size, inputs) for name, size in outputs.items()])
        bias = torch.cat([read(f"{name}.bias", size) for name, size in outputs.items()]) if biased else None
        return self.kernels.linear(weight, bias)

    def vector(self, name: str) -> torch.Tensor:
        return self.kernels.place(self.checkpoint.read(f"{name}.weight", self.layer.hidden_size))

    def norm(self, name: str) -> Linear:
        weight, epsilon = self.vector(name), self.layer.rms_norm_eps
        return lambda x: F.rms_norm(x, weight.shape, weight, epsilon)


class _Convolution:
    """DFlash2 mixes each row with the few before it in its block, on the way into a sublayer and on the way out.

    A tap's weight is a learnt one for each channel, plus one for each group of channels that the row itself gives.
    """

    def __init__(self, reader: _Reader, name: str, sizes: Refinements) -> None:
        width, taps = reader.layer.hidden_size, sizes.conv_kernel_size
        groups = width // sizes.conv_group_size
        base = reader.checkpoint.read(f"{name}.base_kernel", 2, taps, width)
        self._base = reader.kernels.place(base).unflatten(2, (groups, -1))
        self._project = reader.linear({f"{name}.kernel_projection": 2 * taps * groups}, width)

    def around(self, sublayer: Linear, x: torch.Tensor, offsets: torch.Tensor) -> torch.Tensor:
        """`offsets` is each row's place in its block."""
        dynamic = self._project(x).reshape(len(x), *self._base.shape[:3], 1)
        inward, outward = (self._base + dynamic).flatten(3).unbind(1)  # Each [rows, taps, width].
        return self._mix(sublayer(self._mix(x, inward, offsets)), outward, offsets)

    @staticmethod
    def _mix(x: torch.Tensor, weights: torch.Tensor, offsets: torch.Tensor) -> torch.Tensor:
        mixed = weights[:, 0] * x
        for back in range(1, weights.shape[1]):
            mixed += torch.where(offsets[:, None] >= back, weights[:, back] * x.roll(back, 0), 0)
        return mixed


class _Layer:
    def __init__(self, reader: _Reader, index: int) -> None:
        config, layer, name = reader.checkpoint.config, reader.layer, f"layers.{index}"
        width, inner, biased = layer.hidden_size, layer.intermediate_size, getattr(layer, "attention_bias", False)
        queries, keys = (n * config.shape.head_size for n in (layer.num_attention_heads, config.shape.kv_heads))
        key_and_value = {f"{name}.self_attn.k_proj": keys, f"{name}.self_attn.v_proj": keys}
        self._index, self._kernels, self._activation = index, reader.kernels, ACT2FN[layer.hidden_act]
        self._kv = reader.linear(key_and_value, width, biased)
        self._qkv = reader.linear({f"{name}.self_attn.q_proj": queries} | key_and_value, width, biased)
        self._output = reader.linear({f"{name}.self_attn.o_proj": width}, queries, biased)
        self._up = reader.linear({f"{name}.mlp.gate_proj": inner, f"{name}.mlp.up_proj": inner}, width)
        self._down = reader.linear({f"{name}.mlp.down_proj": width}, inner)
        self._norms = [reader.norm(f"{name}.{part}_layernorm") for part in ("input", "post_attention")]
        sizes = config.refinements
        self._convolutions = [
            _Convolution(reader, f"{name}.{part}_conv", sizes) if sizes else None for part in ("attention", "mlp")
        ]

    def remember(self, features: torch.Tensor, rows: Any) -> None:
        self._kernels.store(self._index, rows, self._kv(features))

    def __call__(self, x: torch.Tensor, rows: Any, offsets: torch.Tensor) -> torch.Tensor:
        def attention(normed: torch.Tensor) -> torch.Tensor:
            return self._output(self._kernels.attend(self._index, rows, self._qkv(normed)))

        def mlp(normed: torch.Tensor) -> torch.Tensor:
            gate, up = self._up(normed).chunk(2, 1)
            return self._down(self._activation(gate) * up)

        for sublayer, norm, convolution in zip((attention, mlp), self._norms, self._convolutions, strict=True):
            x = x + (convolution.around(sublayer, norm(x), offsets) if convolution else sublayer(norm(x)))
        return x


class BlockModel:
    def __init__(self, checkpoint: BlockCheckpoint, kernels: Kernels) -> None:
        self.config = config = checkpoint.config
        self.page_bytes, self.reserve, self._kernels = kernels.page_bytes, kernels.reserve, kernels
        reader = _Reader(checkpoint, kernels)
        self._layers = [_Layer(reader, index) for index in range(config.shape.layers)]
        self._feature_weight, self._final_norm = reader.vector("hidden_norm"), reader.norm("norm")
        self._embedding = checkpoint.embedding
        head, ids = checkpoint.head()
        self._head, self._ids = kernels.linear(head, None), ids.numpy()
        self._candidates, self._query = min(CANDIDATES, len(head)), None
        if sizes := config.refinements:
            name, size = "candidate_selector", (config.layer.vocab_size, sizes.selector_rank)
            self._candidates = sizes.selector_top_k
            self._query = reader.linear({f"{name}.hidden_projection": size[1]}, config.layer.hidden_size)
            self._before, self._after = (
                checkpoint.read(f"{name}.{side}_codebook.weight", *size) for side in ("predecessor", "successor")
            )
        checkpoint.check_all_read()

    def remember(self, segments: Sequence[Segment], features: np.ndarray) -> None:
        """`features` has a row for each position of the segments, normalised but not yet weighted."""
        rows = self._kernels.locate(segments)
        weighted = self._kernels.place(torch.from_numpy(features)) * self._feature_weight
        for layer in self._layers:
            layer.remember(weighted, rows)

    def draft(self, blocks: Sequence[Segment]) -> Slots:
        """The outputs of all blocks, in order."""
        rows = self._kernels.locate(blocks)
        tokens, _, wanted = map(torch.from_numpy, flatten(blocks))
        x = self._kernels.place(self._embedding[tokens]) * self.config.embedding_scale
        offsets = torch.cat([torch.arange(len(block.tokens)) for block in blocks]).to(x.device)
        for layer in self._layers:
            x = layer(x, rows, offsets)
        x = self._final_norm(x[wanted.to(x.device)])
        logits, outputs = self._head(x).topk(self._candidates)
        logits = logits.float() * self.config.logit_scale
        if cap := self.config.logit_cap:
            logits = cap * torch.tanh(logits / cap)
        queries = self._query(x) if self._query else x[:, :0]
        return Slots(self._ids[outputs.cpu().numpy()], logits.cpu().numpy(), queries.float().cpu().numpy())

    def scores(self, slots: Slots, slot: int, previous: int) -> np.ndarray:
        """The logits of a slot's candidates. DFlash2's selector adds how well each follows the `previous` token."""
        if self._query is None:
            return slots.logits[slot]
        successors = self._after[torch.from_numpy(slots.tokens[slot])].float().numpy()
        return slots.logits[slot] + successors @ (self._before[previous].float().numpy() * slots.queries[slot])
