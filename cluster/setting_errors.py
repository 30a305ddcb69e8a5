"""One wording for a wrong setting, whether it came from a flag, a file or a Serve config."""

import difflib
from collections.abc import Iterable, Mapping
from typing import Literal, Self, get_args, get_origin

from pydantic import ValidationError
from pydantic.fields import FieldInfo

from foredraft.decoding.errors import StartupError

_NEAR = 0.6  # difflib's ratio. 'bf16' and 'bfloat16' have 0.67, and 'revision' and 'drain_seconds' 0.48.


class SettingError(StartupError):
    """A wrong setting. Its name stands apart, so that the command line can spell it as a flag or add its file."""

    def __init__(self, name: str, problem: str) -> None:
        super().__init__(f"{name} {problem}")
        self.name, self.problem = name, problem

    def __reduce__(self) -> tuple[type[Self], tuple[str, str]]:
        """It is pickled on its way out of a Ray task or an embedded server's head."""
        return type(self), (self.name, self.problem)


def nearest(word: str, valid: Iterable[str]) -> str | None:
    """The valid word that a mistyped one was most likely meant to be, if any is near."""
    by_lower = {each.lower(): each for each in valid}
    # A word that is cut short, such as kv_cache, is nearer to its whole than their lengths suggest.
    wholes = [each for each in by_lower if word and word.lower() in each]
    near = difflib.get_close_matches(word.lower(), wholes or by_lower, n=1, cutoff=0 if wholes else _NEAR)
    return by_lower[near[0]] if near else None


def _suggestion(word: str, valid: Iterable[str]) -> str:
    near = nearest(word, valid)
    return f"; the nearest is {near!r}" if near else ""


def explain(invalid: ValidationError, fields: Mapping[str, FieldInfo]) -> SettingError:
    """Put pydantic's first complaint in our words, with the nearest valid name or value where there is one."""
    error = invalid.errors()[0]
    if not error["loc"]:
        return SettingError("the settings", "must be lines of the form 'setting: value'")
    name, value, bounds = str(error["loc"][0]), error["input"], error.get("ctx", {})
    if name not in fields:
        return SettingError(repr(name), f"is not a setting{_suggestion(name, fields)}")
    problem = f"is {value!r}, but {error['msg'].replace('Input', 'it').replace('String', 'it')}"
    kind = fields[name].annotation
    if get_origin(kind) is Literal:
        problem += _suggestion(str(value), get_args(kind))
    elif kind is bool:
        problem = f"is {value!r}, but it should be true or false"
    elif (bound := bounds.get("ge", bounds.get("le"))) is not None:
        problem += f"; the nearest is {bound:g}"
    return SettingError(name, problem)
