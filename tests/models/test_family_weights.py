"""How the weights of experts and hybrids are read from files, by their families and by the check at load."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForImageTextToText
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from foredraft.decoding.errors import StartupError
from foredraft.models.backends.torch.runner import TorchRunner
from foredraft.models.families.registry import build_program, read_config
from foredraft.models.program.operations import Experts, Linear, Route, Scan
from foredraft.models.reference import Reference, load_transformers_model
from foredraft.models.weights.checkpoint import Checkpoint
from foredraft.models.weights.matrix import FloatMatrix, QuantizedMatrix
from support import quantized_checkpoints, tiny
from support.operations import at_once

TOKENS = list(range(5, 26))
GEMMA_EXPERTS = {"enable_moe_block": True, "num_experts": 8, "top_k_experts": 3, "moe_intermediate_size": 32}
# A name that published checkpoints have, where transformers' modules have another.
NAMES_ON_DISK = {
    "granitemoehybrid": "model.layers.0.block_sparse_moe.input_linear.weight",
    "mixtral": "model.layers.0.block_sparse_moe.experts.7.w3.weight",
    "glm4_moe": "model.layers.1.mlp.experts.7.gate_proj.weight",
    "lfm2_moe": "model.layers.1.feed_forward.experts.7.w1.weight",
    "nemotron_h": "backbone.layers.1.mixer.experts.7.up_proj.weight",
}


def read(folder, dtype=None, quantization=None):
    """The program, and transformers' model as the check at load has it."""
    checkpoint = Checkpoint(str(folder))
    config, tensors = read_config(checkpoint), checkpoint.tensors(dtype)
    if quantization:
        tensors.quantize(quantization)
    program = build_program(config, tensors)
    stock = load_transformers_model(None if tensors.is_quantized else folder, config, tensors, tiny.CONTEXT, 0)
    return SimpleNamespace(program=program, stock=stock, tensors=tensors)


def reference_logits(loaded):
    return Reference.of(loaded.stock, TOKENS, loaded.program.dtype, "cpu", rounds=False).logits


def assert_both_compute(loaded, model):
    expected = tiny.logits(model, TOKENS)
    np.testing.assert_allclose(at_once(TorchRunner(loaded.program), TOKENS), expected, atol=2e-4)
    np.testing.assert_allclose(reference_logits(loaded), expected, atol=2e-4)


def expert_matrices(program):
    experts = [expert for op in program.operations if isinstance(op, Experts) for expert in op.experts]
    return [matrix for expert in experts for matrix in (*expert.up, expert.down)]


def add_weights(folder, extra):
    save_file(load_file(folder / "model.safetensors") | extra, folder / "model.safetensors")


@pytest.mark.parametrize("as_published", [True, False])
@pytest.mark.parametrize("family", NAMES_ON_DISK)
def test_experts_are_read_in_either_layout(family, as_published, tmp_path):
    model = tiny.model(family)
    model.save_pretrained(tmp_path, save_original_format=as_published)
    assert (NAMES_ON_DISK[family] in load_file(tmp_path / "model.safetensors")) == as_published
    loaded = read(tmp_path)
    assert_both_compute(loaded, model)
    assert not [name for name, weight in loaded.stock.named_parameters() if ".experts." in name and weight.numel()]


def test_interleaved_and_transposed_experts_stay_views_into_their_stack(tmp_path):
    model = tiny.model("gpt_oss", num_hidden_layers=1)
    model.save_pretrained(tmp_path)
    loaded = read(tmp_path)
    assert_both_compute(loaded, model)
    stacks = [loaded.tensors.peek(f"layers.0.mlp.experts.{stack}") for stack in ("gate_up_proj", "down_proj")]
    held = {matrix.stored.untyped_storage().data_ptr() for matrix in expert_matrices(loaded.program)}
    assert held == {stack.untyped_storage().data_ptr() for stack in stacks}


@pytest.mark.parametrize("name", quantized_checkpoints.WRITERS)
def test_experts_are_read_one_by_one_in_every_quantised_format(name, tmp_path):
    sizes = {"num_hidden_layers": 1, "num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 64}
    model = quantized_checkpoints.save_experts(name, tmp_path, tiny.model("qwen3_moe", **sizes))
    loaded = read(tmp_path)
    assert {type(matrix) for matrix in expert_matrices(loaded.program)} == {QuantizedMatrix}
    assert_both_compute(loaded, model)


def save_mxfp4(folder, config=None, change=dict):
    """gpt-oss with random codes. Returns it with the weights that transformers dequantises."""
    model, generator = (
        tiny.model("gpt_oss", num_hidden_layers=1, intermediate_size=96),
        torch.Generator().manual_seed(0),
    )
    model.config.save_pretrained(folder)
    tensors = model.state_dict()
    for name in [name for name in tensors if name.endswith("_proj")]:
        count, inputs, outputs = (stack := tensors.pop(name)).shape
        blocks = torch.randint(256, (count, outputs, inputs // 32, 16), generator=generator, dtype=torch.uint8)
        scales = torch.randint(120, 124, blocks.shape[:3], generator=generator, dtype=torch.uint8)
        stack.copy_(convert_moe_packed_tensors(blocks, scales, dtype=torch.float32))
        tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
    quantized_checkpoints.overwrite(folder, change(tensors), {"quant_method": "mxfp4"} if config is None else config)
    return model


def test_mxfp4_stacks_are_read_as_transformers_dequantises_them(tmp_path):
    model = save_mxfp4(tmp_path)
    assert_both_compute(read(tmp_path), model)


def changed(ending, change):
    return {
        "change": lambda weights: {n: change(w).contiguous() if n.endswith(ending) else w for n, w in weights.items()}
    }


@pytest.mark.parametrize(
    ("damage", "told"),
    [
        ({"config": {}}, "_blocks of .* holds uint8 codes, but config.json has no quantization_config"),
        (changed("down_proj_scales", lambda w: w[:, :, :2]), r"down_proj_scales of .* needs \[8, 64, 3\]"),
        (changed("down_proj_scales", lambda w: w.fill_(255)), "down_proj has a scale that is not a finite number"),
        (changed("_blocks", lambda w: w.flatten(2)), "gate_up_proj_blocks of .* needs 4 dimensions"),
        (changed("_blocks", lambda w: w[..., :8]), "groups of 8 bytes"),
    ],
)
def test_damaged_mxfp4_stacks_are_refused(damage, told, tmp_path):
    save_mxfp4(tmp_path, **damage)
    with pytest.raises(StartupError, match=told):
        TorchRunner(read(tmp_path).program)


@pytest.mark.parametrize("family", ["gpt_oss", "qwen3_next", "nemotron_h"])
def test_quantization_rounds_the_experts_and_no_gate(family, tmp_path):
    tiny.model(family).save_pretrained(tmp_path)
    loaded = read(tmp_path, quantization="int4")
    assert {matrix.read().codebook.bits for matrix in expert_matrices(loaded.program)} == {4}
    operations = loaded.program.operations
    gates = {op.inputs[-1] for op in operations if isinstance(op, Route | Scan)}
    for product in (op for op in operations if isinstance(op, Linear)):
        is_gate = product in gates or product.width == 1
        assert {type(matrix) for matrix in product.matrices} == {FloatMatrix if is_gate else QuantizedMatrix}
    np.testing.assert_allclose(at_once(TorchRunner(loaded.program), TOKENS), reference_logits(loaded), atol=2e-4)


@pytest.mark.parametrize(
    ("family", "wide"),
    [
        ("gpt_oss", ("router.weight", "_bias", "sinks")),
        ("nemotron_h", ("gate.weight", "_bias", "conv1d.weight", "A_log")),
        ("qwen3_5_text", ("in_proj_a.weight", "conv1d.weight", "A_log", "norm.weight")),
    ],
)
def test_small_float32_weights_stay_so_and_do_not_widen_the_model(family, wide, tmp_path):
    model = tiny.model(family)
    stored = {name: w if name.endswith(wide) else w.bfloat16() for name, w in model.state_dict().items()}
    model.config.save_pretrained(tmp_path)
    save_file(stored, tmp_path / "model.safetensors")
    model.load_state_dict(stored)
    loaded = read(tmp_path)
    assert loaded.program.dtype == torch.bfloat16
    np.testing.assert_allclose(reference_logits(loaded), tiny.logits(model, TOKENS), atol=2e-4)


def test_dtype_does_not_round_what_a_router_chooses_by(tmp_path):
    model = tiny.model("glm4_moe").requires_grad_(False)
    router = model.model.layers[1].mlp.gate
    router.e_score_correction_bias += 50  # As large as in Nemotron 3, where bfloat16 has steps of a quarter.
    model.save_pretrained(tmp_path)
    (route,) = (op for op in read(tmp_path, torch.bfloat16).program.operations if isinstance(op, Route))
    assert torch.equal(route.routing.bias, router.e_score_correction_bias)
    assert torch.equal(route.inputs[0].matrices[0].dense(), router.weight)


SMALL_TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1}
QWEN_TOWER = {"vision_config": {"hidden_size": 16, "intermediate_size": 16, "num_heads": 1, "depth": 1}}
GEMMA_TOWERS = {"vision_config": SMALL_TOWER | {"num_key_value_heads": 2, "head_dim": 8}, "audio_config": SMALL_TOWER}
UNIFIED_TOWERS = {"vision_config": {"mm_embed_dim": 16, "output_proj_dims": 16}, "audio_config": {}}


@pytest.mark.parametrize(
    ("whole", "text", "towers"),
    [
        ("qwen3_5", {"tie_word_embeddings": True}, QWEN_TOWER),
        ("qwen3_5_moe", {}, QWEN_TOWER),
        ("gemma4", GEMMA_EXPERTS | {"use_bidirectional_attention": "vision"}, GEMMA_TOWERS),
        ("gemma4", {"hidden_size_per_layer_input": 0, "final_logit_softcapping": 5.0}, GEMMA_TOWERS),
        ("gemma4_unified", {"final_logit_softcapping": 5.0}, UNIFIED_TOWERS),
    ],
)
def test_the_towers_of_a_multimodal_checkpoint_are_skipped(whole, text, towers, tmp_path):
    config = tiny.model(f"{whole}_text", pad_token_id=0, **text).config
    parts = towers | {"text_config": config, "tie_word_embeddings": config.tie_word_embeddings}
    model = tiny.randomize(AutoModelForImageTextToText.from_config(AutoConfig.for_model(whole, **parts)))
    model.save_pretrained(tmp_path)
    assert any("vis" in name for name in load_file(tmp_path / "model.safetensors"))
    assert_both_compute(read(tmp_path), model)


@pytest.mark.parametrize(("whole", "towers"), [("gemma4", GEMMA_TOWERS), ("gemma4_unified", UNIFIED_TOWERS)])
def test_the_check_at_load_reads_the_placeholders_of_images_and_sound_as_plain_tokens(whole, towers, tmp_path):
    config = tiny.model(f"{whole}_text", pad_token_id=0, hidden_size_per_layer_input=0).config
    placeholders = dict(zip(("image_token_id", "audio_token_id", "video_token_id"), TOKENS, strict=False))
    config = AutoConfig.for_model(whole, text_config=config, **towers, **placeholders)
    tiny.randomize(AutoModelForImageTextToText.from_config(config)).save_pretrained(tmp_path)
    loaded = read(tmp_path)
    np.testing.assert_allclose(at_once(TorchRunner(loaded.program), TOKENS), reference_logits(loaded), atol=2e-4)


SHARING = {"num_hidden_layers": 3, "layer_types": ["full_attention"] * 3, "num_kv_shared_layers": 1}


@pytest.mark.parametrize(
    ("family", "settings", "skipped", "stray"),
    [
        ("qwen3_5_text", {}, "mtp.fc.weight", "mtp_head.weight"),
        ("nemotron_h", {}, "mtp.layers.0.eh_proj.weight", "layers.0.mixer.extra"),
        ("glm4_moe", {}, "model.layers.2.eh_proj.weight", "layers.3.eh_proj.weight"),
        ("gemma4_text", SHARING, "model.layers.2.self_attn.k_proj.weight", "layers.2.self_attn.sinks"),
        ("qwen3_moe", {}, "model.visual.weight", "layers.0.mlp.experts.8.up_proj.weight"),
    ],
)
def test_only_the_weights_that_a_family_knows_of_are_skipped(family, settings, skipped, stray, tmp_path):
    tiny.model(family, **settings).save_pretrained(tmp_path)
    add_weights(tmp_path, {skipped: torch.ones(4), stray: torch.ones(4)})
    with pytest.raises(StartupError, match=f"1 weights that are not supported, such as {stray}"):
        read(tmp_path)
