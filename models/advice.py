"""Which setting would serve a target faster. Each changes the text or takes hardware, so none is taken unasked."""

import torch

from foredraft.models.backends.cpu import machine
from foredraft.models.program.operations import Linear
from foredraft.models.program.program import Program

# A smaller model's pass is so short that the host's share hides much of the gain.
LEAST_WEIGHTS = 500_000_000
UNUSED_MTP_HEAD = (
    "the target has an MTP head: set drafter to mtp to draft with it; the text stays the same (docs/heads.md)"
)


def faster_settings(program: Program, kernels: str) -> str | None:
    """One line for whoever serves this unquantised program on a CPU, with the server's setting `kernels`."""
    weights = sum(op.width * op.inputs[0].width for op in program.operations if isinstance(op, Linear))
    if kernels != "invariant" or weights < LEAST_WEIGHTS:
        return None
    choices = "quantization int8 or a quantised checkpoint"
    if machine.HAS_BFLOAT16_DOTS and program.dtype == torch.bfloat16:
        choices = f"kernels bfloat16, and more so with {choices}"
    return f"this CPU would serve the target faster with {choices}; the text then differs (docs/quantization.md)"
