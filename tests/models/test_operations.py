"""Each operation on the CPU back end: against its definition in torch, and alone against the same row in a batch."""

import numpy as np
import pytest

from foredraft.models.backends.cpu.packing import Arithmetic
from foredraft.models.backends.cpu.runner import CpuRunner
from foredraft.models.backends.torch.runner import TorchRunner
from support import operations, tiny
from support.operations import BY_SEGMENT, CASES, at_once, in_pieces, two_texts


@pytest.mark.parametrize("name", CASES | BY_SEGMENT)
def test_it_computes_what_torch_does(name):
    program = operations.program(name)
    np.testing.assert_allclose(two_texts(CpuRunner(program, threads=2)), two_texts(TorchRunner(program)), atol=2e-5)


@pytest.mark.parametrize("name", ["conv", "delta rule", "mamba2"])
def test_in_torch_too_a_state_is_the_same_by_any_way(name):
    runner = TorchRunner(operations.program(name))
    for seed in range(3):
        np.testing.assert_allclose(in_pieces(runner, seed), at_once(runner), atol=2e-5)


@pytest.mark.parametrize("arithmetic", [Arithmetic.FLOAT32, Arithmetic.INT8], ids=lambda kind: kind.name)
@pytest.mark.parametrize("name", CASES)
def test_a_rows_bits_depend_on_nothing_but_its_text(name, arithmetic):
    program = operations.program(name)
    whole, runner = at_once(CpuRunner(program, 1, arithmetic)), CpuRunner(program, 3, arithmetic)
    for seed in range(4):
        np.testing.assert_array_equal(in_pieces(runner, seed), whole)


def test_a_pass_is_one_call_of_the_kernel_and_a_deeper_model_takes_no_more_buffers():
    shallow, deep = (CpuRunner(tiny.program(tiny.model(num_hidden_layers=n)), 1)._pass._lowered for n in (2, 5))
    assert [isinstance(stage, range) for stage in deep.stages] == [False, True]  # The embedding, and all the rest.
    assert len(deep.tables.steps) - len(shallow.tables.steps) == 3 * 8
    assert deep.buffers == shallow.buffers
