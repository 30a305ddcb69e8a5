"""One wording for a wrong setting, whether it came from a flag, a file or a Serve config."""

import difflib
from collections.abc import Iterable, Mapping
from typing import Literal, get_args, get_origin

from pydantic import ValidationError
from pydantic.fields import FieldInfo

from foredraft.decoding.errors import StartupError


class SettingError(StartupError):
    """A wrong setting. Its name stands apart, so that the command line can spell it as a flag or add its file."""

    def __init__(self, name: str, problem: str) -> None:
        super().__init__(name, problem)
        self.name, self.problem = name, problem

    def __str__(self) -> str:
        return f"{self.name} {self.problem}"


def nearest(word: str, valid: Iterable[str]) -> str:
    """The valid word that a mistyped one was most likely meant to be."""
    by_lower = {each.lower(): each for each in valid}
    # A word that is cut short, such as kv_cache, is nearer to its whole than their lengths suggest.
    candidates = [each for each in by_lower if word.lower() in each] or list(by_lower)
    return by_lower[difflib.get_close_matches(word.lower(), candidates, n=1, cutoff=0)[0]]


def explain(invalid: ValidationError, fields: Mapping[str, FieldInfo]) -> SettingError:
    """Put pydantic's first complaint in our words, with the nearest valid name or value where there is one."""
    error = invalid.errors()[0]
    if not error["loc"]:
        return SettingError("the settings", "must be lines of the form 'setting: value'")
    name, value, bounds = str(error["loc"][0]), error["input"], error.get("ctx", {})
    if name not in fields:
        return SettingError(repr(name), f"is not a setting; the nearest is {nearest(name, fields)!r}")
    problem = f"is {value!r}, but {error['msg'].replace('Input', 'it').replace('String', 'it')}"
    kind = fields[name].annotation
    if get_origin(kind) is Literal:
        problem += f"; the nearest is {nearest(str(value), get_args(kind))!r}"
    elif kind is bool:
        problem = f"is {value!r}, but it should be true or false"
    elif (bound := bounds.get("ge", bounds.get("le"))) is not None:
        problem += f"; the nearest is {bound:g}"
    return SettingError(name, problem)
