"""Each side beside the baseline, for each temperature, concurrency and category."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from operator import attrgetter

from foredraft.tools.bench.figures import Figures, figures, samples_of
from foredraft.tools.bench.records import Batch, Sample

_Pairs = Sequence[tuple[Batch, Batch]]  # A side's batch, and the baseline's of the same round.


@dataclass(frozen=True)
class Ratio:
    value: float  # Over all repeats together.
    by_repeat: list[float]


@dataclass(frozen=True)
class Comparison:
    decoding: Ratio | None
    overall: Ratio | None
    identical: int
    compared: int


@dataclass(frozen=True)
class Row:
    temperature: float
    concurrency: int
    category: str | None  # None is all of them.
    side: str
    figures: Figures
    against_baseline: Comparison | None


def summarize(batches: Sequence[Batch], sides: Sequence[str]) -> list[Row]:
    """The rows of the tables. The first of `sides` is the baseline."""
    settings: dict[tuple[float, int], list[Batch]] = {}
    for batch in batches:
        settings.setdefault((batch.round.temperature, batch.round.concurrency), []).append(batch)
    rows = []
    for (temperature, concurrency), measured in settings.items():
        categories = sorted({sample.category for sample in samples_of(measured, None)})
        baseline = {batch.round: batch for batch in measured if batch.side == sides[0]}
        for category in (None, *categories) if len(categories) > 1 else (None,):
            for side in sides:
                own = [batch for batch in measured if batch.side == side and samples_of([batch], category)]
                # After a run that was cut short, only the rounds that both sides finished are compared.
                pairs = [(batch, baseline[batch.round]) for batch in own if batch.round in baseline]
                if own:
                    comparison = _compare(pairs, category) if pairs and side != sides[0] else None
                    rows.append(Row(temperature, concurrency, category, side, figures(own, category), comparison))
    return rows


def _compare(pairs: _Pairs, category: str | None) -> Comparison:
    own, baseline = (samples_of(batches, category) for batches in zip(*pairs, strict=True))
    return Comparison(
        decoding=_ratio(pairs, category, attrgetter("decoding_tokens_per_second")),
        overall=_ratio(pairs, category, attrgetter("overall_tokens_per_second")),
        identical=sum(map(_identical, own, baseline)),
        compared=len(own),
    )


def _ratio(pairs: _Pairs, category: str | None, rate: Callable[[Figures], float | None]) -> Ratio | None:
    def over(some: _Pairs) -> float | None:
        own, baseline = (rate(figures(batches, category)) for batches in zip(*some, strict=True))
        return own / baseline if own is not None and baseline else None

    if (value := over(pairs)) is None:
        return None
    repeats = sorted({own.round.repeat for own, _ in pairs})
    by_repeat = (over([pair for pair in pairs if pair[0].round.repeat == repeat]) for repeat in repeats)
    return Ratio(value, [ratio for ratio in by_repeat if ratio is not None])


def _identical(one: Sample, other: Sample) -> bool:
    both_have_ids = one.token_ids is not None and other.token_ids is not None
    return one.text == other.text and (not both_have_ids or one.token_ids == other.token_ids)
