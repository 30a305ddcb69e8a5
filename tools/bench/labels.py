"""How the table and the plot name things."""

from foredraft.tools.bench.comparison import Row
from foredraft.tools.terminal import label


def setting(row: Row) -> str:
    return f"temperature {row.temperature:g}, {row.concurrency} at once"


def category(row: Row) -> str:
    return "all prompts" if row.category is None else label(row.category)
