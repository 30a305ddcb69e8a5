"""Replies that are Python. Each is begun inside a block of code, so that it spends no token on a preamble."""

import ast
import warnings

FENCE = "```"
OPENING = f"{FENCE}python\n"


def is_python(code: str) -> bool:
    """Whether it has a statement and no syntax error. It is only parsed."""
    try:
        with warnings.catch_warnings(action="ignore"):  # Of an unknown escape, for instance.
            return bool(ast.parse(code).body)
    except (SyntaxError, ValueError, RecursionError, MemoryError):  # The last two are for deep nesting.
        return False
