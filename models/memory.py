"""How large a KV cache may be."""

from contextlib import suppress
from pathlib import Path

import psutil
import torch

from foredraft.decoding.batch import PAGE_SIZE, pages_for
from foredraft.decoding.errors import StartupError
from foredraft.models.runner import Runner

# The share of free memory that the cache takes, and the most that it may take to hold one whole context.
# A GPU is ours alone; a CPU's memory is everybody's.
_SHARES = {"cpu": (0.25, 0.6), "cuda": (0.75, 0.85)}
_GPU_SCRATCH_BYTES = 2**30  # For the passes that run before the graphs are recorded again, around the new cache.


def free_bytes(device: str) -> int:
    if device != "cpu":
        torch.cuda.empty_cache()  # What the load left behind is free. The runner's buffers and graphs are not.
        return max(torch.cuda.mem_get_info(device)[0] - _GPU_SCRATCH_BYTES, 0)
    free = psutil.virtual_memory().available
    with suppress(OSError, ValueError, KeyError):  # No container, or one without a limit.
        group = Path("/sys/fs/cgroup")
        usage = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
        free = min(free, int((group / "memory.max").read_text()) - int(usage["anon"]) - int(usage["shmem"]))
    return free


def target_pages(runner: Runner, device: str, max_running: int, tokens: int | None) -> int:
    fitting, context = free_bytes(device) // runner.page_bytes, pages_for(runner.shape.context_length)
    if tokens is not None:
        if pages_for(tokens) > fitting:
            raise StartupError(f"kv_cache_tokens is {tokens}, but free memory holds only {fitting * PAGE_SIZE}")
        return pages_for(tokens)
    usual, most = (int(fitting * share) for share in _SHARES[device])
    if most < 2:
        raise StartupError("the target's weights leave no memory for a KV cache")
    return min(max(usual, min(context, most)), max_running * context)


def drafter_pages(runner: Runner, device: str, pages_of_target: int) -> int:
    """Enough to follow every text that the target holds, and some for the trees."""
    fitting = int(free_bytes(device) * _SHARES[device][0]) // runner.page_bytes
    return max(min(pages_of_target + 256, fitting), 2)
