"""Tiny MTP and EAGLE-3 heads, with references in torch that read a whole text at once and keep no cache.

That of MTP is transformers' own. support/eagle3_makers.py holds that of EAGLE-3 to its makers' code.
"""

import copy
import json
import re
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from torch import nn
from transformers import AutoConfig, AutoModel
from transformers.core_model_loading import revert_weight_conversion
from transformers.modeling_layers import MtpModel

from foredraft.decoding.batch import Segment, pages_for, whole_text
from foredraft.models.backends.choice import cpu_backend
from foredraft.models.backends.cpu.packing import Arithmetic
from foredraft.models.drafters.features import FeatureStore, without_exponents
from foredraft.models.drafters.heads.eagle3 import load_eagle3
from foredraft.models.drafters.heads.mtp import load_mtp
from foredraft.models.drafters.kinds import taps_of
from foredraft.models.families.registry import build_program, read_config
from foredraft.models.program.taps import tap
from foredraft.models.runner import forward
from foredraft.models.sampling.sampler import Sampler
from foredraft.models.weights.checkpoint import Checkpoint
from support import tiny

EXACT = cpu_backend(1, Arithmetic.FLOAT32)
TEXT = [(11 + 7 * i * i) % 300 + 2 for i in range(21)]
_QWEN_NAMES = {"enorm": "pre_fc_norm_embedding", "hnorm": "pre_fc_norm_hidden", "eh_proj": "fc", "post_norm": "norm"}


class Mtp(nn.Module):
    def __init__(self, target):
        super().__init__()
        host = copy.deepcopy(target).requires_grad_(False)
        host.config.num_mtp_layers, host.config.mtp_layer_types = 1, ["full_attention"]
        self.head = MtpModel(host, 1)
        tiny.randomize(self.head.layers, seed=3)
        self.is_glm, self.first_layer = target.config.model_type == "glm4_moe", target.config.num_hidden_layers

    def features(self, target, tokens):
        return target.model(tokens, use_cache=False).last_hidden_state

    def forward(self, features, tokens):
        """The logits of each row, and the feature that it gives."""
        positions = torch.arange(1, tokens.shape[1] + 1)[None].expand(len(tokens), -1)
        hidden = self.head.forward_layer(0, features, positions, None, input_ids=tokens)
        return self.head.shared_head(hidden), hidden

    def tensors(self):
        """Under the names of published checkpoints."""
        named = {}
        for name, weight in self.head.layers[0].state_dict().items():
            module, _, rest = name.partition(".")
            if self.is_glm:
                own = rest if module == "mtp_block" else name.replace("post_norm", "shared_head.norm")
                named[f"model.layers.{self.first_layer}.{own}"] = weight
            else:
                named[f"mtp.layers.0.{rest}" if module == "mtp_block" else f"mtp.{_QWEN_NAMES[module]}.{rest}"] = weight
        return named

    def save(self, target, folder):
        """Writes the target with its head, and returns the drafter's name and the target's."""
        tiny.save(target, folder)
        add_tensors(folder, revert_weight_conversion(target, self.tensors()))
        return "mtp", str(folder)


class Eagle3(nn.Module):
    """Its modules have the names of the `speculators` layout. `taps` count the embedding as 0."""

    def __init__(self, target, taps=(1, 2, 3), vocabulary=200, own_embedding=True, layer=None, **options):
        super().__init__()
        sizes = {"hidden_size": 64, "intermediate_size": 72, "num_attention_heads": 4, "num_key_value_heads": 2}
        sizes |= {"num_hidden_layers": 1, "head_dim": 16, "vocab_size": tiny.VOCAB_SIZE, "max_position_embeddings": 16}
        self.settings = {"model_type": "llama", "rope_theta": 500.0, "rms_norm_eps": 1e-5} | sizes | (layer or {})
        self.config = c = AutoConfig.for_model(**copy.deepcopy(self.settings), attn_implementation="eager")
        self.taps, self.options, self.own_embedding = taps, options, own_embedding
        body, joined = AutoModel.from_config(c), len(taps or "abc") * target.config.hidden_size
        self.embed_tokens, self.layers, self.norm, self.rope = (
            body.embed_tokens,
            body.layers,
            body.norm,
            body.rotary_emb,
        )
        first = self.layers[0]
        first.hidden_norm = nn.RMSNorm(c.hidden_size, c.rms_norm_eps)
        for name in ("q_proj", "k_proj", "v_proj"):
            outputs = getattr(first.self_attn, name).out_features
            setattr(first.self_attn, name, nn.Linear(2 * c.hidden_size, outputs, c.attention_bias))
        self.fc, self.lm_head = nn.Linear(joined, c.hidden_size, False), nn.Linear(c.hidden_size, vocabulary, False)
        if options.get("norm_before_fc"):
            self.input_norm = nn.RMSNorm(joined, c.rms_norm_eps)
        if options.get("fc_norm"):
            self.fc_norm = nn.ModuleList(nn.RMSNorm(target.config.hidden_size, c.rms_norm_eps) for _ in taps)
        tiny.randomize(self, seed=4)
        if not own_embedding:
            self.embed_tokens = copy.deepcopy(target.get_input_embeddings()).requires_grad_(False)
        self.ids = torch.tensor(np.sort(np.random.default_rng(0).permutation(tiny.VOCAB_SIZE)[:vocabulary]))

    def features(self, target, tokens):
        layers, outputs = target.model.layers, [None]
        hooks = [layer.register_forward_hook(lambda _, __, output: outputs.append(output)) for layer in layers]
        target.model(tokens, use_cache=False)
        for hook in hooks:
            hook.remove()
        return torch.cat([outputs[tap] for tap in self.taps or (2, len(layers) // 2, len(layers) - 3)], -1)

    def project(self, joined):
        if self.options.get("fc_norm"):
            parts = zip(self.fc_norm, joined.chunk(len(self.taps), -1), strict=True)
            joined = torch.cat([norm(part) for norm, part in parts], -1)
        return self.fc(self.input_norm(joined) if self.options.get("norm_before_fc") else joined)

    def forward(self, x, tokens):
        positions = torch.arange(tokens.shape[1])
        rope, back = self.rope(x, positions[None]), positions[:, None] - positions
        for number, layer in enumerate(self.layers):
            window = getattr(layer.self_attn, "sliding_window", None) or len(positions)
            mask = torch.where((back >= 0) & (back < window), 0.0, -torch.inf)[None, None]
            if number == 0:
                normed = torch.cat([layer.input_layernorm(self.embed_tokens(tokens)), layer.hidden_norm(x)], -1)
                x = layer.hidden_norm(x) if self.options.get("norm_before_residual") else x
            else:
                normed = layer.input_layernorm(x)
            x = x + layer.self_attn(normed, position_embeddings=rope, attention_mask=mask)[0]
            x = x + layer.mlp(layer.post_attention_layernorm(x))
        logits = x.new_full((*tokens.shape, tiny.VOCAB_SIZE), -1e4).index_copy(-1, self.ids, self.lm_head(self.norm(x)))
        return logits, self.norm(x) if self.options.get("norm_output") else x

    def save(self, target, folder, original=False, **changes):
        """Writes the target and the head, and returns the drafter's name and the target's."""
        head, tensors = Path(folder, "head"), self.state_dict()
        head.mkdir(parents=True)
        if not self.own_embedding:
            del tensors["embed_tokens.weight"]
        if len(self.ids) < tiny.VOCAB_SIZE:
            tensors["d2t"] = self.ids - torch.arange(len(self.ids))
            tensors["t2d"] = torch.isin(torch.arange(tiny.VOCAB_SIZE), self.ids)
        own = {"draft_vocab_size": len(self.ids), "target_hidden_size": target.config.hidden_size} | self.options
        taps = {"eagle_aux_hidden_state_layer_ids": self.taps}
        if original:
            own |= self.settings | {"architectures": ["LlamaForCausalLM"], "eagle_config": taps}
            renamed = {re.sub(r"^layers\.0", "midlayer", name): tensor for name, tensor in tensors.items()}
            torch.save(renamed, head / "pytorch_model.bin")
        else:
            own |= taps | {"speculators_model_type": "eagle3", "transformer_layer_config": self.settings}
            save_file(tensors, head / "model.safetensors")
        (head / "config.json").write_text(json.dumps(own | changes))
        return str(head), tiny.save(target, Path(folder, "target"))


def add_tensors(folder, tensors):
    """One that is None is taken away."""
    file = Path(folder, "model.safetensors")
    merged = load_file(file) | tensors
    save_file({name: each.clone() for name, each in merged.items() if each is not None}, file, {"format": "pt"})


def input_features(head, target, tokens):
    return getattr(head, "project", lambda joined: joined)(head.features(target, tokens))


@torch.no_grad()
def chain(head, target, text, depth):
    """The reference's logits after `text`, and after each of its own greedy guesses: [depth, vocabulary]."""
    tokens = torch.tensor([text])
    features, tokens, rows = input_features(head, target, tokens[:, :-1]), tokens[:, 1:], []
    for _ in range(depth):
        logits, own = head(features, tokens)
        rows.append(logits[0, -1])
        features, tokens = torch.cat([features, own[:, -1:]], 1), torch.cat([tokens, logits[:, -1:].argmax(-1)], 1)
    return torch.stack(rows).numpy()


def learnable(family="qwen3_5_text", **overrides):
    """Its layers are faint, so that a token mostly follows from the one before it, and a head can learn that."""
    made = tiny.model(family, **overrides).requires_grad_(False)
    for name, weight in made.named_parameters():
        if re.search(r"(o|out|down)_proj", name):
            weight *= 0.03
    made.lm_head.weight *= 2
    return made


def train(head, target, steps=130):
    """Towards the target's distributions on random texts, from true features and then from its own."""
    torch.set_num_threads(1)  # On tensors this small, a second thread only spins.
    generator = torch.Generator().manual_seed(0)
    texts = torch.randint(tiny.VOCAB_SIZE, (192, 17), generator=generator)
    features, wanted = head.features(target, texts[:, :-1]), target(texts, use_cache=False).logits[:, 1:].softmax(-1)
    optimizer = torch.optim.AdamW([weight for weight in head.parameters() if weight.requires_grad])
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 2e-2, total_steps=steps, pct_start=0.1)
    for _ in range(steps):
        rows = torch.randint(len(texts), (16,), generator=generator)
        first, own = head(getattr(head, "project", lambda joined: joined)(features[rows]), texts[rows, 1:])
        second, _ = head(own[:, :-1], texts[rows, 2:])
        loss = F.cross_entropy(first.mT, wanted[rows].mT) + F.cross_entropy(second.mT, wanted[rows, 1:].mT)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
    return head.requires_grad_(False)


def trained(kind):
    """A hybrid target, and a head of that kind for it."""
    target = learnable()
    head = Mtp(target) if kind == "MTP" else Eagle3(target, taps=(1, 2), vocabulary=300, own_embedding=False)
    return target, train(head, target)


def tokens_for_each_pass(target, head, request, output, window):
    """How many of the request's `output` each pass gives if the reference drafts, with the request's noise."""
    text, sampler, counts = [*request.prompt, *output], Sampler(request), [1]
    features = input_features(head, target, torch.tensor([text]))
    while (length := len(request.prompt) + sum(counts)) < len(text):
        rows, path = features[:, : length - 1], []
        while len(path) < min(window, len(text) - length - 1):
            logits, own = head(rows, torch.tensor([text[1:length] + path]))
            if sampler.process(logits[0, -1].numpy(), text[:length], path).pick() != text[length + len(path)]:
                break
            rows, path = torch.cat([rows, own[:, -1:]], 1), text[length : length + len(path) + 1]
        counts.append(len(path) + 1)
    return counts


def tapped(drafter, target, backend=EXACT, quantization=None):
    """The target's runner, with the features for the drafter."""
    checkpoint = Checkpoint(target)
    tensors = checkpoint.tensors()
    if quantization:
        tensors.quantize(quantization)
    program = tap(build_program(read_config(checkpoint), tensors), taps_of(drafter, target))
    return FeatureStore(backend.build(program, None), program.features.width, any_range=True)


def load(drafter, target, backend=EXACT):
    return load_mtp(target, [backend]) if drafter == "mtp" else load_eagle3(drafter, target, [backend])


def served_chain(drafter, target, text, guesses, backend=EXACT, head_backend=None):
    """Our candidates after `text` and after each of `guesses`, from the features as they cross the wire."""
    store, model = tapped(drafter, target, backend), load(drafter, target, head_backend or backend)
    pages, length = range(pages_for(len(text) + len(guesses))), len(text) - 1
    store.reserve(len(pages))
    forward(store, [whole_text(text[:-1], 0)])
    features = without_exponents(store.read(pages, range(length)))
    model.runner.reserve(len(pages))
    model.run([Segment(text[1:8], 0, pages, 0)], features[:7])
    rows = [model.run([Segment(text[8:], 7, pages, 1)], features[7:])]
    for position, token in enumerate(guesses, length):
        rows.append(model.run([Segment([int(token)], position, pages, 1)], rows[-1].features))
    return np.concatenate([row.tokens for row in rows]), np.concatenate([row.logits for row in rows])


def largest_error(expected, drafter, target, text=TEXT, guesses=None, **backends):
    """Of our logits at any depth, against the `expected` [depth, vocabulary]. The best must be among them."""
    tokens, logits = served_chain(drafter, target, text, guesses or expected.argmax(1)[:-1], **backends)
    best = -np.sort(-expected)[:, : logits.shape[1]]
    return max(np.abs(logits - np.take_along_axis(expected, tokens, 1)).max(), np.abs(logits - best).max())
