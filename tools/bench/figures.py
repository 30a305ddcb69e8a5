"""From the timestamps and counts of one side's replies to its figures. None is a figure that they do not give."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from foredraft.tools.bench.records import Batch, Chunk, Sample

# Some servers send a pass's tokens in one message, others in one event each. Both should count as one chunk.
_BURST_SECONDS = 0.001


@dataclass(frozen=True)
class Figures:
    requests: int
    tokens: int
    decoding_tokens_per_second: float | None
    overall_tokens_per_second: float | None
    time_to_first_token_seconds: float | None
    gap_p50_seconds: float | None
    gap_p99_seconds: float | None
    tokens_per_pass: float | None
    acceptance: float | None
    ready_share: float | None
    cached_share: float | None


def figures(batches: Sequence[Batch], category: str | None = None) -> Figures:
    samples = samples_of(batches, category)
    streams = [(sample, chunks) for sample in samples if (chunks := _merge_bursts(sample.chunks))]
    gaps = [after.seconds - before.seconds for _, chunks in streams for before, after in pairwise(chunks)]
    drafted = any(sample.drafted_tokens for sample in samples)
    return Figures(
        requests=len(samples),
        tokens=sum(sample.tokens for sample in samples),
        decoding_tokens_per_second=_quotient(
            (sample.tokens - chunks[0].tokens, sample.seconds - chunks[0].seconds)
            for sample, chunks in streams
            if len(chunks) > 1  # A reply that came all at once says nothing of the pace at which it was made.
        ),
        overall_tokens_per_second=_overall_rate(batches, category),
        time_to_first_token_seconds=_percentile([chunks[0].seconds for _, chunks in streams], 50),
        gap_p50_seconds=_percentile(gaps, 50),
        gap_p99_seconds=_percentile(gaps, 99),
        tokens_per_pass=_quotient((sample.tokens, sample.target_passes) for sample in samples),
        acceptance=_quotient((sample.accepted_tokens, sample.drafted_tokens) for sample in samples),
        ready_share=_quotient((sample.ready_windows, sample.target_passes) for sample in samples) if drafted else None,
        cached_share=_quotient((sample.cached_tokens, sample.prompt_tokens) for sample in samples),
    )


def samples_of(batches: Iterable[Batch], category: str | None) -> list[Sample]:
    return [sample for batch in batches for sample in batch.samples if category in (None, sample.category)]


def _overall_rate(batches: Sequence[Batch], category: str | None) -> float | None:
    """Tokens over wall time. None for a category that ran together with others, and so has no time of its own."""
    involved = [batch for batch in batches if samples_of([batch], category)]
    if len(samples_of(involved, category)) < len(samples_of(involved, None)):
        return None
    return _quotient((sum(sample.tokens for sample in batch.samples), batch.seconds) for batch in involved)


def _merge_bursts(chunks: Iterable[Chunk]) -> list[Chunk]:
    merged: list[Chunk] = []
    for chunk in chunks:
        if merged and chunk.seconds - merged[-1].seconds < _BURST_SECONDS:
            merged[-1] = Chunk(merged[-1].seconds, merged[-1].tokens + chunk.tokens)
        else:
            merged.append(chunk)
    return merged


def _quotient(pairs: Iterable[tuple[float | None, float | None]]) -> float | None:
    """The sum of the numerators over the sum of the denominators, of the pairs that have both."""
    known = [(above, below) for above, below in pairs if above is not None and below is not None]
    total = sum(below for _, below in known)
    return sum(above for above, _ in known) / total if total else None


def _percentile(values: Sequence[float], percent: float) -> float | None:
    return float(np.percentile(values, percent)) if values else None
