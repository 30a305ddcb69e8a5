"""Programs of real shapes with random quantised weights, for the GPU's checks and timings."""

import sys
from dataclasses import replace
from functools import cache
from pathlib import Path

import torch

from foredraft.models.families.registry import build_program
from foredraft.models.weights.matrix import QuantizedMatrix
from foredraft.models.weights.tensors import Tensors

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support.quantized import FORMATS

# The usual format, and those of the matrices whose names hold a word. Real files mix in Q6_K only in some layers.
MIXES = {name: (name, {}) for name in FORMATS} | {
    "Q4_K_M": ("Q4_K", {"v_proj": "Q6_K", "down_proj": "Q6_K", "lm_head": "Q6_K"}),
    "UNLIKE_GATES": ("IQ4_XS", {"up_proj": "Q5_K"}),
}
_DRAWN_ROWS = 61  # A matrix repeats so many, since drawing billions of codes would take minutes.


def quantized_program(model, mix):
    """The program of `model`, with every matrix replaced by a random one in the formats of `mix`."""
    usual, others = MIXES[mix]
    stored = model.state_dict()
    if model.config.tie_word_embeddings:
        del stored["lm_head.weight"]
    for name, tensor in stored.items():
        if tensor.ndim == 2:
            chosen = next((other for word, other in others.items() if word in name), usual)
            stored[name] = _repeated(_drawn(chosen, tensor.shape[1]), *tensor.shape)
    return build_program(model.config, Tensors("a random model", stored, model.dtype))


@cache
def _drawn(name, inputs):
    return FORMATS[name](_DRAWN_ROWS, inputs).read()


def _repeated(drawn, outputs, inputs):
    def read_rows(kept):
        rows = torch.arange(kept.start, kept.stop) % _DRAWN_ROWS

        def take(factors):  # As bytes, since torch cannot index every 8-bit float.
            return tuple(f._replace(values=f.values.view(torch.uint8)[rows].view(f.values.dtype)) for f in factors)

        return replace(drawn, codes=drawn.codes[rows], scales=take(drawn.scales), offsets=take(drawn.offsets))

    return QuantizedMatrix.of(read_rows, outputs, inputs)
