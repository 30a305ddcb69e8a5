"""Trying a grammar in a process of its own, before any server process compiles it.

llguidance recurses on its input: a schema with a few thousand chained `$ref`s overflows the stack, which kills the
process. Only a process can also be stopped when compiling takes too much time or memory. This file is its script.
"""

import json
import re
import resource
import subprocess
import sys
import threading

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

MAX_COMPILE_SECONDS = 10
MAX_COMPILE_BYTES = 1024**3
# An object's optional properties take 4 items each in a row of the parser, and up to 200 each in the step that
# computes a mask. These allow 1,000 of them. Higher ones would let one request hold up the target's loop for longer.
PARSER_LIMITS = LLParserLimits(
    max_items_in_row=4096,
    step_max_items=200_000,
    verbose_errors=False,  # Verbose errors quote the generated text.
)

_STACK_BYTES = 2 * 1024 * 1024  # A quarter of a usual thread's, so that what passes here has room to spare.
_TOKEN_RULE = re.compile(r"^(\w+: )<\[[\d,]+\]>$", re.MULTILINE)
_FORCED_BYTES = 64  # How far a trial follows the opening that every reply must have, such as an object's "{".


def find_fault(grammar: str) -> str | None:
    """What is wrong with a grammar, worded to follow its name. Raises TimeoutError past the time limit."""
    try:
        trial = subprocess.run(
            [sys.executable, "-P", __file__], input=grammar.encode(), capture_output=True, timeout=MAX_COMPILE_SECONDS
        )
    except subprocess.TimeoutExpired:
        raise TimeoutError from None
    if trial.returncode > 0:
        raise RuntimeError(f"the grammar trial could not run: {trial.stderr.decode(errors='replace')}")
    return json.loads(trial.stdout) if trial.stdout else "is nested too deeply or too large to compile"


def cause_of_error(matcher: LLMatcher) -> str:
    """llguidance's own words for why the matcher has failed, in one line."""
    lines = matcher.get_error().splitlines()
    return next((line.removeprefix("error: ") for line in lines if line.startswith("error: ")), lines[0])[:300]


def _try(grammar: str) -> str | None:
    grammar = _TOKEN_RULE.sub(r"\1<[256]>", grammar)  # The trial knows bytes, and a few special tokens after them.
    matcher = LLMatcher(LLTokenizer("byte"), grammar, log_level=0, limits=PARSER_LIMITS)
    if matcher.is_error():
        return f"is invalid or not supported: {cause_of_error(matcher)}"
    for _ in range(_FORCED_BYTES):
        mask = int.from_bytes(matcher.compute_bitmask(), "little")
        if matcher.is_stopped() or matcher.is_accepting() or mask.bit_count() != 1:
            break
        matcher.consume_token(mask.bit_length() - 1)
    # A grammar that matches nothing compiles, and fails at its first step.
    return f"matches no text, or is too complex to follow: {cause_of_error(matcher)}" if matcher.is_error() else None


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_DATA, (MAX_COMPILE_BYTES, MAX_COMPILE_BYTES))
    threading.stack_size(_STACK_BYTES)
    threading.Thread(target=lambda: json.dump(_try(sys.stdin.buffer.read().decode()), sys.stdout)).start()
