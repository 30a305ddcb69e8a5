"""A tiny checkpoint in each quantised safetensors format, loaded as a server loads it."""

import numpy as np
import pytest

from foredraft.decoding.batch import Segment
from foredraft.models.loading import load_target
from foredraft.models.runner import forward
from support import quantized_checkpoints, tiny
from support.ranks import in_two_ranks

TOKENS = list(range(5, 26))
# The other writers differ from one of these only in what test_quantized_formats.py covers.
FORMATS = [
    *["fp8-ue8m0", "fp8-static", "ct-fp8-block", "w8a8", "w4a16-asymmetric", "w4a16-ordered", "w8a16-asymmetric"],
    *["mxfp4", "nvfp4", "modelopt-nvfp4", "gptq", "gptq-v2-8-ordered", "awq"],
]


@pytest.mark.parametrize("name", FORMATS)
def test_one_rank_and_two_give_the_logits_of_the_dequantised_model(tmp_path, name):
    expected = tiny.logits(quantized_checkpoints.save(name, tmp_path), TOKENS)

    def compute(group=None):
        target = load_target(str(tmp_path), group=group, allow_fallback=False, kv_cache_dtype="float32")
        assert target.invariant
        target.runner.reserve(2)
        return forward(target.runner, [Segment(TOKENS, 0, [0, 1], len(TOKENS))])

    first, second = in_two_ranks(compute, patience=60)
    np.testing.assert_array_equal(first, second)
    # Integer codes multiply activations that are rounded to 8 bits. FP8 leaves them as they are.
    tolerance = 1e-4 if "fp8" in name else 0.04
    for logits in (compute(), first):
        assert np.sqrt(np.square(logits - expected).mean()) < tolerance * expected.std()
