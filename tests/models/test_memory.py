"""How a GPU's memory and the host's are divided between the two caches and a block drafter's features."""

from operator import mul
from types import SimpleNamespace

import pytest

from foredraft.decoding.batch import NO_STATE, PAGE_SIZE, StateSizes
from foredraft.decoding.errors import StartupError
from foredraft.models import memory
from foredraft.models.drafters.features import FeatureStore
from foredraft.models.memory import DraftingBytes, drafter_cache, target_cache, whole_page_cache
from foredraft.models.runner import NO_SLIDING, Shape, Sliding

GIB = 2**30


def model(kib_per_token, context=40960, state_bytes=NO_STATE, sliding=NO_SLIDING):
    page_bytes = PAGE_SIZE * 1024 * kib_per_token
    return SimpleNamespace(
        shape=Shape(9, context),
        page_bytes=page_bytes,
        state_bytes=state_bytes,
        sliding=sliding,
        kernels="",
        reserve=lambda *_: None,
    )


QWEN3_8B, QWEN3_06B = model(144), model(112)


@pytest.fixture
def free(monkeypatch):
    by_device = {"cuda": 60 * GIB, "cpu": 100 * GIB}
    monkeypatch.setattr(memory, "free_bytes", by_device.get)
    return by_device


@pytest.mark.parametrize("drafter", [QWEN3_06B, model(20), model(300)])
def test_a_drafter_on_the_targets_gpu_can_follow_every_text(free, drafter):
    drafting = DraftingBytes(drafter=drafter.page_bytes)
    pages = target_cache(QWEN3_8B, "cuda", 64, None, drafting).pages
    free["cuda"] -= pages * QWEN3_8B.page_bytes
    own = drafter_cache(drafter, "cuda", pages).pages
    assert own == pages + 256
    assert 0.74 < (pages * QWEN3_8B.page_bytes + own * drafter.page_bytes) / (60 * GIB) < 0.76

    free["cuda"] = 60 * GIB - own * drafter.page_bytes  # The target restarts beside the drafter's cache.
    assert target_cache(QWEN3_8B, "cuda", 64, pages * PAGE_SIZE, drafting).pages == pages


def test_a_drafter_never_shortens_the_targets_context(free):
    free["cuda"] = 7 * GIB
    assert (
        target_cache(QWEN3_8B, "cuda", 64, None, DraftingBytes(drafter=QWEN3_06B.page_bytes)).pages * PAGE_SIZE == 40960
    )


@pytest.mark.parametrize("device", ["cuda", "cpu"])
def test_features_count_against_the_hosts_memory(free, device):
    store = FeatureStore(model(16, context=512), width=8192)
    free["cpu"], drafting = GIB, DraftingBytes(features=store.feature_page_bytes)
    pages = target_cache(store, device, 1000, None, drafting).pages
    store.reserve(pages)
    assert store._pages.nbytes + (pages * store.page_bytes if device == "cpu" else 0) == GIB / 4
    with pytest.raises(StartupError, match="kv_cache_tokens is 65537, but free memory holds only"):
        target_cache(store, device, 1000, 65537, drafting)


def test_recurrent_state_counts_against_the_same_memory(free):
    hybrid = model(64, state_bytes=StateSizes(slots=151 * 2**20, entries=4 * 2**20))

    def bytes_taken(max_running, tokens=None):
        pages, (slots, entries), _ = target_cache(hybrid, "cuda", max_running, tokens)
        assert slots <= 3 * max_running
        return pages * hybrid.page_bytes + slots * hybrid.state_bytes.slots + entries * hybrid.state_bytes.entries

    assert [round(bytes_taken(requests) / free["cuda"], 2) for requests in (20, 1000)] == [0.75, 0.75]
    with pytest.raises(StartupError, match="holds only"):
        bytes_taken(64, tokens=free["cuda"] * 9 // 10 // 2**16)
    free["cuda"] = GIB // 4
    with pytest.raises(StartupError, match="no memory for its recurrent state"):
        bytes_taken(64)


def test_sliding_layers_take_only_their_windows_so_that_a_longer_context_fits(free):
    whole = model(960, context=131072)
    gemma = model(960, context=131072, sliding=Sliding(1024, PAGE_SIZE * 1024 * 800))
    assert target_cache(whole, "cuda", 8, None).pages * PAGE_SIZE < 60_000
    pages, _, sliding_pages = target_cache(gemma, "cuda", 8, None)
    assert pages * PAGE_SIZE > 131072 and sliding_pages * PAGE_SIZE < 30_000
    taken = pages * (gemma.page_bytes - gemma.sliding.page_bytes) + sliding_pages * gemma.sliding.page_bytes
    assert round(taken / free["cuda"], 2) == 0.75
    assert target_cache(gemma, "cuda", 8, 4096) == (256, NO_STATE, None)


GEMMA = model(136, context=131072, sliding=Sliding(1024, PAGE_SIZE * 1024 * 116))
MISTRAL = model(128, context=32768, sliding=Sliding(4096, PAGE_SIZE * 1024 * 128))
HYBRID = model(64, context=262144, state_bytes=StateSizes(slots=151 * 2**20, entries=4 * 2**20))


def bytes_of(runner, size):
    saved = (size.pages - (size.sliding_pages or size.pages)) * runner.sliding.page_bytes
    return size.pages * runner.page_bytes - saved + sum(map(mul, size.states, runner.state_bytes))


@pytest.mark.parametrize("max_running", [1, 8, 64])
def test_the_prefix_cache_keeps_half_of_its_reach_and_all_of_it_if_every_layer_slides(free, max_running):
    for runner, share in (GEMMA, 0.5), (MISTRAL, 1):
        size = target_cache(runner, "cuda", max_running, None)
        assert (size.sliding_pages or size.pages) >= int(share * whole_page_cache(runner, "cuda", max_running).pages)
        assert target_cache(runner, "cuda", max_running, 100_000) == (6250, NO_STATE, None)


@pytest.mark.parametrize("runner", [GEMMA, HYBRID], ids=["sliding", "hybrid"])
def test_a_long_context_takes_no_more_than_the_largest_share(free, runner):
    free["cuda"] = 8 * GIB
    assert round(bytes_of(runner, target_cache(runner, "cuda", 64, None)) / free["cuda"], 2) == 0.85


@pytest.mark.parametrize("runner", [GEMMA, MISTRAL, HYBRID], ids=["gemma", "mistral", "hybrid"])
def test_a_restart_beside_the_drafters_cache_gets_the_same_cache_or_is_refused(free, runner):
    free["cuda"], drafting = 8 * GIB, DraftingBytes(drafter=QWEN3_06B.page_bytes)
    size = target_cache(runner, "cuda", 64, None, drafting)
    free["cuda"] = bytes_of(runner, size) + 2**20
    assert target_cache(runner, "cuda", 64, size, drafting) == size
    free["cuda"] -= 2**21
    with pytest.raises(StartupError, match="holds only"):
        target_cache(runner, "cuda", 64, size, drafting)
