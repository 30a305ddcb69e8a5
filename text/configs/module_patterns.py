"""Regular expressions for the names of modules, as the config of a quantised model or of an adapter gives them."""

import regex

from foredraft.decoding.errors import StartupError

_MATCH_SECONDS = 1  # Of CPU time. Names are short, so only a pattern that backtracks without end comes near.


class ModulePattern:
    def __init__(self, source: str) -> None:
        """Raises `regex.error` if `source` is no regular expression."""
        self._compiled = regex.compile(source)

    def matches(self, module: str) -> bool:
        """Whether the name begins with a match."""
        try:
            return bool(self._compiled.match(module, timeout=_MATCH_SECONDS))
        except TimeoutError:
            source = self._compiled.pattern
            raise StartupError(f"a config has the pattern {source!r}, which takes too long to match {module}") from None
