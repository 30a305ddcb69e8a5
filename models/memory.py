"""How large a KV cache may be."""

from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import torch

from foredraft.decoding.batch import PAGE_SIZE, pages_for
from foredraft.decoding.errors import StartupError
from foredraft.models.runner import Runner


class _Shares(NamedTuple):
    """Of the free memory."""

    usual: float
    most: float  # What a cache may take to hold one whole context.


_SHARES = {"cpu": _Shares(0.25, 0.6), "cuda": _Shares(0.75, 0.85)}  # A GPU is ours alone; the host is everybody's.
_GPU_SCRATCH_BYTES = 2**30  # For the passes that run before the graphs are recorded again, around the new cache.
_TREE_PAGES = 256  # What a drafter's trees need besides the texts.


class DraftingBytes(NamedTuple):
    """The memory that drafting takes for each page of the target's cache."""

    features: int = 0  # A block drafter's, in the host's memory.
    drafter: int = 0  # The drafter's own page, if it is on the target's device.


NO_DRAFTING = DraftingBytes()


def free_bytes(device: str) -> int:
    if device != "cpu":
        torch.cuda.empty_cache()  # What the load left behind is free. The runner's buffers and graphs are not.
        return max(torch.cuda.mem_get_info(device)[0] - _GPU_SCRATCH_BYTES, 0)
    import psutil  # `make test-gpu` does without it.

    free = psutil.virtual_memory().available
    with suppress(OSError, ValueError, KeyError):  # No container, or one without a limit.
        group = Path("/sys/fs/cgroup")
        usage = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
        free = min(free, int((group / "memory.max").read_text()) - int(usage["anon"]) - int(usage["shmem"]))
    return free


def target_pages(
    runner: Runner, device: str, max_running: int, tokens: int | None, drafting: DraftingBytes = NO_DRAFTING
) -> int:
    """The size of the target's cache: for `tokens` if they are given, and else by the memory that is free."""
    context = pages_for(runner.shape.context_length)
    if device == "cpu":  # Here the target leaves most of the memory anyway, and so enough for a drafter.
        pages = _pages_in(device, runner.page_bytes + drafting.features, context, tokens)
    else:
        pages = _pages_in(device, runner.page_bytes, context, tokens, drafting.drafter)
        if drafting.features:
            pages = min(pages, _pages_in("cpu", drafting.features, context, tokens))
    return min(pages, max_running * context) if tokens is None else pages


def drafter_pages(runner: Runner, device: str, pages_of_target: int) -> int:
    """Enough to follow every text that the target holds, and some for the trees, as far as they fit."""
    shares = _SHARES[device]
    share = shares.usual if device == "cpu" else shares.most  # On a GPU, nothing comes after this cache.
    fitting = int(free_bytes(device) * share) // runner.page_bytes
    return max(min(pages_of_target + _TREE_PAGES, fitting), 2)


def _pages_in(device: str, page_bytes: int, context: int, tokens: int | None, drafter_page_bytes: int = 0) -> int:
    """How many of the target's pages to put in one device's memory. `context` is in pages too.

    The usual share holds a drafter's page for each. But `tokens` and one whole context come before the drafter, which
    must change only the speed, and whose cache is already there when the target restarts.
    """
    free, shares = free_bytes(device), _SHARES[device]
    fitting = free // page_bytes
    if tokens is not None:
        if pages_for(tokens) > fitting:
            memory = "free memory" if device == "cpu" else "the GPU's free memory"
            raise StartupError(f"kv_cache_tokens is {tokens}, but {memory} holds only {fitting * PAGE_SIZE}")
        return pages_for(tokens)
    most = int(fitting * shares.most)
    if most < 2:
        raise StartupError("the target's weights leave no memory for a KV cache")
    pairs = (free - _TREE_PAGES * drafter_page_bytes) // (page_bytes + drafter_page_bytes)
    return max(int(pairs * shares.usual), min(context, most))
