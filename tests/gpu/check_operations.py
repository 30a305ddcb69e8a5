"""Each operation on the GPU back end, against its definition in torch."""

import numpy as np
import pytest
from rig import DEVICE, ON_CARD

from foredraft.models.backends.gpu.runner import GpuRunner
from foredraft.models.backends.torch.runner import TorchRunner
from support import operations
from support.operations import BY_SEGMENT, CASES, at_once, in_pieces, two_texts


@pytest.mark.parametrize("name", CASES | BY_SEGMENT)
def test_it_computes_what_torch_does(name):
    program, length = operations.program(name), 30 if ON_CARD else 7
    runner = GpuRunner(program, str(DEVICE))
    np.testing.assert_allclose(two_texts(runner, length), two_texts(TorchRunner(program), length), atol=2e-4)
    if ON_CARD and name in CASES:
        np.testing.assert_array_equal(in_pieces(runner, seed=0), at_once(runner))
