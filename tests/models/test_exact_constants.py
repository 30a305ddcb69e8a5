"""The constants that are computed at load, and the fingerprint's hold on them."""

import mpmath
import numpy as np
import pytest
import torch

from foredraft.models.backends.cpu import machine
from foredraft.models.loading import load_target
from foredraft.models.weights import exact
from support import every_cpu

POINTS = torch.from_numpy(np.random.default_rng(0).uniform(0.01, 1, 300).astype(np.float32))
ARGUMENTS = {
    "cos": [POINTS * 1e6],
    "sin": [POINTS * 1e6],
    "exp": [POINTS * 40 - 20],
    "log": [POINTS * 9],
    "pow": [torch.full_like(POINTS, 5e5), POINTS],
}


@pytest.mark.parametrize("name", ARGUMENTS)
@pytest.mark.parametrize("error", [0, 2**-27, -(2**-27)])
def test_the_result_is_the_nearest_float32_however_the_library_errs(name, error, monkeypatch):
    def erring(*arguments):
        return getattr(torch, name)(*arguments) * (1 + error)

    monkeypatch.setattr(exact, "_DOUBT", 2 * abs(error) or exact._DOUBT)
    monkeypatch.setitem(exact._FUNCTIONS, erring, exact._FUNCTIONS[getattr(torch, name)])
    with mpmath.workprec(24):
        function = getattr(mpmath, "power" if name == "pow" else name)
        expected = [float(function(*point)) for point in zip(*(x.tolist() for x in ARGUMENTS[name]), strict=True)]
    assert exact.correctly_rounded(erring, *ARGUMENTS[name]).tolist() == expected
    assert not error or erring(*(x.double() for x in ARGUMENTS[name])).float().tolist() != expected


def test_ties_go_to_even_and_the_ends_of_the_range_pass_through():
    assert exact.correctly_rounded(torch.pow, torch.tensor([4097.0]), torch.tensor(2.0)).item() == 4097**2 - 1
    results = exact.correctly_rounded(torch.log, torch.tensor([0, 1, torch.inf, torch.nan]))
    np.testing.assert_array_equal(results, [-np.inf, 0, np.inf, np.nan])


def test_a_new_format_takes_no_float32_from_the_math_library(monkeypatch):
    def refuse_float32(function):
        def checked(x):
            assert x.dtype == torch.float64
            return function(x)

        monkeypatch.setitem(exact._FUNCTIONS, checked, exact._FUNCTIONS[function])
        return checked

    for name in ("cos", "sin"):
        monkeypatch.setattr(torch, name, refuse_float32(getattr(torch, name)))
    target = every_cpu.load("quantised")
    assert (target.fingerprint, target.former_fingerprints) == (every_cpu.pinned()["quantised"]["fingerprint"], ())


def test_the_fingerprint_covers_a_cosine_beyond_the_served_context(tiny_target, monkeypatch):
    original, cos = load_target(tiny_target, context_length=40), torch.cos
    monkeypatch.setattr(torch, "cos", lambda x: torch.where(x == 500, cos(x).nextafter(x), cos(x)))
    other = load_target(tiny_target, context_length=40)
    assert other.fingerprint != original.fingerprint
    assert other.former_fingerprints == original.former_fingerprints  # 0.1.0 looked at three positions.


def test_the_instruction_set_is_no_part_of_the_fingerprint(tiny_target, monkeypatch):
    targets = {}
    for name in machine.REGISTERS:
        monkeypatch.setattr(machine, "INSTRUCTION_SET", name)
        targets[name] = load_target(tiny_target)
    assert len({target.fingerprint for target in targets.values()}) == 1
    assert targets["avx2"].former_fingerprints == targets["avx512"].former_fingerprints
    assert not {*targets["neon"].former_fingerprints} & {*targets["avx2"].former_fingerprints}
    assert load_target(tiny_target, kv_cache_dtype="float16").former_fingerprints == ()
