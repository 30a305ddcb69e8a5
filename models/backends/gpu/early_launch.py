"""Programmatic dependent launch: from Hopper on, a kernel is set up while the one before it still runs.

Such a kernel calls `await_previous_kernel` before it touches any memory, so the order of all reads and writes stays.
"""

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


def early_launch(device: torch.device) -> dict[str, bool]:
    """The options of a launch on `device`, for a kernel with the parameter `EARLY`."""
    return dict.fromkeys(("EARLY", "launch_pdl"), is_hopper_or_later(device))


def is_hopper_or_later(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (9, 0)


@triton.jit
def await_previous_kernel(EARLY: tl.constexpr):
    if EARLY:
        gdc_wait()
        gdc_launch_dependents()  # Only now: kernels that pile up further ahead crowd the one that runs.
