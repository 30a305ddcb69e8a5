"""A JSON Schema's `pattern`, as JavaScript and Python write it, put as patterns that llguidance can follow."""

import re

# An escape, a character class, or one character. An unclosed class runs to the end, so that nothing is read twice.
_ATOM = re.compile(r"\\.|\[(?:\\.|[^\]])*+\]?|.", re.DOTALL)
_ESCAPE = re.compile(r"\\(.)", re.DOTALL)

# A negative look-ahead at the start has no general equivalent. These are the ones that schema generators write.
_NEGATIONS = {
    r"\.": r"^(?:[^.][\s\S]*)?$",  # zod's email: no dot comes first,
    r".*\.\.": r"^(?:\.?[^.])*\.?$",  # and no dot follows another.
    r"^[-+.]*$": r"[^-+.]",  # pydantic's Decimal: more than signs and points.
}

_SECONDS = r"\d+(?:[.,]\d+)?S"
_TIME = rf"T(?:\d+H(?:\d+M)?(?:{_SECONDS})?|\d+M(?:{_SECONDS})?|{_SECONDS})"
_DAYS = r"(?:\d+Y(?:\d+M)?(?:\d+D)?|\d+M(?:\d+D)?|\d+D)"
# Whole patterns that look ahead from their middle: zod's ISO 8601 duration.
_EQUIVALENTS = {
    r"^P(?:(\d+W)|(?!.*W)(?=\d|T\d)(\d+Y)?(\d+M)?(\d+D)?(T(?=\d)(\d+H)?(\d+M)?(\d+([.,]\d+)?S)?)?)$": (
        rf"^P(?:\d+W|{_DAYS}(?:{_TIME})?|{_TIME})$"
    ),
}


def without_look_ahead(pattern: str) -> list[str]:
    """Return patterns that a string must all match to match this one. What has no equivalent stays in them.

    Look-aheads that follow an opening `^` become patterns of their own: `^(?=A)B` is `^A` and `^B`.
    """
    if pattern in _EQUIVALENTS:
        return [_EQUIVALENTS[pattern]]
    # JavaScript lets any character be escaped, and llguidance only those of ASCII.
    pattern = _ESCAPE.sub(lambda escape: escape[0] if escape[1].isascii() else escape[1], pattern)
    if not pattern.startswith(("^(?=", "^(?!")):
        return [pattern]
    terms = _terms(pattern[1:])
    if "|" in terms:  # The look-aheads hold for the first alternative alone.
        return [pattern]
    patterns = []
    for term in terms:
        body = term[3:-1]
        if term.startswith("(?=") and term.endswith(")"):
            patterns.append(f"^(?:{body})")
        elif term.startswith("(?!") and body in _NEGATIONS:
            patterns.append(_NEGATIONS[body])
        else:
            break
    rest = "".join(terms[len(patterns) :])
    repeats_look_ahead = rest.startswith(("?", "*", "+", "{"))
    return [pattern] if repeats_look_ahead else [*patterns, f"^{rest}"]


def _terms(pattern: str) -> list[str]:
    """The pattern cut into its outermost groups and the atoms between them."""
    terms, start, depth = [], 0, 0
    for atom in _ATOM.finditer(pattern):
        depth += {"(": 1, ")": -1}.get(atom[0], 0)
        if depth == 0 or atom.end() == len(pattern):
            terms.append(pattern[start : atom.end()])
            start = atom.end()
    return terms
