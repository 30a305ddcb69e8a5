"""Runs seeds of one fuzzer, and goes on past those that find a fault."""

import gc
import logging
import random
import sys
import traceback
from collections import Counter
from importlib import import_module
from tempfile import TemporaryDirectory

import transformers

name, first, count = sys.argv[1], *map(int, sys.argv[2:4])
transformers.logging.disable_progress_bar()
logging.disable(logging.WARNING)
outcomes = Counter()
with TemporaryDirectory() as folder, import_module(f"support.fuzz.{name}").cases(folder) as case:
    gc.freeze()  # Each load collects garbage.
    for seed in range(first, first + count):
        try:
            outcomes[case(random.Random(seed))] += 1
        except KeyboardInterrupt:
            raise
        except BaseException:  # Also `TooSlow`, and a panic in Rust.
            traceback.print_exc()
            print(f"replay in tests/ with: python -m support.fuzz {name} {seed} 1", file=sys.stderr)
            outcomes["faults"] += 1
    gc.unfreeze()  # Else Triton reports at exit that its objects leaked.
print(f"{count} cases:", dict(outcomes))
sys.exit(outcomes["faults"] > 0)
