"""How large a KV cache may be, and how much recurrent state may lie beside it."""

from contextlib import suppress
from typing import NamedTuple

import torch

from foredraft.decoding.batch import NO_STATE, PAGE_SIZE, CacheSize, StateSizes, pages_for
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
SLOTS_HELD_PER_REQUEST = 2  # Between passes: its own, and the snapshot that it goes on from.
_SLOTS_PER_REQUEST = 3  # Its own, and the snapshots of its prompt and of its reply.
_ENTRIES_PER_SLOT = 4
_LEAST_ENTRIES = 48  # For one request: a whole window with runners-up, and the text after a snapshot.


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
    from foredraft.text.host_memory import host_memory  # It needs psutil, which `make test-gpu` does without.

    return host_memory().free


def target_cache(
    runner: Runner, device: str, max_running: int, asked: int | CacheSize | None, drafting: DraftingBytes = NO_DRAFTING
) -> CacheSize:
    """The size of the target's cache, by the memory that is free unless a size is `asked` for.

    An operator asks for a number of tokens. A target that restarts asks for the very cache that it had, since the
    memory that is free now lacks the drafter's cache.
    """
    if isinstance(asked, CacheSize):
        return _with_pages(asked, runner, device, max_running, asked.pages * PAGE_SIZE, drafting)
    if runner.sliding.page_bytes and not any(runner.state_bytes):
        with suppress(StartupError):  # Few tokens may fit as whole pages, and yet not beside all those sliding ones.
            if size := _sliding_cache(runner, device, max_running, asked, drafting):
                return size
    return whole_page_cache(runner, device, max_running, asked, drafting)


def whole_page_cache(
    runner: Runner, device: str, max_running: int, tokens: int | None = None, drafting: DraftingBytes = NO_DRAFTING
) -> CacheSize:
    """As `target_cache`, with every page in all layers."""
    states = _states(runner, device, _SLOTS_PER_REQUEST * max_running, _LEAST_ENTRIES)
    if _bytes_of(runner, states) > free_bytes(device) * _SHARES[device].most:
        raise StartupError("the target's weights leave no memory for its recurrent state")
    return _with_pages(CacheSize(0, states), runner, device, max_running, tokens, drafting)


def _sliding_cache(
    runner: Runner, device: str, max_running: int, tokens: int | None, drafting: DraftingBytes
) -> CacheSize | None:
    """A cache in which the sliding layers have fewer pages than the others, or None if that gains nothing.

    They get a window for each request, as far as whole pages would give them as many. The prefix cache reaches only as
    far as their pages do, so they also get at least half of those, and whatever memory the other layers do not need.
    """
    whole_bytes = runner.page_bytes + drafting.drafter + (drafting.features if device == "cpu" else 0)
    own_bytes, usual_bytes = runner.sliding.page_bytes, int(free_bytes(device) * _SHARES[device].usual)
    whole_pages, each = usual_bytes // whole_bytes, most_pages(runner.sliding.window)
    if whole_pages < each:
        return None
    windows = max_running * (each + 1)  # Admission wants a spare page for each request.
    least = min(max(windows, whole_pages // 2), whole_pages)
    pages = _with_pages(CacheSize(0, sliding_pages=least), runner, device, max_running, tokens, drafting).pages
    sliding_pages = max(least, (usual_bytes - pages * (whole_bytes - own_bytes)) // own_bytes)
    if sliding_pages < pages:
        return CacheSize(pages, sliding_pages=sliding_pages)
    return None


def _with_pages(
    size: CacheSize, runner: Runner, device: str, max_running: int, tokens: int | None, drafting: DraftingBytes
) -> CacheSize:
    """`size`, with the pages for `tokens`, or else with as many as are due beside its state and its sliding pages."""
    context, page_bytes = pages_for(runner.shape.context_length), runner.page_bytes
    set_aside = _bytes_of(runner, size.states)
    if size.sliding_pages:
        page_bytes = max(page_bytes - runner.sliding.page_bytes, 1)  # All of Mistral's layers slide.
        set_aside += size.sliding_pages * runner.sliding.page_bytes
    if device == "cpu":  # Here the target leaves most of the memory anyway, and so enough for a drafter.
        pages = _pages_in(device, page_bytes + drafting.features, context, tokens, set_aside)
    else:
        pages = _pages_in(device, page_bytes, context, tokens, set_aside, drafting.drafter)
        if drafting.features:
            pages = min(pages, _pages_in("cpu", drafting.features, context, tokens))
    return size._replace(pages=min(pages, max_running * context) if tokens is None else pages)


def drafter_cache(runner: Runner, device: str, pages_of_target: int) -> CacheSize:
    """Enough to follow every text that the target holds, and some for the trees, as far as they fit."""
    shares = _SHARES[device]
    share = shares.usual if device == "cpu" else shares.most  # On a GPU, nothing comes after this cache.
    states = _states(runner, device, most_slots=pages_of_target, least_entries=_TREE_PAGES)
    fitting = (int(free_bytes(device) * share) - _bytes_of(runner, states)) // runner.page_bytes
    return CacheSize(max(min(pages_of_target + _TREE_PAGES, fitting), 2), states)


def states_for(runner: Runner, requests: int) -> StateSizes:
    """The recurrent state for a tool that runs so many requests at once, whatever memory is free."""
    if not any(runner.state_bytes):
        return NO_STATE
    return StateSizes(SLOTS_HELD_PER_REQUEST * requests, _LEAST_ENTRIES + _ENTRIES_PER_SLOT * requests)


def _states(runner: Runner, device: str, most_slots: int, least_entries: int) -> StateSizes:
    """As many slots as the state's share holds, but at least one, and their entries. Each running request needs one."""
    slot_bytes, entry_bytes = runner.state_bytes
    if not entry_bytes:
        return NO_STATE
    budget = int(free_bytes(device) * _SHARES[device].usual * _STATE_SHARE) - least_entries * entry_bytes
    slots = max(min(budget // (slot_bytes + _ENTRIES_PER_SLOT * entry_bytes), most_slots), 1)
    return StateSizes(slots, least_entries + _ENTRIES_PER_SLOT * slots)


def _bytes_of(runner: Runner, states: StateSizes) -> int:
    return states.slots * runner.state_bytes.slots + states.entries * runner.state_bytes.entries


def _pages_in(
    device: str, page_bytes: int, context: int, tokens: int | None, set_aside: int = 0, drafter_page_bytes: int = 0
) -> int:
    """How many of the target's pages to put in one device's memory. `context` is in pages too.

    The bytes that are `set_aside`, for state or sliding layers, come out of the same shares.

    The usual share holds a drafter's page for each. But `tokens` and one whole context come before the drafter, which
    must change only the speed, and whose cache is already there when the target restarts.
    """
    free, shares = free_bytes(device), _SHARES[device]
    if tokens is not None:
        fitting = max(free - set_aside, 0) // page_bytes
        if pages_for(tokens) > fitting:
            memory = "free memory" if device == "cpu" else "the GPU's free memory"
            raise StartupError(f"kv_cache_tokens is {tokens}, but {memory} holds only {fitting * PAGE_SIZE}")
        return pages_for(tokens)
    most = int((free - int(set_aside / shares.most)) // page_bytes * shares.most)
    if most < 2:
        raise StartupError("the target's weights leave no memory for a KV cache")
    left = free - int(set_aside / shares.usual)
    pairs = (left - _TREE_PAGES * drafter_page_bytes) // (page_bytes + drafter_page_bytes)
    return max(int(pairs * shares.usual), min(context, most))
