"""The runner around a model of transformers.

Each row of a pass is a text of one token to the model, with its position, so the batch is [rows, 1]. Only attention
then joins a row to others. A layer that mixes neighbours or counts them sees none, at any position and in any batch,
so the check at load meets its error in the first few rows.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from transformers import PreTrainedModel

from foredraft.decoding.batch import NO_STATE, ONE_STATE, PAGE_SIZE, Segment, StateSizes, whole_text
from foredraft.models.backends.torch.runner import locate
from foredraft.models.generic.attention import IMPLEMENTATION, Pass, Plane, UnpageableError, current_pass
from foredraft.models.runner import NO_SLIDING, Batch, PackedRows, Result, Shape


class GenericRunner:
    """Runs a model of transformers over a paged KV cache.

    `rope_anchor` is a position that every pass has a spare row at, for RoPE that goes by the largest one.
    """

    kernels = "transformers"
    state_bytes = NO_STATE
    sliding = NO_SLIDING

    def __init__(self, model: PreTrainedModel, context_length: int, rope_anchor: int | None = None) -> None:
        model.set_attn_implementation(IMPLEMENTATION)
        self._model, self._device, self._rope_anchor = model, model.device, rope_anchor
        self._planes: list[Plane] = []
        logits = self._forward([whole_text([0, 0], 1)], adds_planes=True)
        if not self._planes:
            raise UnpageableError("its layers do not go through transformers' attention interface")
        self.shape = Shape(logits.shape[1], context_length)
        self.page_bytes = PAGE_SIZE * sum(plane.keys[0].nbytes + plane.values[0].nbytes for plane in self._planes)

    def reserve(self, pages: int, states: StateSizes = ONE_STATE, sliding_pages: int | None = None) -> None:
        for size in (0, pages):  # Never two caches at once.
            self._planes = [plane.resized(size) for plane in self._planes]

    def run(self, batch: Batch) -> Result:
        batch.meanwhile()
        return Result(self._forward(batch.segments))

    def run_shifted(self, segments: Sequence[Segment], shifts: Sequence[int]) -> np.ndarray:
        """The logits of a pass in which the model is told positions higher by each segment's shift.

        So the check at load reaches the end of the context without reading a text of that length.
        """
        return self._forward(segments, np.repeat(shifts, [len(segment.tokens) for segment in segments]))

    @torch.no_grad()
    def _forward(
        self, segments: Sequence[Segment], shifts: np.ndarray | int = 0, adds_planes: bool = False
    ) -> np.ndarray:
        rows = PackedRows.of(segments)
        columns = [rows.tokens, rows.positions + shifts, rows.wanted]
        if self._rope_anchor is not None:
            columns[:2] = np.append(columns[0], 0), np.append(columns[1], self._rope_anchor)
        tokens, positions, wanted = (torch.from_numpy(column).to(self._device) for column in columns)

        def take_wanted(_head: torch.nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
            return (inputs[0][wanted], *inputs[1:])

        this_pass = Pass(locate(segments, self._device), positions, self._planes, adds_planes)
        earlier = current_pass.set(this_pass)
        try:
            with self._model.get_output_embeddings().register_forward_pre_hook(take_wanted):
                output = self._model(input_ids=tokens[:, None], position_ids=positions[:, None], use_cache=False)
        finally:
            current_pass.reset(earlier)
        if this_pass.calls != len(self._planes):
            raise UnpageableError("its layers do not all run for every token")
        if output.logits.shape[:-1] != (len(wanted), 1):
            raise UnpageableError("its head does not give one row of logits for each token")
        return output.logits[:, 0].float().cpu().numpy()
