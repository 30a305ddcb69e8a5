"""The Triton kernels, as the block drafter calls them. Its few layers are launched one by one, with no graph."""

from collections.abc import Sequence

import torch

from foredraft.decoding.batch import PAGE_SIZE, Segment
from foredraft.models.backends.gpu import linear
from foredraft.models.backends.gpu.attention import attend, rows_per_run
from foredraft.models.backends.gpu.cache import store
from foredraft.models.backends.gpu.layout import Layout
from foredraft.models.backends.gpu.rowwise import Norm
from foredraft.models.drafters.block.checkpoint import BlockCheckpoint
from foredraft.models.drafters.block.model import Linear


class GpuKernels:
    def __init__(self, checkpoint: BlockCheckpoint, device: str) -> None:
        self._config, shape = checkpoint.config, checkpoint.config.shape
        self._device, self._dtype = torch.device(device), checkpoint.embedding.dtype
        self.page_bytes = shape.values_per_page * self._dtype.itemsize
        self._rope = self._config.rope_table()[0].to(self._device)
        self._query_norms, self._key_norms = (
            [Norm(weight.to(self._device, torch.float32), self._config.layer.rms_norm_eps) for weight in weights]
            for weights in map(checkpoint.head_norms, "qk")
        )
        self.reserve(1)
        run = rows_per_run(self._config.layer.num_attention_heads, self._cache)
        self._layout = Layout(self._device, shape.context_length, run)

    def place(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(self._device, torch.float32)

    def linear(self, weight: torch.Tensor, bias: torch.Tensor | None) -> Linear:
        layer = linear.Linear(weight.to(self._device, self._dtype), None if bias is None else self.place(bias))
        return lambda x: linear.linear(x, layer)

    def reserve(self, pages: int) -> None:
        shape = self._config.shape
        size = (shape.layers, 2, pages, shape.kv_heads, PAGE_SIZE, shape.head_size)
        self._cache = torch.empty(size, dtype=self._dtype, device=self._device)

    def locate(self, segments: Sequence[Segment]) -> Layout:
        self._layout.fill(segments, self._cache.shape[2])
        return self._layout

    def store(self, layer: int, rows: Layout, kv: torch.Tensor) -> None:
        store(kv[None], self._cache[layer], rows, self._rope, None, self._key_norms[layer])

    def attend(self, layer: int, rows: Layout, qkv: torch.Tensor) -> torch.Tensor:
        config, cache = self._config, self._cache[layer]
        queries = store(qkv[None], cache, rows, self._rope, self._query_norms[layer], self._key_norms[layer])
        return attend(queries, cache, rows, config.shape.head_size**-0.5, config.windows[layer], config.causal[layer])
