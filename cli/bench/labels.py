"""How the table and the plot name things."""

from foredraft.cli.bench.comparison import Row
from foredraft.cli.terminal import label


def setting(row: Row) -> str:
    return f"temperature {row.temperature:g}, {row.concurrency} at once"


def category(row: Row) -> str:
    return "all prompts" if row.category is None else label(row.category)
