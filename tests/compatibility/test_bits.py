"""A release's logits and fingerprints, bit for bit. A seeded text stays the same only as long as they do."""

import json
from pathlib import Path

import numpy as np
import pytest

from foredraft.models.backends.cpu import machine
from support import every_cpu, model_pins, pins


def by_case(file_name):
    """What each release pinned for each case, as {case: {release: pins}}."""
    cases = {}
    for path in sorted(Path(__file__).parent.glob(f"*/{file_name}")):
        for name, pinned in json.loads(path.read_text()).items():
            cases.setdefault(name, {})[path.parent.name] = pinned
    return cases


BITS, MODELS = by_case("bits.json"), by_case("models.json")


@pytest.mark.parametrize("name", BITS)
def test_the_logits_and_the_fingerprint_are_every_releases(name, tmp_path):
    case = pins.Case.parse(name)
    pins.write_checkpoint(case, pins.make_weights(case.model), tmp_path)
    target, logits = pins.compute(case, tmp_path)
    for release, pinned in BITS[name].items():
        assert list(map(pins.digest, logits)) == [pinned["logits"]] * 3
        if release == "0.1.0":  # It had a fingerprint for each instruction set.
            same_bits = ("neon",) if machine.INSTRUCTION_SET == "neon" else ("avx2", "avx512")
            assert set(target.former_fingerprints) == {pinned[kernels] for kernels in same_bits if kernels in pinned}
        else:
            assert target.fingerprint == pinned["fingerprint"]


@pytest.mark.parametrize("name", MODELS)
def test_a_family_or_a_format_has_every_releases_bits(name):
    for case in MODELS[name].values():
        assert model_pins.compute(case) == case["pins"]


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
    assert pins.digest(reordered) != pins.digest(original) == BITS[str(case)]["0.1.0"]["logits"]
