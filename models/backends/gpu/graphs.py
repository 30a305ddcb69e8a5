"""Work on a fixed set of buffers, recorded once for each bucket and then replayed."""

import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from itertools import product
from typing import Any

import torch

from foredraft.decoding.errors import first_line
from foredraft.models.backends.gpu.layout import BUCKETS
from foredraft.models.group import Group, first_problem

logger = logging.getLogger(__name__)

# It takes a bucket. It may keep no tensor that it allocates, read no value on the host, and take no scalar that varies.
Stage = Callable[[int], None]
Replays = dict[tuple[Stage, int], Callable[[], None]]  # By the stage and the bucket.


def eager(stages: Sequence[Stage]) -> Replays:
    return {(stage, size): partial(stage, size) for stage in stages for size in BUCKETS}


class Recorder:
    """Records a runner's graphs. Once that has failed on any rank, all ranks launch their kernels one by one for good.

    Those are the same kernels on the same buffers, so no bit changes.
    """

    def __init__(self, group: Group | None) -> None:
        self.warning: str | None = None  # Why there are no graphs. It is the same on all ranks.
        self._group = group
        self._failure: str | None = None  # This rank's own.

    def capture(self, stages: Sequence[Stage], stream: torch.cuda.Stream) -> Replays:
        """A replay of each stage for each bucket. Each runs once first, so the buffers must describe harmless work.

        That run compiles and loads the kernels, and has cuBLAS and NCCL set themselves up, which no capture allows.
        The graphs never run at once and keep nothing, so they share their memory. The largest is first, to lay it out.
        """
        if self._any_rank_failed():
            return eager(stages)
        pool = torch.cuda.graph_pool_handle()
        replays: Replays = {}
        torch.cuda.synchronize(stream.device)
        with torch.cuda.stream(stream):
            for size, stage in product(reversed(BUCKETS), stages):
                stage(size)
                stream.synchronize()
                try:
                    replays[stage, size] = _record(partial(stage, size), pool, stream.device)
                except RuntimeError as error:  # Every error of CUDA's or NCCL's is one.
                    # Where the work fails, the end of the capture fails too, and says less.
                    self._failure = f"recording one failed ({first_line(error.__context__ or error)})"
                    logger.warning("CUDA graphs are off, because %s", self._failure)
                # Ask at once, since the next stage's first run would wait for ever for a rank that has given up.
                if self._any_rank_failed():
                    return eager(stages)
        return replays

    def _any_rank_failed(self) -> bool:
        if problem := first_problem(self._failure, self._group):
            self.warning = f"CUDA graphs are off, because {problem}: decoding is slower, with the same tokens"
        return problem is not None


def _record(work: Callable[[], None], pool: Any, device: torch.device) -> Callable[[], None]:
    graph = torch.cuda.CUDAGraph()
    # In the default mode a call from any other thread, such as NCCL's watchdog, would spoil the capture.
    graph.capture_begin(pool=pool, capture_error_mode="thread_local")
    try:
        work()
    finally:
        try:
            graph.capture_end()
        except RuntimeError:
            # torch 2.11 raises before it tells its allocator, which then gives no memory back to the card any more.
            with suppress(RuntimeError, AttributeError):  # A later torch has told it, and may lack this private name.
                torch._C._cuda_endAllocateToPool(device.index, pool)
            raise
    return graph.replay
