"""Quantised targets and the float16 cache, from a model's name to its logits."""

from contextlib import nullcontext

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from foredraft.decoding.errors import StartupError
from foredraft.models import selfcheck
from foredraft.models.backends.cpu.quantized.layout import Layout
from foredraft.models.backends.cpu.runner import CpuRunner
from foredraft.models.families.registry import build_program, read_config
from foredraft.models.loading import load_target
from foredraft.models.reference import load_transformers_model
from foredraft.models.weights.checkpoint import Checkpoint
from support import operations, quantized_checkpoints, tiny
from support.operations import CASES, TOKENS, at_once, in_pieces
from support.ranks import in_two_ranks


def error_of(runner, model):
    expected = tiny.logits(model, TOKENS)
    return np.sqrt(np.square(at_once(runner) - expected).mean()) / expected.std()


@pytest.mark.parametrize(
    ("family", "overrides"),
    [("llama", {}), ("qwen2", {"tie_word_embeddings": True}), ("gemma2", {}), ("phi3", {}), ("gpt2", {})],
)
def test_a_model_rounded_at_load_stays_close_and_invariant(family, overrides, tmp_path):
    folder = tiny.save(model := tiny.model(family, **overrides), tmp_path)
    fine, coarse = (load_target(folder, quantization=bits, allow_fallback=False) for bits in ("int8", "int4"))
    assert (fine.dtype, coarse.dtype) == ("int8", "int4") and fine.invariant and coarse.invariant
    assert 0.001 < error_of(fine.runner, model) < 0.05 < error_of(coarse.runner, model) < 0.6
    np.testing.assert_array_equal(in_pieces(coarse.runner, seed=0), at_once(coarse.runner))


def test_each_arithmetic_has_its_own_fingerprint(tiny_target):
    settings = [("none", "auto"), ("none", "float16"), ("int8", "auto"), ("int8", "float32"), ("int4", "auto")]
    targets = [load_target(tiny_target, quantization=bits, kv_cache_dtype=cache) for bits, cache in settings]
    assert len({target.fingerprint for target in targets}) == len(settings)
    assert all(target.invariant for target in targets)
    assert targets[0].runner.page_bytes == 2 * targets[1].runner.page_bytes == 2 * targets[2].runner.page_bytes
    assert load_target(tiny_target, kv_cache_dtype="float32").fingerprint == targets[0].fingerprint
    assert load_target(tiny_target, threads=3, quantization="int4").fingerprint == targets[4].fingerprint


def test_the_check_at_load_catches_a_wrong_quantised_kernel(tiny_target, monkeypatch):
    pack = Layout.pack

    def pack_one_code_wrongly(layout, pieces, panels):
        pack(layout, pieces, panels)
        panels[:, :, layout.codes_start :: 4][:, :, :16] ^= 0x80  # The first input of each block, for every output.

    monkeypatch.setattr(Layout, "pack", pack_one_code_wrongly)
    with pytest.raises(StartupError, match="logits differ from transformers'"):
        load_target(tiny_target, quantization="int8", allow_fallback=False)


def test_the_check_at_load_allows_fp8_no_rounding_of_activations(tmp_path, monkeypatch):
    quantized_checkpoints.save("fp8-static", tmp_path)
    probe = selfcheck.probe_logits
    monkeypatch.setattr(selfcheck, "probe_logits", lambda *args, **kwargs: 1.01 * probe(*args, **kwargs))
    with pytest.raises(StartupError, match="logits differ from transformers'"):
        load_target(str(tmp_path), allow_fallback=False)


def test_the_reference_holds_no_matrix_of_a_model_rounded_at_load(tmp_path):
    checkpoint = Checkpoint(tiny.save(tiny.model().bfloat16(), tmp_path))
    config, tensors = read_config(checkpoint), checkpoint.tensors()
    tensors.quantize("int8")
    build_program(config, tensors)
    model = load_transformers_model(None, config, tensors, tiny.CONTEXT, narrowing=0)
    assert [name for name, parameter in model.named_parameters() if parameter.ndim > 1] == []


def test_ranks_divide_a_quantised_target(tiny_target):
    whole = selfcheck.probe_logits(load_target(tiny_target, quantization="int4").runner)

    def probe(group):
        target = load_target(tiny_target, quantization="int4", group=group, allow_fallback=False)
        return selfcheck.probe_logits(target.runner)

    first, second = in_two_ranks(probe)
    np.testing.assert_array_equal(first, second)
    assert np.abs(first - whole).mean() < 0.03 * whole.std()


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"quantization": "int8", "kernels": "bfloat16"}, "the weights are quantised"),
        ({"kv_cache_dtype": "float16", "kernels": "vendor"}, "only the tuned CPU kernels"),
    ],
)
def test_settings_that_cannot_be_honoured_are_refused(settings, reason, tiny_target):
    with pytest.raises(StartupError, match=reason):
        load_target(tiny_target, **settings)


@pytest.mark.parametrize("name", [name for name in CASES if name.startswith("attention")])
def test_a_float16_cache_is_close_and_invariant(name):
    program = operations.program(name)
    exact, runner = at_once(CpuRunner(program, 1)), CpuRunner(program, 2, float16_cache=True)
    assert 0 < np.abs(at_once(runner) - exact).max() < 0.01 * exact.std()
    np.testing.assert_array_equal(in_pieces(runner, seed=1), at_once(runner))


def test_a_float16_cache_holds_a_huge_value_at_its_largest():
    model = tiny.model()
    with torch.no_grad():
        model.model.layers[0].self_attn.v_proj.weight *= 1e6
    assert np.isfinite(at_once(CpuRunner(tiny.program(model), 1, float16_cache=True))).all()


def test_a_bias_that_the_config_lacks_is_refused_unless_it_is_zero(tmp_path):
    quantized_checkpoints.save("gptq", tmp_path)
    weights = load_file(tmp_path / "model.safetensors")
    for value, outcome in [(0.0, nullcontext()), (0.5, pytest.raises(StartupError, match=r"such as .*o_proj\.bias"))]:
        save_file(weights | {"model.layers.0.self_attn.o_proj.bias": torch.tensor([value])}, tmp_path / "other")
        (tmp_path / "other").replace(tmp_path / "model.safetensors")
        with outcome:
            assert load_target(str(tmp_path)).dtype == "quantized"


def test_a_quantised_checkpoint_is_not_rounded_again(tmp_path):
    quantized_checkpoints.save("gptq", tmp_path)
    with pytest.raises(StartupError, match="quantised already"):
        load_target(str(tmp_path), quantization="int4")
