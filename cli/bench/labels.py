"""How the table and the plot name things."""

from foredraft.cli.bench.comparison import Row


def label(text: str) -> str:
    """A user's name for a side or a category, on one line and with nothing that a terminal or XML would obey."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def setting(row: Row) -> str:
    return f"temperature {row.temperature:g}, {row.concurrency} at once"


def category(row: Row) -> str:
    return "all prompts" if row.category is None else label(row.category)
