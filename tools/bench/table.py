"""The results on the terminal."""

from collections.abc import Sequence
from itertools import groupby

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from foredraft.tools.bench import labels
from foredraft.tools.bench.comparison import Ratio, Row
from foredraft.tools.terminal import label

_ABSENT = "-"


def print_tables(rows: Sequence[Row]) -> None:
    console = Console(width=10_000)  # Else it would cut figures short to fit the terminal.
    for setting, group in groupby(rows, labels.setting):
        console.print(Text(f"\n{setting}", style="bold"))
        console.print(_table(list(group)))


def _table(rows: Sequence[Row]) -> Table:
    cells = [_cells(row) for row in rows]
    headers = [header for header in cells[0] if any(line[header] != _ABSENT for line in cells)]
    numbers = (Column(header, justify="right") for header in headers)
    table = Table("", "side", *numbers, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for _, group in groupby(zip(rows, cells, strict=True), lambda pair: pair[0].category):
        for position, (row, line) in enumerate(group):
            names = ("" if position else labels.category(row), label(row.side))
            table.add_row(*map(Text, (*names, *(line[header] for header in headers))))
    return table


def _cells(row: Row) -> dict[str, str]:
    figures, comparison = row.figures, row.against_baseline
    return {
        "n": str(figures.requests),
        "decoding\ntokens/s": _number(figures.decoding_tokens_per_second, ".1f"),
        "decoding\nratio": _ratio(comparison.decoding if comparison else None),
        "overall\ntokens/s": _number(figures.overall_tokens_per_second, ".1f"),
        "overall\nratio": _ratio(comparison.overall if comparison else None),
        "first\nms": _milliseconds(figures.time_to_first_token_seconds),
        "gap p50\nms": _milliseconds(figures.gap_p50_seconds),
        "gap p99\nms": _milliseconds(figures.gap_p99_seconds),
        "tokens\n/pass": _number(figures.tokens_per_pass, ".2f"),
        "accepted": _number(figures.acceptance, ".0%"),
        "ready": _number(figures.ready_share, ".0%"),
        "cached": _number(figures.cached_share or None, ".0%"),
        "identical": f"{comparison.identical}/{comparison.compared}" if comparison else _ABSENT,
    }


def _number(value: float | None, spec: str) -> str:
    return _ABSENT if value is None else format(value, spec)


def _milliseconds(seconds: float | None) -> str:
    return _ABSENT if seconds is None else format(seconds * 1000, ".1f" if seconds < 0.01 else ".0f")


def _ratio(ratio: Ratio | None) -> str:
    if ratio is None:
        return _ABSENT
    spread = f" ({min(ratio.by_repeat):.2f}-{max(ratio.by_repeat):.2f})" if len(ratio.by_repeat) > 1 else ""
    return f"{ratio.value:.2f}x{spread}"
