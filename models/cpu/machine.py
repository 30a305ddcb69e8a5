"""What the kernels need to know about the CPU that they are compiled for."""

import os
import platform

import numba
from llvmlite import binding

LANES = 16  # Kernels work on vectors of 16 float32; LLVM splits them into as many registers as that takes.

_FEATURES = set((numba.config.CPU_FEATURES or binding.get_host_cpu_features().flatten()).split(","))


def _instruction_set() -> str | None:
    if os.name != "posix":
        return None
    if platform.machine() in ("aarch64", "arm64"):
        return "neon"
    if {"+avx512f", "+avx512bw"} <= _FEATURES:
        return "avx512"
    return "avx2" if {"+avx2", "+fma", "+f16c"} <= _FEATURES else None


INSTRUCTION_SET = _instruction_set()  # None: the kernels cannot run here.

# How many panels a tile of 1, 2, ... rows spans: as many as the registers hold sums for, and at most four. Few rows
# need several panels, both to hide the latency of a multiply-add and because memory serves parallel streams faster.
TILE_WIDTHS = {"avx2": (4, 2, 1, 1, 1, 1), "neon": (4, 2, 1, 1, 1, 1), "avx512": (4, 4, 4, 4, 4, 4)}
