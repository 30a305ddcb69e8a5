"""From a block drafter's name to a model that is ready to draft."""

import time
from collections.abc import Callable

import numpy as np
import torch

from foredraft.decoding.batch import Segment, pages_for
from foredraft.decoding.errors import StartupError
from foredraft.decoding.protocol import DrafterCosts
from foredraft.models.backends.cpu.machine import INSTRUCTION_SET
from foredraft.models.drafters.block.checkpoint import BlockCheckpoint
from foredraft.models.drafters.block.cpu import CpuKernels
from foredraft.models.drafters.block.model import BlockModel
from foredraft.models.loading import loading, takes_triton

_TIMED_BLOCKS, _TIMED_FEATURES = 4, 64


def load_block_model(name: str, target: str, device: str, threads: int = 1, quantize: bool = True) -> BlockModel:
    with loading(name, 1):  # torch's threads would spin between its small operations, against those of the kernels.
        checkpoint = BlockCheckpoint(name, target)
        if device != "cpu" and torch.cuda.get_device_capability(device) < (8, 0):
            raise StartupError(f"the block drafter {name} needs a GPU of compute capability 8.0, or the CPU")
        if takes_triton(device):
            from foredraft.models.drafters.block.gpu import GpuKernels  # Triton comes only with torch's CUDA builds.

            return BlockModel(checkpoint, GpuKernels(checkpoint, device))
        if INSTRUCTION_SET is None:
            raise StartupError(f"the block drafter {name} needs a GPU, AVX2 with FMA, or 64-bit Arm")
        return BlockModel(checkpoint, CpuKernels(checkpoint, threads, quantize))


def time_blocks(model: BlockModel) -> DrafterCosts:
    """Empties the KV cache."""
    shape, width = model.config.block, model.config.layer.hidden_size
    pages = range(pages_for(max(shape.rows, _TIMED_FEATURES)))
    model.reserve(len(pages))
    block = Segment([shape.mask] * shape.rows, 0, pages, shape.slots)

    def work(features: int, blocks: int) -> None:
        model.remember([Segment([0] * features, 0, pages, 0)], np.ones((features, width), np.float16))
        model.draft([block] * blocks)  # Which also waits for a GPU.

    one, many = _fastest(lambda: work(1, 1)), _fastest(lambda: work(1, _TIMED_BLOCKS))
    row = max(many - one, 0) / (_TIMED_BLOCKS - 1)
    read = max(_fastest(lambda: work(_TIMED_FEATURES, 1)) - one, 0) / _TIMED_FEATURES
    return DrafterCosts(max(one - row, 0), row, read)


def _fastest(work: Callable[[], None]) -> float:
    samples = []
    for _ in range(3):
        start = time.perf_counter()
        work()
        samples.append(time.perf_counter() - start)
    return min(samples)
