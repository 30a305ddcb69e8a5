"""The sampler on the device: its stages, and the way from a pass's `RowSampling`s to its outputs."""

from collections.abc import Callable, Sequence

import numpy as np
import torch

from foredraft.models.backends.gpu.candidates import greedy_settings, noisy_settings
from foredraft.models.backends.gpu.estimates import FIELDS
from foredraft.models.backends.gpu.graphs import Stage
from foredraft.models.backends.gpu.layout import MAX_ROWS, bucket, fetch, upload
from foredraft.models.backends.gpu.logit_edits import LogitEdits
from foredraft.models.backends.gpu.logprobs import RawSummaries
from foredraft.models.backends.gpu.top_tokens import rank_rows
from foredraft.models.runner import MAX_TOP_TOKENS, Output, RawSummary, RowSampling, Summarized, TopTokens

_SKIP = greedy_settings(0)


class FusedSampler:
    """Samples a pass's rows. Edits and logprobs have `stages` of their own, so a pass without them pays nothing."""

    def __init__(self, logits: torch.Tensor) -> None:
        """`logits` is the float32 [MAX_ROWS, vocabulary] that it will read. It starts with every row left alone."""
        self._logits = logits
        self._settings = logits.new_zeros((MAX_ROWS, FIELDS.value), dtype=torch.int32)
        self._results = logits.new_zeros((MAX_ROWS, 2, MAX_TOP_TOKENS))  # Tokens, and their scores.
        self._edits = LogitEdits(logits)
        self._summaries = RawSummaries(logits, self._results)

    @property
    def stages(self) -> tuple[Stage, ...]:
        """All that `sample` may replay."""
        return self._rank_raw, self._rank_edited, self._summaries.run

    def clear(self) -> None:
        """Has every stage leave every row alone, which a recording needs."""
        self._fill([], MAX_ROWS)
        self._edits.fill([], MAX_ROWS)
        self._summaries.fill([], MAX_ROWS)

    def sample(
        self, sampling: Sequence[RowSampling | None], replay: Callable[[Stage, int], None], wait: Callable[[], None]
    ) -> list[Output]:
        """Returns an output for each of the first rows. It waits once, and again if a row is left in doubt."""
        count = len(sampling)
        logits = {index: fetch(self._logits[index]) for index, row in enumerate(sampling) if row is None}
        self._launch_ranking(sampling, replay)
        results = fetch(self._results[:count])
        alternatives = {index: row.logprobs for index, row in enumerate(sampling) if row and row.logprobs is not None}
        if alternatives:
            self._summaries.fill(sampling, bucket(count))
            replay(self._summaries.run, count)
            summary_results = fetch(self._summaries.results[:count])
        wait()

        found = _read(results.numpy())
        summaries: dict[int, RawSummary] = {}
        for index, wanted in alternatives.items():
            if summary := self._summaries.read(summary_results.numpy()[index], wanted):
                summaries[index] = summary
            else:
                found[index] = None
        if doubted := [index for index, top in enumerate(found) if top is None and index not in logits]:
            logits |= {index: fetch(self._logits[index]) for index in doubted}
            wait()
        outputs = [top or logits[index].numpy() for index, top in enumerate(found)]
        return [Summarized(each, summaries[at]) if at in summaries else each for at, each in enumerate(outputs)]

    def _launch_ranking(self, sampling: Sequence[RowSampling | None], replay: Callable[[Stage, int], None]) -> None:
        rows, stage = bucket(len(sampling)), self._rank_raw
        if any(row.edits or row.vocab_size for row in sampling if row):
            left_out, stage = self._edits.fill(sampling, rows), self._rank_edited
            sampling = [None if index in left_out else row for index, row in enumerate(sampling)]
        self._fill(sampling, rows)
        replay(stage, len(sampling))

    def _rank_raw(self, rows: int) -> None:
        rank_rows(self._logits[:rows], self._settings, self._results)

    def _rank_edited(self, rows: int) -> None:
        rank_rows(self._edits.apply(rows), self._settings, self._results)

    def _fill(self, sampling: Sequence[RowSampling | None], rows: int) -> None:
        packed = bytearray().join([*map(self._pack, sampling), _SKIP * (rows - len(sampling))])
        upload(self._settings[:rows], np.frombuffer(packed, np.int32).reshape(rows, -1))

    def _pack(self, row: RowSampling | None) -> bytes:
        if row is None:
            return _SKIP
        magnitude = row.edits.magnitude if row.edits else 0.0
        if not row.temperature:
            return greedy_settings(MAX_TOP_TOKENS, magnitude)
        return noisy_settings(row, self._logits.shape[1], magnitude)


def _read(results: np.ndarray) -> list[TopTokens | None]:
    tokens = results[:, 0].astype(np.int64)
    rows = zip(tokens.tolist(), results[:, 1].tolist(), (tokens >= 0).sum(1).tolist(), strict=True)
    return [TopTokens(ids[:count], scores[:count]) if count else None for ids, scores, count in rows]
