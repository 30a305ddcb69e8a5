"""What the kernels need to know about the CPU that they are compiled for."""

import platform
from typing import NamedTuple

import numba
from llvmlite import binding

LANES = 16  # Kernels work on vectors of 16 float32, in as many registers as that takes.

NAME = numba.config.CPU_NAME or binding.get_host_cpu_name()
FEATURES = set((numba.config.CPU_FEATURES or binding.get_host_cpu_features().flatten()).split(","))


def _instruction_set() -> str | None:
    if platform.machine() == "aarch64":
        return "neon"
    if {"+avx512f", "+avx512bw"} <= FEATURES:
        return "avx512"
    return "avx2" if {"+avx2", "+fma", "+f16c"} <= FEATURES else None


INSTRUCTION_SET = _instruction_set()  # None: the kernels cannot run here.
HAS_BFLOAT16_DOTS = INSTRUCTION_SET == "avx512" and "+avx512bf16" in FEATURES


class Streams(NamedTuple):
    """How a core reads quantised weights from memory fastest. It changes no bit."""

    places: int  # From how many places, far apart, it reads at once.
    ahead: int  # How many bytes beyond each it prefetches.


# The second was tuned on a Zen 3. A Zen 5 reads about a quarter faster with the first.
STREAMS = Streams(places=1, ahead=4096) if NAME == "znver5" else Streams(places=4, ahead=768)


class Registers(NamedTuple):
    lanes: int  # How many float32 one holds.
    constraint: str  # How inline assembly asks for one.
    # How many panels a tile of 1, 2, ... rows spans: two, to hide the latency of a multiply-add, where there are
    # registers for that many sums.
    tile_widths: tuple[int, ...]
    dots: bool = False  # Whether one instruction multiplies pairs of bfloat16, and adds both products to a float32.
    is_arm: bool = False


REGISTERS = {
    "avx2": Registers(8, "x", (2, 2, 1, 1, 1, 1)),
    "avx512": Registers(16, "v", (2, 2, 2, 2, 2, 2, 2, 2)),
    "neon": Registers(4, "w", (2, 2, 1, 1, 1, 1), is_arm=True),
}
