"""A release's logits and fingerprints, bit for bit. A seeded text stays the same only as long as they do."""

import json
from pathlib import Path

import numpy as np
import pytest

from foredraft.models.backends.cpu import machine
from support import every_cpu, pins

PINNED = {
    (path.parent.name, pins.Case.parse(name)): pinned
    for path in sorted(Path(__file__).parent.glob("*/bits.json"))
    for name, pinned in json.loads(path.read_text()).items()
}


@pytest.mark.parametrize(("release", "case"), PINNED, ids=str)
def test_the_logits_and_the_fingerprint_are_the_releases(release, case, tmp_path):
    pins.write_checkpoint(case, pins.make_weights(case.model), tmp_path)
    target, logits = pins.compute(case, tmp_path)
    pinned = PINNED[release, case]
    assert list(map(pins.digest, logits)) == [pinned["logits"]] * 3
    if release == "0.1.0":  # It had a fingerprint for each instruction set.
        same_bits = ("neon",) if machine.INSTRUCTION_SET == "neon" else ("avx2", "avx512")
        assert set(target.former_fingerprints) == {pinned[name] for name in same_bits if name in pinned}
    else:
        assert target.fingerprint == pinned["fingerprint"]


@pytest.mark.parametrize("case", every_cpu.CASES)
def test_this_cpu_gives_what_every_cpu_does(case):
    found, _ = every_cpu.compute(case)
    assert found == every_cpu.pinned()[case]


def test_a_reordered_sum_fails_the_pins(tmp_path):
    """Swapping two units of an MLP leaves the model what it was, but swaps two terms in each of its sums."""
    case, weights = pins.Case("llama", "float32", "invariant", 1), pins.make_weights("llama")
    pins.write_checkpoint(case, weights, tmp_path)
    _, (original, *_) = pins.compute(case, tmp_path)
    gate, up, down = (weights[f"model.layers.1.mlp.{name}_proj.weight"] for name in ("gate", "up", "down"))
    for by_unit in (gate, up, down.T):
        by_unit[[40, 41]] = by_unit[[41, 40]]
    pins.write_checkpoint(case, weights, tmp_path)
    _, (reordered, *_) = pins.compute(case, tmp_path)
    np.testing.assert_allclose(reordered, original, atol=1e-5)
    assert pins.digest(reordered) != pins.digest(original) == PINNED["0.1.0", case]["logits"]
