"""How a GPU's memory and the host's are divided between the two caches and a block drafter's features."""

from types import SimpleNamespace

import pytest

from foredraft.decoding.batch import PAGE_SIZE
from foredraft.decoding.errors import StartupError
from foredraft.models import memory
from foredraft.models.drafters.block.features import FeatureStore
from foredraft.models.memory import DraftingBytes, drafter_pages, target_pages
from foredraft.models.runner import Shape

GIB = 2**30


def model(kib_per_token, context=40960):
    page_bytes = PAGE_SIZE * 1024 * kib_per_token
    return SimpleNamespace(shape=Shape(9, context), page_bytes=page_bytes, kernels="", reserve=lambda pages: None)


QWEN3_8B, QWEN3_06B = model(144), model(112)


@pytest.fixture
def free(monkeypatch):
    by_device = {"cuda": 60 * GIB, "cpu": 100 * GIB}
    monkeypatch.setattr(memory, "free_bytes", by_device.get)
    return by_device


@pytest.mark.parametrize("drafter", [QWEN3_06B, model(20), model(300)])
def test_a_drafter_on_the_targets_gpu_can_follow_every_text(free, drafter):
    drafting = DraftingBytes(drafter=drafter.page_bytes)
    pages = target_pages(QWEN3_8B, "cuda", 64, None, drafting)
    free["cuda"] -= pages * QWEN3_8B.page_bytes
    own = drafter_pages(drafter, "cuda", pages)
    assert own == pages + 256
    assert 0.74 < (pages * QWEN3_8B.page_bytes + own * drafter.page_bytes) / (60 * GIB) < 0.76

    free["cuda"] = 60 * GIB - own * drafter.page_bytes  # The target restarts beside the drafter's cache.
    assert target_pages(QWEN3_8B, "cuda", 64, pages * PAGE_SIZE, drafting) == pages


def test_a_drafter_never_shortens_the_targets_context(free):
    free["cuda"] = 7 * GIB
    assert target_pages(QWEN3_8B, "cuda", 64, None, DraftingBytes(drafter=QWEN3_06B.page_bytes)) * PAGE_SIZE == 40960


@pytest.mark.parametrize("device", ["cuda", "cpu"])
def test_features_count_against_the_hosts_memory(free, device):
    store = FeatureStore(model(16, context=512), width=8192)
    free["cpu"], drafting = GIB, DraftingBytes(features=store.feature_page_bytes)
    pages = target_pages(store, device, 1000, None, drafting)
    store.reserve(pages)
    assert store._pages.nbytes + (pages * store.page_bytes if device == "cpu" else 0) == GIB / 4
    with pytest.raises(StartupError, match="kv_cache_tokens is 65537, but free memory holds only"):
        target_pages(store, device, 1000, 65537, drafting)
