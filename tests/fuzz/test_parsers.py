"""A few cases of each fuzzer in support/fuzz."""

import random
from collections import Counter

import pytest

from support.fuzz import bounds, receipts, replies, weights


@pytest.mark.parametrize(("fuzzer", "count"), [(replies, 200), (weights, 60), (receipts, 150)])
def test_any_input_gives_a_result_or_a_clear_refusal(tmp_path, fuzzer, count):
    with fuzzer.cases(tmp_path) as case:
        outcomes = Counter(case(random.Random(seed)) for seed in range(count))
    assert len(outcomes) == 2 and min(outcomes.values()) > count / 6, outcomes


def test_the_bounds_end_a_case_that_passes_them(monkeypatch):
    monkeypatch.setattr(bounds, "CPU_SECONDS", 0.05)
    with pytest.raises(bounds.TooSlow), bounds.bounded():
        while True:
            pass
    with pytest.raises(MemoryError), bounds.bounded():
        bytes(4 * bounds.MEMORY_BYTES)
