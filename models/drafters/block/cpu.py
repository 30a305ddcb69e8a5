"""The CPU kernels, as the block drafter calls them."""

from collections.abc import Sequence

import numpy as np
import torch

from foredraft.decoding.batch import Segment
from foredraft.models.backends.cpu.attention import Attention, Rows, attend, store
from foredraft.models.backends.cpu.cache import Cache
from foredraft.models.backends.cpu.packing import stack
from foredraft.models.backends.cpu.projection import Projection
from foredraft.models.backends.cpu.team import Team
from foredraft.models.drafters.block.checkpoint import BlockCheckpoint
from foredraft.models.drafters.block.model import Linear
from foredraft.models.runner import flatten


class CpuKernels:
    def __init__(self, checkpoint: BlockCheckpoint, threads: int, quantize: bool) -> None:
        config, shape = checkpoint.config, checkpoint.config.shape
        self._team, self._quantize = Team(threads), quantize
        self._cache = Cache(shape, config.layer.num_attention_heads, threads)
        self.page_bytes = self._cache.page_bytes
        self._attention = Attention(
            heads=config.layer.num_attention_heads,
            kv_heads=shape.kv_heads,
            head_size=shape.head_size,
            epsilon=np.float32(config.layer.rms_norm_eps),
            query_norm=stack(checkpoint.head_norms("q")),
            key_norm=stack(checkpoint.head_norms("k")),
            scale=np.full(shape.layers, shape.head_size**-0.5, np.float32),
            window=np.array([window or shape.context_length for window in config.windows], np.int64),
            causal=np.array(config.causal, bool),
            rope_kind=np.zeros(shape.layers, np.int64),
            rope=config.rope_table().numpy(),
        )

    def place(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.float()

    def linear(self, weight: torch.Tensor, bias: torch.Tensor | None) -> Linear:
        projection = Projection(weight, bias, self._team, self._quantize)
        return lambda x: torch.from_numpy(projection(x.numpy()))

    def reserve(self, pages: int) -> None:
        self._cache.reserve(pages)

    def locate(self, segments: Sequence[Segment]) -> Rows:
        return self._cache.locate(segments, flatten(segments)[1])

    def store(self, layer: int, rows: Rows, kv: torch.Tensor) -> None:
        self._team.run(store, self._attention._replace(heads=0), layer, rows, kv.contiguous().numpy(), self._cache.kv)

    def attend(self, layer: int, rows: Rows, qkv: torch.Tensor) -> torch.Tensor:
        attention, cache = self._attention, self._cache
        arguments = (attention, layer, rows, qkv.contiguous().numpy(), cache.kv)
        out = np.empty((len(qkv), attention.heads * attention.head_size), np.float32)
        self._team.run(store, *arguments)
        self._team.run(attend, *arguments, cache.workspace, out)
        return torch.from_numpy(out)
