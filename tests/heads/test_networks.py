"""Draft logits at every depth against the references, from the target's features as they cross the wire."""

import re

import gguf
import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM
from transformers.modeling_layers import MtpModel

from foredraft.models import selfcheck
from foredraft.models.backends.choice import drafter_backends, torch_backend
from foredraft.models.drafters.features import with_exponents, without_exponents
from support import gguf_files, heads, quantized_checkpoints, tiny
from support.gguf_converter import changed, taken_apart

DEPTH = 5
TOLERANCE = 0.02  # Of logits up to 10, for features of 11 bits.
FAMILIES = ["qwen3_5_text", "qwen3_5_moe_text", "qwen3_next", "glm4_moe"]
SLIDING = {"use_sliding_window": True, "sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}
EAGLE3 = {
    "plain": {},
    "each tap normed": {"fc_norm": True, "norm_output": True, "taps": (3, 1)},
    "the taps normed together": {"norm_before_fc": True, "norm_before_residual": True},
    "the target's embedding and vocabulary": {"own_embedding": False, "vocabulary": tiny.VOCAB_SIZE},
    "two layers of Qwen3": {"layer": {"model_type": "qwen3", "num_hidden_layers": 2} | SLIDING},
    "narrower, with biases": {"layer": {"hidden_size": 32, "attention_bias": True, "mlp_bias": True}},
}


def error(head, target, names, **options):
    return heads.largest_error(heads.chain(head, target, heads.TEXT, DEPTH), *names, **options)


@pytest.mark.parametrize("family", FAMILIES)
def test_mtp_gives_the_logits_of_transformers_own_reading_of_the_files(family, tmp_path):
    target = tiny.model(family)
    head = heads.Mtp(target)
    names = head.save(target, tmp_path)
    host = AutoModelForCausalLM.from_pretrained(tmp_path)
    host.config.num_mtp_layers, host.config.mtp_layer_types = 1, ["full_attention"]
    host._keys_to_ignore_on_load_unexpected = [r"^mtp\.", r"model\.layers\.2\."]  # GLM's are for its published sizes.
    head.head = MtpModel.from_pretrained(host)
    assert error(head, target, names) < TOLERANCE


def test_glms_head_takes_its_own_tables_before_the_targets(tmp_path):
    target = tiny.model("glm4_moe")
    head = heads.Mtp(target)
    embedding, logits = (tiny.randomize(table, 8).weight for table in (head.head.embed_tokens, head.head.shared_head))
    names = head.save(target, tmp_path)
    own = {"model.layers.2.embed_tokens.weight": embedding, "model.layers.2.shared_head.head.weight": logits}
    heads.add_tensors(tmp_path, own)
    assert error(head, target, names) < TOLERANCE


@pytest.mark.parametrize("quantized", ["target", "head"])
def test_a_head_need_not_be_quantised_like_its_target(quantized, tmp_path):
    target, writer = tiny.model("qwen3_5_text", intermediate_size=128), quantized_checkpoints.WRITERS["ct-fp8-row"]
    head = heads.Mtp(target)
    names, tensors = head.save(target, tmp_path), load_file(tmp_path / "model.safetensors")
    for name, weight in (head.tensors() if quantized == "head" else target.state_dict()).items():
        if re.search(r"(\.mlp\.|\.self_attn\.\w+proj|\.fc\.)", name):
            (stored,) = (each for each in tensors if each.replace(".language_model", "") == name)
            parts, read_back = writer.write(tensors.pop(stored))
            weight.copy_(read_back)
            tensors |= {stored.removesuffix("weight") + leaf: part.contiguous() for leaf, part in parts.items()}
    quantized_checkpoints.overwrite(tmp_path, tensors, writer.config)
    assert error(head, target, names, backend=torch_backend("cpu")) < TOLERANCE


def in_gguf(head, target, architecture):
    """The head's tensors as llama.cpp's converter writes them. support/served_heads.py can run the converter itself."""
    (number,) = (number for number, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    # The package's release has the names of an MTP layer only for GLM.
    known, tensors = [gguf.get_tensor_name_map(each, 3) for each in (number, gguf.MODEL_ARCH.GLM4_MOE)], {}
    for name, weight in head.head.layers[0].state_dict().items():
        name = "model.layers.2." + name.removeprefix("mtp_block.").replace("post_norm", "shared_head.norm")
        for part, values in taken_apart(name, changed(name, weight, target.config, architecture), target, architecture):
            part = re.sub(r"(experts\.\w+_proj)$", r"\1.weight", part).replace("correction_bias", "correction.bias")
            spelled = (names.get_name(part, try_suffixes=(".weight", ".bias")) for names in known)
            tensors[next(filter(None, spelled))] = values.contiguous().numpy()
    return tensors


@pytest.mark.parametrize(("family", "architecture"), [("qwen3_5_text", "qwen35"), ("glm4_moe", "glm4moe")])
def test_mtp_is_read_from_a_gguf_file(family, architecture, tmp_path):
    target, keys = tiny.model(family), {".block_count": 3, ".nextn_predict_layers": 1}
    if family == "glm4_moe":
        keys |= {".expert_count": 8, ".expert_used_count": 3, ".expert_feed_forward_length": 32}
        keys |= {".expert_weights_scale": 1.5, ".expert_weights_norm": True, ".expert_shared_count": 1}
        keys |= {".rope.dimension_count": 8, ".leading_dense_block_count": 1}
    else:
        sizes = {"time_step_rank": 4, "inner_size": 96, "group_count": 2, "state_size": 16, "conv_kernel": 4}
        keys |= {f".ssm.{key}": size for key, size in sizes.items()}
        keys |= {".full_attention_interval": 2, ".rope.dimension_count": 4}
    head = heads.Mtp(target)
    file = gguf_files.write(tmp_path / "m.gguf", target, architecture, keys, in_gguf(head, target, architecture))
    assert error(head, target, ("mtp", file)) < TOLERANCE


@pytest.mark.parametrize("case", EAGLE3)
def test_eagle3_gives_the_references_logits(case, tmp_path):
    target = tiny.model(num_hidden_layers=3)
    head = heads.Eagle3(target, **EAGLE3[case])
    assert error(head, target, head.save(target, tmp_path)) < TOLERANCE


@pytest.mark.parametrize(("named", "read"), [(None, (2, 4, 5)), ([2, 4, 8], (2, 4, 8)), ([1, 3, 6], (2, 4, 7))])
def test_the_original_layout_and_its_ways_to_name_layers(named, read, tmp_path):
    target = tiny.model(num_hidden_layers=8)
    head = heads.Eagle3(target, taps=read, own_embedding=False)
    names = head.save(target, tmp_path, original=True, eagle_config={"eagle_aux_hidden_state_layer_ids": named})
    assert error(head, target, names) < TOLERANCE


def test_a_head_with_no_taps_and_no_tables_reads_the_final_norm_and_borrows_both(tmp_path):
    target = tiny.model()
    head = heads.Eagle3(target, vocabulary=tiny.VOCAB_SIZE, own_embedding=False)
    names = head.save(target, tmp_path, eagle_config={"use_aux_hidden_state": False})
    heads.add_tensors(names[0], {"fc.weight": None, "lm_head.weight": None})
    head.fc, head.lm_head = torch.nn.Identity(), target.lm_head
    head.features = lambda target, tokens: target.model(tokens).last_hidden_state
    assert error(head, target, names) < TOLERANCE


def test_features_beyond_the_range_of_float16_keep_their_scale(tmp_path):
    target = tiny.model(num_hidden_layers=3)
    head = heads.Eagle3(target).requires_grad_(False)
    for weight in (head.fc.weight, head.layers[0].self_attn.o_proj.weight, head.layers[0].mlp.down_proj.weight):
        weight *= 1e6
    assert error(head, target, head.save(target, tmp_path)) < TOLERANCE
    rows = np.array([[3e38, -1e36], [1e-30, 2e-33], [0, 0], [65535.9, 1]], np.float32)
    np.testing.assert_allclose(without_exponents(with_exponents(rows)), rows, rtol=2**-11)


@pytest.mark.parametrize("kind", [heads.Mtp, heads.Eagle3])
def test_tapping_changes_no_bit_of_the_target_and_the_served_head_is_near(kind, tmp_path):
    target = tiny.model("qwen3_5_text", num_hidden_layers=3, layer_types=["linear_attention", *["full_attention"] * 2])
    head = kind(target)
    names = head.save(target, tmp_path)
    plain = heads.EXACT.build(tiny.program(target), None)
    np.testing.assert_array_equal(selfcheck.probe_logits(heads.tapped(*names)), selfcheck.probe_logits(plain))
    assert error(head, target, names, head_backend=drafter_backends("cpu", 1)[0]) < 0.5  # Its weights have 8 bits.
