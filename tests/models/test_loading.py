import hashlib
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from huggingface_hub.utils._shared_blobs import publish_blob_to_shared_store
from safetensors.torch import load_file, save_file

from foredraft.decoding.batch import PAGE_SIZE
from foredraft.decoding.errors import StartupError
from foredraft.models import memory, selfcheck
from foredraft.models.backends.cpu import machine
from foredraft.models.backends.cpu.runner import CpuRunner
from foredraft.models.loading import load_drafter, load_target
from foredraft.models.reference import Reference
from foredraft.models.runner import Result
from foredraft.models.timing import time_passes
from foredraft.models.weights.checkpoint import Checkpoint
from support import tiny


@pytest.fixture
def folder(tiny_target, tmp_path):
    return Path(shutil.copytree(tiny_target, tmp_path / "model"))


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    return str(folder)


def test_a_float32_checkpoint_is_rounded_only_on_request_whatever_its_config_says(folder, tiny_target):
    exact = selfcheck.probe_logits(load_target(tiny_target).runner)
    mislabelled = load_target(edit_config(folder, dtype="bfloat16"))
    assert mislabelled.dtype == "float32"
    np.testing.assert_array_equal(selfcheck.probe_logits(mislabelled.runner), exact)
    assert not np.array_equal(selfcheck.probe_logits(load_target(tiny_target, dtype="bfloat16").runner), exact)


def test_the_fingerprint_follows_weights_and_dtype_but_not_the_folder_or_threads(folder, tiny_target):
    original = load_target(tiny_target).fingerprint
    assert load_target(str(folder), threads=2).fingerprint == original
    assert load_target(tiny_target, dtype="float16").fingerprint != original
    weights = load_file(folder / "model.safetensors")
    weights["model.embed_tokens.weight"][300, 0] += 1e-3
    save_file(weights, folder / "model.safetensors")
    assert load_target(str(folder)).fingerprint != original


@pytest.mark.parametrize("xet", [False, True])
def test_weights_in_the_hubs_cache_have_the_same_digest_and_are_not_hashed(folder, tmp_path, monkeypatch, xet):
    expected, weights = Checkpoint(str(folder)).digest(), folder / "model.safetensors"
    blob = tmp_path / "models--some--model" / "blobs" / hashlib.sha256(weights.read_bytes()).hexdigest()
    blob.parent.mkdir(parents=True)
    weights.rename(blob)
    weights.symlink_to(Path("..") / blob.relative_to(tmp_path))
    if xet:
        size = blob.stat().st_size
        assert publish_blob_to_shared_store(
            blob_path=str(blob), xet_hash="ab" * 32, cache_dir=tmp_path, expected_size=size
        )
    monkeypatch.setattr(hashlib, "file_digest", lambda *_: pytest.fail("the weights were hashed"))
    assert Checkpoint(str(folder)).digest() == expected


def test_a_sharded_checkpoint_loads(tmp_path):
    tiny.model().save_pretrained(tmp_path, max_shard_size="100KB")
    assert load_target(str(tmp_path)).invariant


@pytest.mark.parametrize("load", [load_target, load_drafter])
@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"model_type": "mamba"}, "'linear_attention', whose state"),
        ({"model_type": "qwen3", "layer_types": ["linear_attention", "full_attention"]}, "'linear_attention'"),
        ({"rope_parameters": {"rope_type": "proportional", "rope_theta": 1e4}}, "'proportional'"),
        ({"quantization_config": {"quant_method": "hqq"}}, "quant_method 'hqq'"),
        ({"num_hidden_layers": 3}, "layers.2"),
        ({"intermediate_size": 128}, "mlp"),
    ],
)
def test_what_cannot_be_computed_is_refused_by_name(folder, load, changes, named):
    with pytest.raises(StartupError, match=named) as refusal:
        load(edit_config(folder, **changes))
    assert "\n" not in str(refusal.value)


def test_a_damaged_weights_file_is_one_line(folder):
    (folder / "model.safetensors").write_bytes((folder / "model.safetensors").read_bytes()[:5000])
    with pytest.raises(StartupError, match=r"model.safetensors is truncated or damaged .* again$"):
        load_target(str(folder))


def wrong(self, batch, run=CpuRunner.run):
    return Result(run(self, batch).outputs * np.float32(1.1))


def batch_dependent(self, batch, run=CpuRunner.run):
    return Result(run(self, batch).outputs * np.float32(1 + 1e-6 * len(batch.segments)))


@pytest.mark.parametrize(
    ("where", "fault", "reason"),
    [
        ("machine.INSTRUCTION_SET", None, "they need AVX2"),
        ("runner.CpuRunner.run", wrong, "differ from transformers"),
        ("runner.CpuRunner.run", batch_dependent, "depend on the batch"),
    ],
)
def test_kernels_that_cannot_be_trusted_give_way_to_torch(tiny_target, monkeypatch, where, fault, reason):
    expected = selfcheck.probe_logits(load_target(tiny_target).runner)
    monkeypatch.setattr(f"foredraft.models.backends.cpu.{where}", fault)
    target = load_target(tiny_target)
    assert (target.runner.kernels, target.invariant) == ("torch", False)
    assert reason in target.warning
    np.testing.assert_allclose(selfcheck.probe_logits(target.runner), expected, atol=1e-4)


def raising(self, batch):
    raise RuntimeError("illegal instruction")


@pytest.mark.parametrize(("fault", "reason"), [(wrong, "differ from transformers"), (raising, "illegal instruction")])
def test_an_operator_can_insist_on_the_tuned_kernels(tiny_target, monkeypatch, fault, reason):
    assert load_target(tiny_target, allow_fallback=False).invariant
    monkeypatch.setattr(CpuRunner, "run", fault)
    with pytest.raises(StartupError, match=f"allow_fallback is off.*{reason}"):
        load_target(tiny_target, allow_fallback=False)


def test_an_activation_that_the_kernels_lack_takes_torch(folder):
    assert "'relu'" in load_target(edit_config(folder, hidden_act="relu")).warning
    assert load_drafter(str(folder)).kernels == "torch"


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")
def test_a_missing_gpu_is_one_line(tiny_target):
    with pytest.raises(StartupError, match=r"CUDA|NVIDIA"):
        load_target(tiny_target, device="cuda")


def test_the_kv_budget_comes_from_memory_unless_it_is_set(tiny_target, monkeypatch):
    runner = load_target(tiny_target).runner
    assert set(time_passes(runner)) >= {1, 2, 3, 4}

    def budget(free_pages, max_running=64, tokens=None):
        monkeypatch.setattr(memory, "free_bytes", lambda device: free_pages * runner.page_bytes)
        return memory.target_cache(runner, "cpu", max_running, tokens).pages

    one_context = tiny.CONTEXT // PAGE_SIZE
    assert [budget(1000), budget(100), budget(40), budget(10**6, 2)] == [250, one_context, 24, 2 * one_context]
    assert budget(1000, tokens=100) == 7
    with pytest.raises(StartupError, match="kv_cache_tokens is 1601, but free memory holds only 1600"):
        budget(100, tokens=1601)


def test_the_bfloat16_kernels_are_invariant_and_round_a_little(tiny_target):
    exact, narrow = (load_target(tiny_target, dtype="bfloat16", kernels=name) for name in ("invariant", "bfloat16"))
    assert (narrow.invariant, narrow.runner.kernels) == (True, f"{machine.INSTRUCTION_SET}-bfloat16")
    assert narrow.fingerprint != exact.fingerprint
    expected = selfcheck.probe_logits(exact.runner)
    assert 0 < np.abs(selfcheck.probe_logits(narrow.runner) - expected).mean() < 0.01 * expected.std()


def test_the_bfloat16_kernels_are_refused_for_other_weights(tiny_target):
    with pytest.raises(StartupError, match="the weights have another type"):
        load_target(tiny_target, dtype="float32", kernels="bfloat16")


def test_a_shorter_context_keeps_the_bits_and_a_longer_one_is_refused(tiny_target):
    whole, cut = load_target(tiny_target), load_target(tiny_target, context_length=40)
    assert (cut.runner.shape.context_length, cut.fingerprint) == (40, whole.fingerprint)
    np.testing.assert_array_equal(selfcheck.probe_logits(cut.runner), selfcheck.probe_logits(whole.runner))
    with pytest.raises(StartupError, match=r"context_length is 513, but .* has only 512 positions"):
        load_target(tiny_target, context_length=513)


@pytest.mark.parametrize("load", [load_target, load_drafter])
def test_the_files_are_not_mapped_once_a_model_is_loaded(folder, load):
    loaded = load(str(folder))
    assert loaded and str(folder) not in Path("/proc/self/maps").read_text()


def test_a_leftover_key_of_another_family_changes_nothing(folder, tiny_target):
    logits = selfcheck.probe_logits(load_target(edit_config(folder, num_local_experts=8)).runner)
    np.testing.assert_array_equal(logits, selfcheck.probe_logits(load_target(tiny_target).runner))


def store_in(folder, dtype, but):
    """Rounds the checkpoint's tensors to `dtype`, except those with `but` in their names, and adds a float32 buffer."""
    weights = load_file(folder / "model.safetensors") | {"model.rotary_emb.inv_freq": torch.ones(8)}
    kept = {name: tensor for name, tensor in weights.items() if but in name or "inv_freq" in name}
    save_file({name: tensor.to(dtype) for name, tensor in weights.items()} | kept, folder / "model.safetensors")
    return str(folder)


@pytest.mark.parametrize(
    ("narrow", "wide", "served"),
    [
        (torch.bfloat16, "inv_freq", "bfloat16"),
        (torch.bfloat16, "norm", "bfloat16"),
        (torch.float16, "norm", "float16"),
        (torch.bfloat16, "lm_head", "float32"),
    ],
)
def test_the_matrices_decide_the_type_and_nothing_is_rounded(folder, narrow, wide, served):
    """Release 0.1.0 served all of these as `--dtype float32` does, so that has the bits and fingerprint to keep."""
    name = store_in(folder, narrow, but=wide)
    target, widened = load_target(name), load_target(name, dtype="float32")
    assert (target.dtype, target.warning, target.fingerprint) == (served, None, widened.fingerprint)
    np.testing.assert_array_equal(selfcheck.probe_logits(target.runner), selfcheck.probe_logits(widened.runner))


@pytest.mark.parametrize("dtype", ["auto", "float16"])
def test_the_reference_has_the_float32_norms_and_no_copy_of_the_matrices(folder, dtype, monkeypatch):
    seen, make = [], Reference.of

    def spy(model, *rest):
        seen.append((model.lm_head.weight.dtype, make(model, *rest)))
        return seen[-1][1]

    monkeypatch.setattr(Reference, "of", spy)
    target = load_target(store_in(folder, torch.bfloat16, but="norm"), dtype=dtype)
    ((loaded_as, reference),) = seen
    assert loaded_as == torch.bfloat16
    np.testing.assert_allclose(selfcheck.probe_logits(target.runner), reference.logits, atol=1e-4)


def test_a_large_unquantised_target_is_told_of_faster_settings(tiny_target, monkeypatch):
    assert load_target(tiny_target).advice is None
    monkeypatch.setattr("foredraft.models.advice.LEAST_WEIGHTS", 1000)
    assert "with quantization int8" in load_target(tiny_target).advice
    assert load_target(tiny_target, quantization="int8").advice is None
    for has_instructions in (False, True):
        monkeypatch.setattr(machine, "HAS_BFLOAT16_DOTS", has_instructions)
        assert ("kernels bfloat16" in load_target(tiny_target, dtype="bfloat16").advice) == has_instructions
