"""Trying a grammar in a process of its own, before any server process compiles it.

llguidance recurses on its input: a schema with a few thousand chained `$ref`s overflows the stack, which kills the
process. Only a process can also be stopped when compiling takes too long. This file is the script that it runs.
"""

import json
import resource
import subprocess
import sys
import threading

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

MAX_COMPILE_SECONDS = 10
PARSER_LIMITS = LLParserLimits(verbose_errors=False)  # Verbose errors quote the generated text.

_STACK_BYTES = 2 * 1024 * 1024  # A quarter of a usual thread's, so that what passes here has room to spare.


def find_fault(grammar: str) -> str | None:
    """What is wrong with it, worded to follow its name. Raises TimeoutError past the time limit."""
    try:
        trial = subprocess.run(
            [sys.executable, "-P", __file__], input=grammar.encode(), capture_output=True, timeout=MAX_COMPILE_SECONDS
        )
    except subprocess.TimeoutExpired:
        raise TimeoutError from None
    if trial.returncode > 0:
        raise RuntimeError(f"the grammar trial could not run: {trial.stderr.decode(errors='replace')}")
    return json.loads(trial.stdout) if trial.stdout else "is nested too deeply or too large to compile"


def _try(grammar: str) -> str | None:
    matcher = LLMatcher(LLTokenizer("byte"), grammar, log_level=0, limits=PARSER_LIMITS)
    if matcher.is_error():
        lines = matcher.get_error().splitlines()
        cause = next((line.removeprefix("error: ") for line in lines if line.startswith("error: ")), lines[0])
        return f"is invalid or not supported: {cause[:300]}"
    matcher.compute_bitmask()  # A grammar that matches nothing compiles, and fails at its first step.
    return "matches no text, or is too complex to follow" if matcher.is_error() else None


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    threading.stack_size(_STACK_BYTES)
    threading.Thread(target=lambda: json.dump(_try(sys.stdin.buffer.read().decode()), sys.stdout)).start()
