"""The results on the terminal."""

from collections.abc import Sequence
from itertools import groupby

from rich.table import Table
from rich.text import Text

from foredraft.tools.bench import labels
from foredraft.tools.bench.comparison import Ratio, Row
from foredraft.tools.tables import ABSENT, empty_table, filled_headers, wide_console
from foredraft.tools.terminal import label


def print_tables(rows: Sequence[Row]) -> None:
    console = wide_console()
    for setting, group in groupby(rows, labels.setting):
        console.print(Text(f"\n{setting}", style="bold"))
        console.print(_table(list(group)))


def _table(rows: Sequence[Row]) -> Table:
    cells = [_cells(row) for row in rows]
    headers = filled_headers(cells)
    table = empty_table(("", "side"), headers, compact=True)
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
        "identical": f"{comparison.identical}/{comparison.compared}" if comparison else ABSENT,
    }


def _number(value: float | None, spec: str) -> str:
    return ABSENT if value is None else format(value, spec)


def _milliseconds(seconds: float | None) -> str:
    return ABSENT if seconds is None else format(seconds * 1000, ".1f" if seconds < 0.01 else ".0f")


def _ratio(ratio: Ratio | None) -> str:
    if ratio is None:
        return ABSENT
    spread = f" ({min(ratio.by_repeat):.2f}-{max(ratio.by_repeat):.2f})" if len(ratio.by_repeat) > 1 else ""
    return f"{ratio.value:.2f}x{spread}"
