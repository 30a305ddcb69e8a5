"""Mixtures of experts, hybrids and Gemma 4 from GGUF files."""

from functools import cache

import gguf
import numpy as np
import pytest
import torch

from foredraft.decoding.errors import StartupError
from foredraft.models import selfcheck
from foredraft.models.backends.torch.runner import TorchRunner
from foredraft.models.families.registry import build_program, read_config
from foredraft.models.loading import load_target
from foredraft.models.weights.checkpoint import Checkpoint
from foredraft.text import hub
from support import gguf_files, tiny
from support.gguf_cases import CASES, scan
from support.gguf_converter import converted, is_matrix
from support.gguf_files import Type, random_blocks

LENGTH = 24
TOKENS = selfcheck.probe_tokens(tiny.VOCAB_SIZE, LENGTH)


@cache
def original(case):
    return tiny.model(CASES[case].family, **CASES[case].settings)


def write(path, case, keys=None, tensors=None):
    architecture, _, _, own_keys, own_tensors = CASES[case]
    return gguf_files.write(path, original(case), architecture, own_keys | (keys or {}), own_tensors | (tensors or {}))


def stored(case):
    return converted(original(case), CASES[case].architecture)


def logits(name):
    checkpoint = Checkpoint(name)
    program = build_program(read_config(checkpoint), checkpoint.tensors(torch.float32), tiny.CONTEXT)
    return selfcheck.probe_logits(TorchRunner(program), LENGTH)


def assert_is_the_original(name, case):
    np.testing.assert_allclose(logits(name), tiny.logits(original(case), TOKENS), atol=2e-4)


@pytest.mark.parametrize("case", CASES)
def test_a_converted_model_gives_the_originals_logits(tmp_path, case):
    assert_is_the_original(write(tmp_path / "m.gguf", case), case)


@pytest.mark.parametrize("case", CASES)
def test_quantised_matrices_stay_packed_and_equal_their_dequantised_weights(tmp_path, case):
    matrices = {name: each for name, each in stored(case).items() if is_matrix(name, each) and each.shape[-1] % 32 == 0}
    kinds = [Type.Q8_0, Type.MXFP4, Type.Q5_1] * len(matrices)  # So the halves of one original differ in type.
    packed = {
        name: (gguf.quants.quantize(matrices[name], kind), kind) for name, kind in zip(matrices, kinds, strict=False)
    }
    dense = {name: gguf.quants.dequantize(*pair) for name, pair in packed.items()}
    expected = Checkpoint(write(tmp_path / "floats.gguf", case, tensors=dense)).tensors()
    tensors = Checkpoint(write(tmp_path / "packed.gguf", case, tensors=packed)).tensors()
    pairs = [(tensors.peek(name), expected.peek(name)) for name in tensors.unread]
    pairs = [(ours, theirs) for ours, theirs in pairs if not isinstance(ours, torch.Tensor)]
    assert all(torch.equal(ours.dense(), theirs) for ours, theirs in pairs)
    assert sum(theirs.numel() for _, theirs in pairs) == sum(each.size for each in matrices.values())


@pytest.mark.parametrize("case", ["gpt-oss", "granite hybrid", "qwen3-next", "gemma4 with experts"])
def test_a_file_of_16_bits_passes_the_checks_at_load_in_16_bits(tmp_path, case):
    narrow = {name: each.astype(np.float16) for name, each in stored(case).items() if is_matrix(name, each)}
    target = load_target(write(tmp_path / "m.gguf", case, tensors=narrow), context_length=64, allow_fallback=False)
    assert (target.dtype, target.invariant) == ("float16", True)


@pytest.mark.parametrize(("head_size", "gathers"), [(128, False), (96, False), (48, True)])
@pytest.mark.parametrize("kind", ["Q4_K", "Q6_K"])
def test_value_heads_are_untiled_in_the_columns_of_packed_blocks(tmp_path, kind, head_size, gathers):
    heads = 768 // head_size
    blocks, keys = random_blocks(kind, 64, 768), scan(heads, 768, 2, 16)
    others = dict.fromkeys(name for name in stored("qwen3.5") if name.startswith("blk.0."))
    name = write(tmp_path / "m.gguf", "qwen3.5", keys, others | {"blk.0.ssm_out.weight": blocks})
    matrix = Checkpoint(name).tensors().peek("layers.0.linear_attn.out_proj.weight")
    in_file = gguf.quants.dequantize(*blocks).reshape(64, heads, head_size)
    expected = np.concatenate([in_file[:, 0::2], in_file[:, 1::2]], 1).reshape(64, 768)
    assert np.array_equal(matrix.dense(), expected)
    assert np.array_equal(matrix.columns(range(384, 768)).dense(), expected[:, 384:])  # A second rank's.
    assert (matrix.read().sources is not None) == gathers


def joined(case, whole, *parts, axis=0):
    """The tensors that replace modules of the first layer by one that holds them all."""
    tensors, names = stored(case), [f"blk.0.{part}.weight" for part in parts]
    return dict.fromkeys(names) | {f"blk.0.{whole}.weight": np.concatenate([tensors[name] for name in names], axis)}


def test_the_layouts_of_other_versions_of_the_converter_are_the_same_model(tmp_path):
    case = "qwen3.5 with experts"
    tensors = joined(case, "attn_qkv_gate", "attn_qkv", "attn_gate")
    tensors |= joined(case, "ssm_beta_alpha", "ssm_beta", "ssm_alpha")
    tensors |= joined(case, "ffn_gate_up_exps", "ffn_gate_exps", "ffn_up_exps", axis=1)
    tensors["blk.0.ffn_gate_inp_shexp.weight"] = stored(case)["blk.0.ffn_gate_inp_shexp.weight"][0]
    assert_is_the_original(write(tmp_path / "newer.gguf", case, tensors=tensors), case)

    whole = original("qwen3-next").state_dict()["model.layers.0.linear_attn.in_proj_qkvz.weight"].numpy()
    tensors = {"blk.0.attn_qkv.weight": None, "blk.0.attn_gate.weight": None, "blk.0.ssm_in.weight": whole}
    assert_is_the_original(write(tmp_path / "older.gguf", "qwen3-next", tensors=tensors), "qwen3-next")


def test_mtp_layers_are_skipped_only_if_the_file_says_that_they_are(tmp_path):
    tensors = {"blk.2.nextn.eh_proj.weight": np.ones((64, 128), np.float32), "blk.2.attn_norm.weight": np.ones(64, "f")}
    keys = {".block_count": 3, ".nextn_predict_layers": 1, ".attention.recurrent_layers": [True, False, False]}
    keys[".full_attention_interval"] = 4  # The list overrules it.
    assert_is_the_original(write(tmp_path / "mtp.gguf", "qwen3.5", keys, tensors), "qwen3.5")
    with pytest.raises(StartupError, match="2 weights that are not supported"):
        logits(write(tmp_path / "stray.gguf", "qwen3.5", tensors=tensors))
    tensors |= dict.fromkeys(name for name in stored("qwen3.5") if name.startswith("blk."))
    with pytest.raises(StartupError, match="only a model's MTP layers"):
        logits(write(tmp_path / "alone.gguf", "qwen3.5", keys, tensors))


@pytest.mark.parametrize(
    ("case", "key", "value"),
    [
        ("qwen3 with experts", "expert_weights_scale", 2.0),
        ("qwen3 with experts", "nextn_predict_layers", 1),
        ("glm4", "expert_gating_func", 1),
        ("gpt-oss", "rope.freq_base_swa", 500.0),
        ("granite hybrid", "ssm.dt_b_c_rms", True),
        ("granite hybrid", "ssm.time_step_rank", 7),
        ("lfm2", "attention.sliding_window", 8),
        ("lfm2", "attention.head_count_kv", [0, 2, 2]),
        ("qwen3.5", "nextn_predict_layers", 2),
        ("nemotron with experts", "expert_used_count", [0, 3, 0, 2]),
        ("gemma4 with experts", "attention.sliding_window_pattern", [False, True]),
        ("gemma4 with experts", "rope.dimension_count_swa", 8),
        ("gemma4 with shared KV", "feed_forward_length", [104] * 4 + [208]),
    ],
)
def test_a_key_that_is_not_computed_is_refused_from_the_header(tmp_path, case, key, value):
    with pytest.raises(StartupError, match=f"sets '{CASES[case].architecture}.{key}' to"):
        hub.fetch_pair(write(tmp_path / "m.gguf", case, {f".{key}": value}), None)


@pytest.mark.parametrize(
    ("case", "name", "values", "told"),
    [
        ("qwen3.5", "blk.0.ssm_a", np.ones(6, "f"), r"damaged: blk\.0\.ssm_a has a rate"),
        ("qwen3.5", "blk.0.attn_gate.weight", np.ones((200, 64), "f"), "attn_gate.weight has 200 rows, but .* 192"),
        ("qwen3.5", "blk.0.ssm_conv1d.weight", random_blocks("Q8_0", 256, 32), "ssm_conv1d.weight as Q8_0, but"),
        ("mixtral", "blk.0.ffn_up_exps.weight", np.ones((9, 32, 64), "f"), r"such as layers\.0\.mlp\.experts\.8\.up"),
        ("nemotron", "blk.1.ffn_up.weight", None, r"no weights of a known kind of layer in blk\.1"),
        ("gemma4 with experts", "rope_freqs.weight", np.full(16, 2, "f"), "scales RoPE by its rope_freqs"),
    ],
)
def test_a_tensor_that_does_not_fit_is_named(tmp_path, case, name, values, told):
    with pytest.raises(StartupError, match=told):
        logits(write(tmp_path / "m.gguf", case, tensors={name: values}))
