"""A divided model, with its ranks as threads that talk over Gloo."""

import json
import threading
from concurrent.futures import Future
from pathlib import Path

import numpy as np
import pytest
import torch

from foredraft.decoding.batch import Segment
from foredraft.decoding.errors import StartupError
from foredraft.models import checkpoint, memory, selfcheck
from foredraft.models.backends.cpu.runner import CpuRunner
from foredraft.models.checkpoint import Checkpoint
from foredraft.models.loading import load_target
from foredraft.models.plain import PlainRunner
from foredraft.models.ranks.mirror import Leader, obey
from foredraft.models.ranks.ranks import Ranks
from foredraft.models.ranks.rendezvous import find_store, open_store
from support import tiny

TOKENS = list(range(5, 26))
_READING = threading.Lock()  # transformers patches torch for as long as it loads.


@pytest.fixture
def on_ranks(tmp_path):
    """Calls a function with each rank's group at once, and returns the results by rank."""

    def run(size, function):
        store, venue = open_store("127.0.0.1", tmp_path)
        results = [Future() for _ in range(size)]

        def main(rank):
            try:
                ranks = Ranks(find_store(venue) if rank else store, rank, ["127.0.0.1"] * size, "cpu")
                results[rank].set_result(function(ranks))
            except Exception as error:
                results[rank].set_exception(error)

        for rank in range(size):
            threading.Thread(target=main, args=[rank], daemon=True).start()
        return [result.result(200) for result in results]

    return run


def read(folder, ranks):
    with _READING:
        return Checkpoint(str(folder)).read("float32", ranks)


def save(model, folder, **options):
    model.save_pretrained(folder / "model", **options)
    return folder / "model"


BIASED_AND_TIED = {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}
UNEVEN = {"hidden_size": 54, "num_attention_heads": 9, "num_key_value_heads": 3, "head_dim": 6, "vocab_size": 333}


@pytest.mark.parametrize(
    ("family", "overrides", "heads"),
    [
        ("llama", BIASED_AND_TIED | UNEVEN, [(3, 1), (6, 2)]),
        ("qwen2", {}, [(2, 1), (1, 1), (1, 1)]),  # More ranks than KV heads.
        ("qwen3", {"head_dim": 32}, [(2, 1), (2, 1)]),
        ("mistral", {"sliding_window": 7}, [(2, 1), (2, 1)]),
        ("gemma3_text", {"final_logit_softcapping": 5.0, "tie_word_embeddings": True}, [(2, 1), (2, 1)]),
    ],
)
def test_the_shards_give_the_logits_of_the_whole(on_ranks, tmp_path, family, overrides, heads):
    whole = tiny.model(family, **overrides)
    folder = save(whole, tmp_path, max_shard_size="100KB")
    with torch.no_grad():
        expected = whole(torch.tensor([TOKENS])).logits[0].numpy()

    def compute(ranks):
        shard = read(folder, ranks)
        assert (shard.config.num_attention_heads, shard.config.num_key_value_heads) == heads[ranks.rank]
        logits = [shard(torch.tensor([TOKENS]), use_cache=False).logits[0].numpy()]
        for runner in (CpuRunner(shard, 1, group=ranks), PlainRunner(shard, "cpu")):
            runner.reserve(2)
            runner.forward([Segment(TOKENS[:3], 0, [0], 0)])  # A pass with no outputs.
            logits.append(runner.forward([Segment(TOKENS, 0, [0, 1], len(TOKENS))]))
        return np.stack(logits)

    first, *others = on_ranks(len(heads), compute)
    np.testing.assert_allclose(first, np.stack([expected] * 3), atol=2e-4)
    np.testing.assert_array_equal(others, [first] * len(others))


def test_a_sum_is_taken_in_the_order_of_the_ranks_and_rounded_once(on_ranks):
    parts = torch.randn(3, 500, 64, generator=torch.Generator().manual_seed(0))
    for each in (parts, parts.bfloat16()):
        expected = (each[0].float() + each[1] + each[2]).to(each.dtype)
        for total in on_ranks(3, lambda ranks, each=each: ranks.sum(each[ranks.rank])):
            assert torch.equal(total, expected)


def test_followers_repeat_the_leaders_passes_and_the_tightest_sizes_the_cache(on_ranks, tiny_target, monkeypatch):
    free = threading.local()
    monkeypatch.setattr(memory, "free_bytes", lambda device: free.bytes)
    crowd = [Segment([token] * 16, 0, [2] * 300, 1) for token in TOKENS]  # Too long for one frame.

    def passes(runner):
        runner.reserve(3)
        runner.forward([Segment(TOKENS, 0, [0, 1], 0)])
        return runner.forward([*crowd, Segment([7, 8], 18, [0, 1], 2)])

    def serve(ranks):
        runner = CpuRunner(read(tiny_target, ranks), 1, group=ranks)
        free.bytes = 2 * runner.page_bytes * (100 if ranks.rank else 1000)
        if ranks.rank:
            with pytest.raises(RuntimeError, match="peer"):  # The leader has gone.
                obey(runner, ranks)
            return None
        leader = Leader(runner, ranks)
        results = leader.target_pages("cpu", 64, None), passes(leader)
        del ranks._gloo
        return results

    (pages, logits), _ = on_ranks(2, serve)
    whole = CpuRunner(tiny.model(), 1)
    np.testing.assert_allclose(logits, passes(whole), atol=2e-4)
    free.bytes = 100 * whole.page_bytes
    assert pages == memory.target_pages(whole, "cpu", 64, None)


def test_the_fingerprint_covers_the_ranks_and_each_file_is_hashed_once(on_ranks, tmp_path, monkeypatch):
    folder, hashed = save(tiny.model(), tmp_path, max_shard_size="100KB"), []
    whole, real_read = Checkpoint(str(folder)).digest(), Checkpoint.read

    def read_in_turn(*arguments):
        with _READING:
            return real_read(*arguments)

    def digest(ranks):
        stored = Checkpoint(str(folder))
        stored.read("float32", ranks)
        return stored.digest()

    monkeypatch.setattr(Checkpoint, "read", read_in_turn)
    monkeypatch.setattr(checkpoint, "_sha256", lambda path, real=checkpoint._sha256: hashed.append(path) or real(path))
    assert on_ranks(2, digest) == [whole, whole]
    assert sorted(hashed) == sorted(folder.glob("*.safetensors"))

    # With one probe for all, only the number of ranks can tell them apart.
    monkeypatch.setattr(selfcheck, "probe_logits", lambda runner, length: np.zeros(1))
    first, second = on_ranks(2, lambda ranks: load_target(str(folder), kernels="vendor", group=ranks))
    assert first.fingerprint == second.fingerprint != load_target(str(folder), kernels="vendor").fingerprint
    assert not first.invariant


class FirstOf:
    rank = 0

    def __init__(self, size):
        self.size = size


@pytest.mark.parametrize(
    ("family", "overrides", "changes", "size", "reason"),
    [
        ("gpt2", {}, {}, 2, "tensor_parallel is 2.*gpt2 architecture"),
        ("llama", {}, {}, 5, "tensor_parallel is 5.*only 4 attention heads"),
        ("llama", {}, {"intermediate_size": 64}, 2, "mlp.*does not fit its config"),
        ("llama", {}, {"num_hidden_layers": 3}, 2, "model.layers.2"),
        ("llama", {"tie_word_embeddings": True}, {"tie_word_embeddings": False}, 2, "lacks lm_head"),
    ],
)
def test_what_cannot_be_divided_is_refused_with_the_reason(tmp_path, family, overrides, changes, size, reason):
    config = Path(save(tiny.model(family, **overrides), tmp_path), "config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | changes))
    with pytest.raises(StartupError, match=reason):
        read(config.parent, FirstOf(size))
