"""LoRA adapters that PEFT wrote, held to PEFT's own forward pass."""

import json
import shutil

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from foredraft.decoding.errors import StartupError
from foredraft.models import selfcheck
from foredraft.models.loading import load_target
from foredraft.models.weights.low_rank import AdaptedMatrix, LowRank
from foredraft.text import hub
from support import tiny

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft.*")
PROBE = 12
TIED = {"tie_word_embeddings": True}


def tuned(folder, family="llama", shape=None, dtype=torch.float32, **options):
    """Saves a base and an adapter with random weights, and returns their name and PEFT's logits for the probe."""
    base = tiny.save(tiny.model(family, **shape or {}).to(dtype), folder / "base")
    model = AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    adapted = get_peft_model(model, LoraConfig(**{"r": 4, "target_modules": "all-linear"} | options))
    generator = torch.Generator().manual_seed(1)
    with torch.no_grad():
        for weight in adapted.parameters():
            if weight.requires_grad:
                weight += 0.05 * torch.randn(weight.shape, generator=generator)
    adapted.save_pretrained(folder / "adapter")
    return f"{base}+lora={folder / 'adapter'}", tiny.logits(
        adapted.eval(), selfcheck.probe_tokens(tiny.VOCAB_SIZE, PROBE)
    )


def error_of(target, expected):
    return np.abs(selfcheck.probe_logits(target.runner, PROBE) - expected).max() / expected.std()


CASES = {
    "patterns": {
        "use_rslora": True,
        "rank_pattern": {"1.mlp.up_proj": 2},
        "alpha_pattern": {"[qk]_proj": 3, ".*_proj": 9},
    },
    "transposed": {"family": "gpt2", "fan_in_fan_out": True, "bias": "all"},
    "fused": {"family": "phi3"},
    "recurrent": {"family": "qwen3_next", "target_modules": ["in_proj_qkvz", "in_proj_ba", "shared_expert_gate"]},
    "tables": {"target_modules": ["embed_tokens", "lm_head"]},
    "tied, the embedding": {"family": "gemma2", "shape": TIED, "target_modules": ["embed_tokens"]},
    "tied, the head": {"family": "gpt2", "target_modules": ["lm_head"]},
    "tied, both": {"shape": TIED, "target_modules": ["embed_tokens"], "ensure_weight_tying": True},
    "whole modules": {"shape": TIED, "target_modules": ["v_proj"], "modules_to_save": ["lm_head", "input_layernorm"]},
    "no family": {"family": "olmo", "shape": TIED, "target_modules": ["q_proj", "down_proj", "embed_tokens"]},
}


@pytest.mark.parametrize("case", CASES)
def test_the_logits_are_pefts(tmp_path, case):
    name, expected = tuned(tmp_path, **CASES[case])
    target = load_target(name)
    assert target.invariant == (case != "no family")
    assert error_of(target, expected) < 1e-3


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tuned")
    return folder, *tuned(folder, dtype=torch.bfloat16)


@pytest.mark.parametrize(
    ("options", "bound"),
    [({"dtype": "float32", "kernels": "vendor"}, 1e-3), ({}, 0.1), ({"quantization": "int8"}, 0.3)],
    ids=["torch's kernels in float32", "bfloat16", "int8"],
)
def test_the_sum_is_rounded_only_as_it_is_served(saved, options, bound):
    _, name, expected = saved
    assert error_of(load_target(name, allow_fallback=False, **options), expected) < bound


def changed(saved, folder, settings=None, edit=lambda tensors: None):
    """The name of the base with an edited copy of the adapter."""
    shutil.copytree(saved[0] / "adapter", folder, dirs_exist_ok=True)
    config, weights = folder / "adapter_config.json", folder / "adapter_model.safetensors"
    config.write_text(json.dumps(json.loads(config.read_text()) | (settings or {})))
    tensors = {key: tensor.clone() for key, tensor in load_file(weights).items()}
    edit(tensors)
    save_file(tensors, weights, {"format": "pt"})
    return f"{saved[0] / 'base'}+lora={folder}"


def test_the_fingerprint_follows_the_adapter_and_not_its_place(saved, tmp_path):
    folder, name, expected = saved
    base = load_target(str(folder / "base"))
    assert error_of(base, expected) > 1  # So the bounds above would notice an adapter that was left out.
    names = [name, changed(saved, tmp_path / "moved"), changed(saved, tmp_path / "stronger", {"lora_alpha": 9})]
    own, moved, stronger = (load_target(each).fingerprint for each in names)
    assert own == moved and len({base.fingerprint, own, stronger}) == 3


def test_the_sum_has_the_same_bits_in_any_order_and_any_cut():
    generator = torch.Generator().manual_seed(0)
    stored, up, down = (torch.randn(shape, generator=generator) for shape in [(40, 50), (40, 64), (64, 50)])
    up, down, order = up**5, down**5, torch.randperm(64, generator=generator)
    update = LowRank(up, down, 0.3)
    assert torch.equal(update.dense(), LowRank(up[:, order], down[order], 0.3).dense())
    matrix = AdaptedMatrix(stored, update, torch.float32)
    assert torch.equal(matrix.rows(range(7, 99)).columns(range(3, 20)).dense(), matrix.dense()[7:, 3:20])


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"use_dora": True}, "sets use_dora"),
        ({"target_parameters": ["experts.down_proj"]}, "sets target_parameters"),
        ({"invented_later": [1]}, "sets invented_later"),
        ({"init_lora_weights": "pissa"}, "'pissa', which may change the base"),
        ({"peft_type": "IA3"}, "'IA3'"),
        ({"rank_pattern": {"(": 2}}, "rank_pattern"),
        ({"lora_alpha": "8"}, "other than a number"),
    ],
)
def test_a_config_is_refused_before_any_weight_is_read(saved, tmp_path, settings, cause):
    with pytest.raises(StartupError, match=cause):
        hub.fetch_pair(changed(saved, tmp_path, settings), None)


Q = "base_model.model.model.layers.0.self_attn.q_proj"


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda t: t.pop(f"{Q}.lora_B.weight"), "lacks the tensor .*lora_B"),
        (lambda t: t[f"{Q}.lora_A.weight"].fill_(torch.nan), "not finite"),
        (lambda t: t.update({f"{Q}.lora_magnitude_vector": torch.ones(64)}), "lora_magnitude_vector, which is not"),
        (lambda t: t.update({f"{Q}.lora_A.weight": torch.ones(3, 64)}), "the rank 4, but"),
        (lambda t: t.update({f"{Q}.lora_A.weight": torch.ones(4, 32)}), "is for another model"),
        (lambda t: t.update({"base_model.model.lm_head.weight": torch.ones(321, 64)}), "a resized one"),
        (lambda t: t.update({"base_model.model.score.weight": torch.ones(2, 64)}), "changes score.weight, which"),
        (lambda t: t.clear(), "would change nothing"),
    ],
)
def test_tensors_that_would_not_be_applied_are_refused(saved, tmp_path, edit, cause):
    with pytest.raises(StartupError, match=cause):
        load_target(changed(saved, tmp_path, edit=edit))


def test_a_quantised_base_or_a_drafter_takes_no_adapter(saved, tmp_path):
    folder, name, _ = saved
    (tmp_path / "config.json").write_text('{"model_type": "llama", "quantization_config": {"quant_method": "fp8"}}')
    for base in (tmp_path, "model.gguf", "org/repo:Q8_0"):
        with pytest.raises(StartupError, match="which is quantised or GGUF"):
            hub.fetch_pair(f"{base}+lora={folder / 'adapter'}", None)
    with pytest.raises(StartupError, match="only the target takes one"):
        hub.fetch_pair(str(folder / "base"), name)


def test_an_adapters_own_template_is_pointed_out(saved, tmp_path, caplog):
    name = changed(saved, tmp_path)
    for template, options in ((tiny.CHAT_TEMPLATE, {}), ("{{ other }}", {"chat_template": "{{ mine }}"})):
        (tmp_path / "chat_template.jinja").write_text(template)
        hub.fetch_pair(name, None, options)
    assert not caplog.text
    hub.fetch_pair(name, None)
    assert f"set chat_template to {tmp_path}/chat_template.jinja" in caplog.text
