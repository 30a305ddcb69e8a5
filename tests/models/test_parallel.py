"""A divided model, with its ranks as threads that talk over Gloo."""

import json
import threading
from concurrent.futures import Future
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from foredraft.decoding.batch import Segment
from foredraft.decoding.errors import StartupError
from foredraft.models import memory, selfcheck
from foredraft.models.backends.cpu.runner import CpuRunner
from foredraft.models.backends.gpu.linear import linear_parts
from foredraft.models.backends.gpu.stages import Stages
from foredraft.models.backends.torch.runner import TorchRunner
from foredraft.models.families.registry import build_program, read_config
from foredraft.models.loading import load_target
from foredraft.models.program.builder import Builder
from foredraft.models.program.operations import Heads, Linear
from foredraft.models.program.sharding import shard
from foredraft.models.ranks.mirror import Leader, obey
from foredraft.models.ranks.ranks import Ranks
from foredraft.models.ranks.rendezvous import find_store, open_store
from foredraft.models.reference import Reference
from foredraft.models.runner import forward
from foredraft.models.weights import checkpoint
from foredraft.models.weights.checkpoint import Checkpoint
from support import operations, tiny
from support.ranks import Echo

TOKENS = list(range(5, 26))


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


def share_of(model, ranks):
    return shard("a tiny model", tiny.program(model), ranks.rank, ranks.size)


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
        ("phi3", {}, [(2, 1), (1, 1), (1, 1)]),  # These two have their projections fused in the file.
        ("gpt2", {}, [(1, 1), (1, 1), (2, 2)]),
    ],
)
def test_the_shards_give_the_logits_of_the_whole(on_ranks, family, overrides, heads):
    whole = tiny.model(family, **overrides)
    expected = tiny.logits(whole, TOKENS)

    def compute(ranks):
        program, logits = share_of(whole, ranks), []
        assert {attention.heads[:2] for attention in program.attentions} == {heads[ranks.rank]}
        for runner in (CpuRunner(program, 1, group=ranks), TorchRunner(program, group=ranks)):
            runner.reserve(2)
            forward(runner, [Segment(TOKENS[:3], 0, [0], 0)])  # A pass with no outputs.
            logits.append(forward(runner, [Segment(TOKENS, 0, [0, 1], len(TOKENS))]))
        return np.stack(logits)

    first, *others = on_ranks(len(heads), compute)
    np.testing.assert_allclose(first, np.stack([expected] * 2), atol=2e-4)
    np.testing.assert_array_equal(others, [first] * len(others))


MIXED_LAYERS = ["sliding_attention", "full_attention"]
GROUPED_MAMBA = {"mamba_n_groups": 2, "mamba_proj_bias": True}


@pytest.mark.parametrize(
    ("family", "overrides", "size", "divides_state"),
    [
        ("gpt_oss", {}, 3, False),
        ("glm4_moe", {}, 2, False),
        ("gemma4_text", {"num_hidden_layers": 4, "layer_types": MIXED_LAYERS * 2, "num_kv_shared_layers": 2}, 2, False),
        ("lfm2", {"conv_bias": True}, 2, True),
        ("qwen3_5_moe_text", {}, 2, True),
        ("qwen3_next", {}, 3, True),  # More ranks than key heads.
        ("granitemoehybrid", GROUPED_MAMBA, 2, True),
        ("granitemoehybrid", {"mamba_n_groups": 1}, 2, False),  # Its norm spans all heads.
        ("nemotron_h", {"moe_latent_size": 48, "n_groups": 2}, 2, True),
    ],
)
def test_so_do_those_of_experts_and_recurrent_layers(on_ranks, family, overrides, size, divides_state):
    model = tiny.model(family, **overrides)
    whole = tiny.program(model)

    def compute(ranks):
        program = shard("a tiny model", whole, ranks.rank, ranks.size)
        assert (program.state_bytes < whole.state_bytes) == divides_state
        return operations.in_pieces(CpuRunner(program, 1, group=ranks), seed=0, tokens=TOKENS)

    first, *others = on_ranks(size, compute)
    np.testing.assert_allclose(first, tiny.logits(model, TOKENS), atol=2e-4)
    np.testing.assert_array_equal(others, [first] * len(others))


def test_a_sum_is_taken_in_the_order_of_the_ranks_and_rounded_once(on_ranks):
    parts = torch.randn(3, 500, 64, generator=torch.Generator().manual_seed(0))
    for each in (parts, parts.bfloat16()):
        expected = (each[0].float() + each[1] + each[2]).to(each.dtype)
        for total in on_ranks(3, lambda ranks, each=each: ranks.sum(each[ranks.rank])):
            assert torch.equal(total, expected)


def test_followers_repeat_the_leaders_passes_and_the_tightest_sizes_the_cache(on_ranks, monkeypatch):
    model, free = tiny.model(), threading.local()
    monkeypatch.setattr(memory, "free_bytes", lambda device: free.bytes)
    crowd = [Segment([token] * 16, 0, [2] * 300, 1) for token in TOKENS]  # Too long for one frame.

    def passes(runner):
        runner.reserve(3)
        forward(runner, [Segment(TOKENS, 0, [0, 1], 0)])
        return forward(runner, [*crowd, Segment([7, 8], 18, [0, 1], 2)])

    def serve(ranks):
        runner = CpuRunner(share_of(model, ranks), 1, group=ranks)
        free.bytes = 2 * runner.page_bytes * (100 if ranks.rank else 1000)
        if ranks.rank:
            with pytest.raises(RuntimeError, match="peer"):  # The leader has gone.
                obey(runner, ranks)
            return None
        leader = Leader(runner, ranks)
        results = leader.target_cache("cpu", 64, None).pages, passes(leader)
        del ranks._gloo
        return results

    (pages, logits), _ = on_ranks(2, serve)
    whole = CpuRunner(tiny.program(model), 1)
    np.testing.assert_allclose(logits, passes(whole), atol=2e-4)
    free.bytes = 100 * whole.page_bytes
    assert pages == memory.target_cache(whole, "cpu", 64, None).pages


def test_the_fingerprint_covers_the_ranks_and_each_file_is_hashed_once(on_ranks, tmp_path, monkeypatch):
    folder, hashed = save(tiny.model(), tmp_path, max_shard_size="100KB"), []
    whole = Checkpoint(str(folder)).digest()
    monkeypatch.setattr(checkpoint, "_sha256", lambda path, real=checkpoint._sha256: hashed.append(path) or real(path))
    assert on_ranks(2, Checkpoint(str(folder)).digest) == [whole, whole]
    assert sorted(hashed) == sorted(folder.glob("*.safetensors"))

    # With one probe for all, only the number of ranks can tell them apart.
    monkeypatch.setattr(Reference, "agrees_with", lambda self, logits: True)
    monkeypatch.setattr(selfcheck, "probe_logits", lambda runner, length: np.zeros(1))
    first, second = on_ranks(2, lambda ranks: load_target(str(folder), kernels="vendor", group=ranks))
    assert first.fingerprint == second.fingerprint != load_target(str(folder), kernels="vendor").fingerprint
    assert not first.invariant


class Uploads(TorchDispatchMode):
    """Notes the bytes of each tensor that is made in the host's memory, and of each that is sent from there."""

    def __init__(self):
        super().__init__()
        self.made, self.sent = [0], []

    def __torch_dispatch__(self, operator, _types, arguments=(), options=None):
        result = operator(*arguments, **options or {})
        if torch.is_tensor(result) and not operator.is_view:
            if result.is_cpu:
                self.made.append(result.nbytes)
            else:
                self.sent += [each.nbytes for each in arguments if torch.is_tensor(each) and each.is_cpu]
        return result


def test_a_shard_goes_from_the_files_to_the_device_in_pieces(tmp_path, monkeypatch):
    monkeypatch.setattr("foredraft.models.weights.matrix._WEIGHTS_PER_PIECE", 1024)
    files = Checkpoint(str(save(tiny.model(max_position_embeddings=16).bfloat16(), tmp_path)))
    config, tensors = read_config(files), files.tensors()
    with Uploads() as uploads:
        program = shard("it", build_program(config, tensors), 0, 2)
        Stages(program, torch.device("meta"), linear_parts, Echo(2))
    assert max(uploads.made + uploads.sent) <= 2048 and sum(uploads.sent) > 100_000
    for matrix in (matrix for op in program.operations if isinstance(op, Linear) for matrix in op.matrices):
        assert torch.equal(matrix.copy_to(torch.device("cpu")), matrix.dense())


@pytest.mark.parametrize(
    ("family", "overrides", "changes", "size", "reason"),
    [
        ("llama", {}, {}, 5, "tensor_parallel is 5.*only 4 attention heads"),
        ("llama", {}, {"intermediate_size": 64}, 2, "mlp.*but its config needs"),
        ("llama", {}, {"num_hidden_layers": 3}, 2, "layers.2"),
        ("llama", {"tie_word_embeddings": True}, {"tie_word_embeddings": False}, 2, "lacks the weight lm_head"),
    ],
)
def test_what_cannot_be_divided_is_refused_with_the_reason(tmp_path, family, overrides, changes, size, reason):
    config = Path(save(tiny.model(family, **overrides), tmp_path), "config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | changes))
    with pytest.raises(StartupError, match=reason):
        load_target(str(config.parent), group=Echo(size))


def test_a_program_with_more_than_attention_between_two_products_is_refused():
    b = Builder(operations.SHAPE, torch.float32)
    qkv = b.scale(b.multiply(b.embed(operations.matrix(50, 8)), operations.matrix(24, 8)), 2.0)
    b.wanted(b.multiply(b.attention(qkv, Heads(2, 2, 4), rope=None), operations.matrix(8, 8)))
    with pytest.raises(StartupError, match="its Attention does not stand alone between two matrix products"):
        shard("it", b.finish(), 0, 2)
