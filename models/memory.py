"""How large a KV cache may be, and how much recurrent state may lie beside it."""

from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import torch

from foredraft.decoding.batch import NO_STATE, PAGE_SIZE, StateSizes, pages_for
from foredraft.decoding.errors import StartupError
from foredraft.decoding.pages import PagePool
from foredraft.decoding.sliding import SlidingPool, most_pages
from foredraft.decoding.states import HybridPool
from foredraft.models.runner import Runner


class _Shares(NamedTuple):
    """Of the free memory."""

    usual: float
    most: float  # What a cache may take to hold one whole context.


_SHARES = {"cpu": _Shares(0.25, 0.6), "cuda": _Shares(0.75, 0.85)}  # A GPU is ours alone; the host is everybody's.
_GPU_SCRATCH_BYTES = 2**30  # For the passes that run before the graphs are recorded again, around the new cache.
_TREE_PAGES = 256  # What a drafter's trees need besides the texts.
_STATE_SHARE = 0.4  # Of a cache's usual share. The rest is for pages.
_SLOTS_PER_REQUEST = 3  # Its own, and the snapshots of its prompt and of its reply.
_ENTRIES_PER_SLOT = 4
_LEAST_ENTRIES = 48  # For one request: a whole window with runners-up, and the text after a snapshot.


class CacheSize(NamedTuple):
    pages: int
    states: StateSizes = NO_STATE
    sliding_pages: int | None = None  # Given only if the sliding layers have fewer than the others.


def empty_cache(runner: Runner, size: CacheSize) -> PagePool:
    """Gives the runner a new cache, and returns the pool that shares it out."""
    runner.reserve(*size)
    if size.states.slots:
        return HybridPool(size.pages, size.states)
    if size.sliding_pages:
        return SlidingPool(size.pages, size.sliding_pages, runner.sliding.window)
    return PagePool(size.pages)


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


def target_cache(
    runner: Runner, device: str, max_running: int, tokens: int | None, drafting: DraftingBytes = NO_DRAFTING
) -> CacheSize:
    """The size of the target's cache: for `tokens` if they are given, and else by the memory that is free."""
    states = _states(runner, device, _SLOTS_PER_REQUEST * max_running, _LEAST_ENTRIES)
    context, state_bytes = pages_for(runner.shape.context_length), _bytes_of(runner, states)
    if state_bytes > free_bytes(device) * _SHARES[device].most:
        raise StartupError("the target's weights leave no memory for its recurrent state")

    def count_pages(page_bytes: int, set_aside: int) -> int:
        if device == "cpu":  # Here the target leaves most of the memory anyway, and so enough for a drafter.
            pages = _pages_in(device, page_bytes + drafting.features, context, tokens, set_aside)
        else:
            pages = _pages_in(device, page_bytes, context, tokens, set_aside, drafting.drafter)
            if drafting.features:
                pages = min(pages, _pages_in("cpu", drafting.features, context, tokens))
        return min(pages, max_running * context) if tokens is None else pages

    if not states.slots and (sliding_pages := _sliding_pages(runner, device, max_running, drafting)):
        own_bytes = runner.sliding.page_bytes
        with suppress(StartupError):  # The `tokens` may be so few that they fit with the sliding layers' share of them.
            pages = count_pages(max(runner.page_bytes - own_bytes, 1), sliding_pages * own_bytes)
            if sliding_pages < pages:
                return CacheSize(pages, sliding_pages=sliding_pages)
    return CacheSize(count_pages(runner.page_bytes, state_bytes), states)


def _sliding_pages(runner: Runner, device: str, max_running: int, drafting: DraftingBytes) -> int | None:
    """A window for each request, but no more than they would get beside as many pages of the other layers."""
    if not runner.sliding.page_bytes:
        return None
    each = most_pages(runner.sliding.window)
    usual = int(free_bytes(device) * _SHARES[device].usual) // (runner.page_bytes + drafting.drafter)
    return min(max_running * (each + 1), usual) if usual >= each else None


def drafter_cache(runner: Runner, device: str, pages_of_target: int) -> CacheSize:
    """Enough to follow every text that the target holds, and some for the trees, as far as they fit."""
    shares = _SHARES[device]
    share = shares.usual if device == "cpu" else shares.most  # On a GPU, nothing comes after this cache.
    states = _states(runner, device, most_slots=pages_of_target, least_entries=_TREE_PAGES)
    fitting = (int(free_bytes(device) * share) - _bytes_of(runner, states)) // runner.page_bytes
    return CacheSize(max(min(pages_of_target + _TREE_PAGES, fitting), 2), states)


def states_for(runner: Runner, requests: int) -> StateSizes:
    """For a tool that runs so many requests at once, whatever memory is free: a slot each, and one for a snapshot."""
    return (
        StateSizes(requests + 1, _LEAST_ENTRIES + _ENTRIES_PER_SLOT * requests) if any(runner.state_bytes) else NO_STATE
    )


def _states(runner: Runner, device: str, most_slots: int, least_entries: int) -> StateSizes:
    """Each running request needs a slot, so too few of them keep requests waiting. There is always one."""
    slot_bytes, entry_bytes = runner.state_bytes
    if not entry_bytes:
        return NO_STATE
    budget = int(free_bytes(device) * _SHARES[device].usual * _STATE_SHARE) - least_entries * entry_bytes
    slots = max(min(budget // (slot_bytes + _ENTRIES_PER_SLOT * entry_bytes), most_slots), 1)
    return StateSizes(slots, least_entries + _ENTRIES_PER_SLOT * slots)


def _bytes_of(runner: Runner, states: StateSizes) -> int:
    return states.slots * runner.state_bytes.slots + states.entries * runner.state_bytes.entries


def _pages_in(
    device: str, page_bytes: int, context: int, tokens: int | None, state_bytes: int = 0, drafter_page_bytes: int = 0
) -> int:
    """How many of the target's pages to put in one device's memory. `context` is in pages too.

    The usual share holds a drafter's page for each. But `tokens` and one whole context come before the drafter, which
    must change only the speed, and whose cache is already there when the target restarts.
    """
    free, shares = free_bytes(device), _SHARES[device]
    fitting = (free - state_bytes) // page_bytes
    if tokens is not None:
        if pages_for(tokens) > fitting:
            memory = "free memory" if device == "cpu" else "the GPU's free memory"
            raise StartupError(f"kv_cache_tokens is {tokens}, but {memory} holds only {fitting * PAGE_SIZE}")
        return pages_for(tokens)
    most = int(fitting * shares.most)
    if most < 2:
        raise StartupError("the target's weights leave no memory for a KV cache")
    left = free - int(state_bytes / shares.usual)  # So that the state comes out of the usual share.
    pairs = (left - _TREE_PAGES * drafter_page_bytes) // (page_bytes + drafter_page_bytes)
    return max(int(pairs * shares.usual), min(context, most))
