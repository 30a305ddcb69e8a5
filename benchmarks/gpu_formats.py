"""Programs of real shapes with random quantised weights, for the GPU's checks and timings."""

import re
import sys
from dataclasses import replace
from functools import cache
from itertools import product
from pathlib import Path

import torch

from foredraft.models.families.registry import build_program
from foredraft.models.weights.matrix import QuantizedMatrix
from foredraft.models.weights.names import is_large
from foredraft.models.weights.tensors import Tensors

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support.quantized import FORMATS

# The usual format, and those of the matrices whose names hold a word. Real files mix in Q6_K only in some layers.
MIXES = {name: (name, {}) for name in FORMATS} | {
    "Q4_K_M": ("Q4_K", {"v_proj": "Q6_K", "down_proj": "Q6_K", "lm_head": "Q6_K"}),
    "UNLIKE_GATES": ("IQ4_XS", {"up_proj": "Q5_K"}),
}
_DRAWN_ROWS = 61  # A matrix repeats so many, since drawing billions of codes would take minutes.
_STACK = re.compile(r"\.experts\.(gate_up|up|down)_proj$")


def quantized_program(model, mix):
    """The program of `model`, with every matrix replaced by a random one in the formats of `mix`."""
    usual, others = MIXES[mix]
    stored = model.state_dict()
    if model.config.tie_word_embeddings:
        del stored["lm_head.weight"]
    for name, (outputs, inputs) in list(_matrices(stored, model.config)):
        chosen = next((other for word, other in others.items() if word in name), usual)
        stored[name] = _repeated(_drawn(chosen, inputs), outputs, inputs)
    stored = {name: value for name, value in stored.items() if not _STACK.search(name)}
    return build_program(model.config, Tensors("a random model", stored, model.dtype))


def _matrices(stored, config):
    """The name and shape of each large matrix. Stacks of experts are taken apart, as in a quantised checkpoint."""
    for name, tensor in stored.items():
        if stack := _STACK.search(name):
            count, outputs, inputs = (tensor.mT if config.model_type == "gpt_oss" else tensor).shape
            kinds = stack[1].split("_")
            for number, kind in product(range(count), kinds):
                yield f"{name[: stack.start()]}.experts.{number}.{kind}_proj.weight", (outputs // len(kinds), inputs)
        elif is_large(name, tensor.ndim):
            yield name, tensor.shape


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
