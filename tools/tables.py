"""What the commands' tables have in common."""

from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.table import Column, Table

ABSENT = "-"  # In place of a figure.


def wide_console() -> Console:
    """A console that never cuts a figure short to fit the terminal."""
    return Console(width=10_000)


def empty_table(names: Iterable[str], figures: Iterable[str], compact: bool = False) -> Table:
    """A table with columns of names on the left, and then columns of figures."""
    numbers = (Column(header, justify="right") for header in figures)
    return Table(*names, *numbers, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=compact)


def filled_headers(lines: Sequence[dict[str, str]]) -> list[str]:
    """The headers under which some line has a figure."""
    return [header for header in lines[0] if any(line[header] != ABSENT for line in lines)]
