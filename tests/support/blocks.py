"""Tiny block drafters, made and trained with their makers' own `dflash` package."""

import json
from pathlib import Path

import torch
import torch.nn.functional as F
from dflash.model import DFlash2DraftModel, DFlashDraftModel, extract_context_feature
from safetensors.torch import load_file, save_file
from transformers import Qwen3Config

from foredraft.models.backends.choice import cpu_backend
from foredraft.models.backends.cpu.packing import Arithmetic
from foredraft.models.backends.cpu.runner import CpuRunner
from foredraft.models.drafters.block.loading import load_block_model
from foredraft.models.drafters.features import FeatureStore
from foredraft.models.drafters.kinds import taps_of
from foredraft.models.program.taps import tap
from support import tiny

BLOCK = 6
MASK = tiny.VOCAB_SIZE - 1
REFINEMENTS = {"conv_kernel_size": 3, "conv_group_size": 8, "selector_rank": 12, "selector_top_k": 5}


def target():
    """Its layers are faint, so that a token mostly follows from the one before it, and a drafter can learn that."""
    made = tiny.model("qwen3", num_hidden_layers=3)
    with torch.no_grad():
        for layer in made.model.layers:
            layer.self_attn.o_proj.weight *= 0.03
            layer.mlp.down_proj.weight *= 0.03
    return made


def reference(second=False, own=None, **overrides):
    """Every parameter is random, as in `tiny.model`."""
    settings = {"hidden_size": 64, "intermediate_size": 104, "num_hidden_layers": 2, "num_attention_heads": 4}
    settings |= {"num_key_value_heads": 2, "head_dim": 16, "vocab_size": tiny.VOCAB_SIZE, "num_target_layers": 3}
    settings |= {"max_position_embeddings": tiny.CONTEXT, "block_size": BLOCK}
    settings["dflash_config"] = {"mask_token_id": MASK, "target_layer_ids": [0, 2]} | (own or {})
    settings["dflash_config"] |= REFINEMENTS if second else {}
    made = (DFlash2DraftModel if second else DFlashDraftModel)(Qwen3Config(**settings | overrides)).eval()
    generator = torch.Generator().manual_seed(2)
    with torch.no_grad():
        for name, weight in made.named_parameters():
            noise = torch.randn(weight.shape, generator=generator)
            weight.copy_(1 + 0.1 * noise if weight.ndim == 1 else noise * (0.03 if "_conv" in name else 0.1))
            if "codebook" in name:
                weight *= 7
            if name.endswith("base_kernel"):
                weight[:, 0] += 1
    return made


def hidden_states(drafter, model, features, anchors):
    """The reference's block after `features`, without the anchor's own row."""
    tokens = F.pad(anchors[:, None], (0, drafter.block_size - 1), value=MASK)
    embedded = model.get_input_embeddings()(tokens) * drafter.config.dflash_config.get("input_embedding_scale", 1)
    positions = torch.arange(features.shape[1] + drafter.block_size)[None]
    return drafter(position_ids=positions, noise_embedding=embedded, target_hidden=features)[:, 1:]


def features_of(drafter, model, tokens):
    return extract_context_feature(model(tokens, output_hidden_states=True).hidden_states, drafter.target_layer_ids)


def train(drafter, model, steps=150, temperature=0.0):
    """On the target's own continuations of random prompts."""
    torch.set_num_threads(1)  # On tensors this small, a second thread only spins.
    torch.manual_seed(0)
    model.requires_grad_(False)
    prompts, sampling = torch.randint(2, MASK, (192, 4)), {"temperature": temperature, "top_k": 0}
    texts = model.generate(
        prompts,
        attention_mask=torch.ones_like(prompts),
        max_new_tokens=28,
        eos_token_id=[],
        pad_token_id=1,
        do_sample=temperature > 0,
        **(sampling if temperature else {}),
    )
    features = features_of(drafter, model, texts)
    optimizer = torch.optim.AdamW(drafter.parameters(), 8e-3)
    for _ in range(steps):
        rows, at = torch.randint(len(texts), (48,)), int(torch.randint(3, texts.shape[1] - BLOCK, ()))
        hidden = hidden_states(drafter, model, features[rows, :at], texts[rows, at])
        logits = model.lm_head(hidden)
        if selector := getattr(drafter, "candidate_selector", None):
            before = selector.predecessor_codebook(texts[rows, at : at + BLOCK - 1])
            logits = torch.cat(
                [logits, logits + (before * selector.hidden_projection(hidden)) @ selector.successor_codebook.weight.T]
            )
            rows = rows.repeat(2)
        loss = F.cross_entropy(logits.flatten(0, 1), texts[rows, at + 1 : at + BLOCK].flatten())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return drafter.requires_grad_(False)


def save(drafter, folder):
    drafter.save_pretrained(folder)
    return str(folder)


def as_speculators(source, folder, weights=None, **overrides):
    """The checkpoint in `source`, as the speculators library lays one out."""
    layer = json.loads(Path(source, "config.json").read_text())
    own = layer.pop("dflash_config")
    settings = {
        "speculators_model_type": "dflash2" if "selector_rank" in own else "dflash",
        "architectures": layer.pop("architectures"),
        "block_size": layer.pop("block_size"),
        "aux_hidden_state_layer_ids": [tap + 1 for tap in own.pop("target_layer_ids")],
        "draft_vocab_size": layer["vocab_size"],
        "sliding_window_non_causal": layer.pop("is_causal", None) is False,
        "transformer_layer_config": {key: layer[key] for key in layer.keys() - {"num_target_layers"}},
    }
    Path(folder).mkdir(exist_ok=True)
    Path(folder, "config.json").write_text(json.dumps(settings | own | overrides))
    stored = load_file(Path(source, "model.safetensors"))
    renamed = {key.replace("codebook.weight", "codebook"): tensor for key, tensor in stored.items()}
    save_file(renamed | (weights or {}), Path(folder, "model.safetensors"))
    return str(folder)


def tapped(model, drafter, target, make=lambda program: CpuRunner(program, threads=2)):
    """The runner of the target `model`, with the features for a drafter. The other two are their folders."""
    taps = taps_of(drafter, target)
    return FeatureStore(make(tap(tiny.program(model), taps)), taps.projection.outputs)


def load(drafter, target, arithmetic=Arithmetic.FLOAT32):
    return load_block_model(drafter, target, [cpu_backend(2, arithmetic)])
