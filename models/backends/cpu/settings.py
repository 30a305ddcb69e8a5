"""From an operation to the record that holds its settings for a kernel."""

import numpy as np
import torch

from foredraft.models.backends.cpu.activations import PackedActivation
from foredraft.models.backends.cpu.attention import PackedAttention
from foredraft.models.backends.cpu.cache import Cache
from foredraft.models.backends.cpu.conv import PackedConv
from foredraft.models.backends.cpu.records import Floats
from foredraft.models.backends.cpu.routing import PackedRouting
from foredraft.models.backends.cpu.scan import PackedScan
from foredraft.models.backends.cpu.states import States
from foredraft.models.backends.cpu.tile import tile_function
from foredraft.models.program import operations as ops

NO_WINDOW = 2**40


class Settings:
    """Makes the records of operations. A record is valid for as long as `constants` lives."""

    def __init__(self, cache: Cache, states: States) -> None:
        self._cache, self._states = cache, states
        self.constants: list[np.ndarray] = []

    def keep(self, constant: torch.Tensor | None) -> Floats:
        if constant is None:
            return Floats()
        self.constants.append(array := constant.contiguous().numpy())
        return Floats.of(array)

    def attention(self, op: ops.Attention) -> PackedAttention:
        query_norm, key_norm, epsilon, norms_values = op.norms or (None, None, 0.0, False)
        return PackedAttention(
            tile_function=tile_function(),
            heads=op.heads.queries,
            kv_heads=op.heads.kv,
            head_size=op.heads.size,
            plane_offset=self._cache.plane_offsets[op.plane],
            value_bytes=self._cache.value_bytes,
            query_norm=self.keep(query_norm),
            key_norm=self.keep(key_norm),
            epsilon=epsilon,
            rope=self.keep(op.rope),
            rope_pairs=0 if op.rope is None else op.rope.shape[2],
            scale=op.scale,
            cap=op.cap or 0.0,
            window=op.window or NO_WINDOW,
            causal=op.causal,
            sinks=self.keep(op.sinks),
            norms_values=norms_values,
            slides=self._cache.planes[op.plane].slides,
            stores=not op.shares,
        )

    def routing(self, routing: ops.Routing) -> PackedRouting:
        scales, bias, groups = self.keep(routing.scales), self.keep(routing.bias), (routing.groups, routing.kept_groups)
        return PackedRouting(routing.top_k, routing.sigmoid, routing.renormalize, scales, bias, *groups)

    def conv(self, op: ops.Conv) -> PackedConv:
        weight, bias, activation = self.keep(op.weight), self.keep(op.bias), PackedActivation.of(op.function)
        return PackedConv(len(op.weight), op.width, *self._offsets(op), weight, bias, activation)

    def scan(self, op: ops.Scan) -> PackedScan:
        constants = (self.keep(op.rates), self.keep(op.step_bias), self.keep(op.skip))
        return PackedScan(*op.heads, op.delta_rule, ops.L2_EPSILON, *self._offsets(op), *constants, *op.step_limits)

    def _offsets(self, op: ops.Recurrent) -> tuple[int, int]:
        return self._states.slot_offsets[op.plane], self._states.entry_offsets[op.plane]
