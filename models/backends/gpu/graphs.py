"""Work on a fixed set of buffers, recorded once for each bucket and then replayed."""

from collections.abc import Callable, Sequence
from functools import partial

import torch

from foredraft.models.backends.gpu.layout import BUCKETS

# It takes a bucket. It may keep no tensor that it allocates, read no value on the host, and take no scalar that varies.
Stage = Callable[[int], None]
Replays = dict[tuple[Stage, int], Callable[[], None]]  # By the stage and the bucket.


def eager(stages: Sequence[Stage]) -> Replays:
    return {(stage, size): partial(stage, size) for stage in stages for size in BUCKETS}


def capture(stages: Sequence[Stage], stream: torch.cuda.Stream) -> Replays:
    """Each stage runs once first, so the buffers must describe harmless work.

    That run compiles and loads the kernels, and has cuBLAS and NCCL set themselves up, none of which a capture allows.
    The graphs never run at once and keep nothing, so they share their memory; the largest goes first, to lay it out.
    """
    pool = torch.cuda.graph_pool_handle()
    replays: Replays = {}
    torch.cuda.synchronize(stream.device)
    with torch.cuda.stream(stream):
        for size in reversed(BUCKETS):
            for stage in stages:
                stage(size)
                stream.synchronize()
                graph = torch.cuda.CUDAGraph()
                # In the default mode a call from any other thread, such as NCCL's watchdog, would spoil the capture.
                graph.capture_begin(pool=pool, capture_error_mode="thread_local")
                try:
                    stage(size)
                finally:
                    graph.capture_end()
                replays[stage, size] = graph.replay
    return replays
