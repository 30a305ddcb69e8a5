"""Where the checks run: on a card at real sizes, or in Triton's interpreter at tiny ones."""

import os

import torch

from foredraft.models.weights.matrix import FloatMatrix
from support.quantized import FORMATS

ON_CARD = os.environ.get("TRITON_INTERPRET") != "1"
DEVICE = torch.device("cuda" if ON_CARD else "cpu")
NARROW = torch.bfloat16 if ON_CARD else torch.float16  # The interpreter does not round to bfloat16, but truncates.
DTYPES = [NARROW, torch.float32, *[torch.float16] * ON_CARD]

if not ON_CARD:
    import interpreter

    interpreter.adjust()


def sized(tiny, real):
    """Cases: a card takes both lists."""
    return tiny + real if ON_CARD else tiny


def noise(*shape, dtype=torch.float32, scale=1.0):
    generator = torch.Generator(DEVICE).manual_seed(hash(shape) % 2**32)
    return (torch.randn(shape, generator=generator, device=DEVICE) * scale).to(dtype)


def draw(name, outputs, inputs, dtype=NARROW, seed=0):
    """A random matrix in one of FORMATS, or of "float"."""
    if name == "float":
        return FloatMatrix(noise(outputs, inputs, scale=inputs**-0.5).roll(seed, 1).cpu(), dtype)
    return FORMATS[name](outputs, inputs, seed).served_in(dtype)


def assert_close(found, expected, dtype=torch.float32):
    """Within a few roundings to `dtype`; in float32, those of a long sum on tensor cores."""
    tolerance = max(4 * torch.finfo(dtype).eps, 2e-4 if ON_CARD else 2e-5)
    torch.testing.assert_close(found.double(), expected.double(), rtol=tolerance, atol=tolerance)
