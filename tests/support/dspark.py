"""Tiny DSpark drafters in plain torch, on z-lab's DFlash. `dspark_makers.py` holds this to DSpark's own code."""

import json
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from torch import nn

from foredraft.decoding.batch import Segment, whole_text
from foredraft.models.runner import forward
from support import blocks, tiny
from support.blocks import BLOCK, MASK

RANK, WIDTH = 12, 64


class Dspark(nn.Module):
    def __init__(self, kind):
        super().__init__()
        torch.manual_seed(0)
        self.kind, self.body = kind, blocks.reference()
        self.markov_head = head = nn.Module()
        head.markov_w1, head.markov_w2 = nn.Embedding(tiny.VOCAB_SIZE, RANK), nn.Linear(RANK, tiny.VOCAB_SIZE, False)
        if kind == "gated":
            head.gate_proj = nn.Linear(WIDTH + RANK, RANK)
        if kind == "rnn":
            head.joint_proj = nn.Linear(2 * RANK + WIDTH, 3 * RANK)
        self.confidence_head = nn.ModuleDict({"proj": nn.Linear(WIDTH + RANK, 1)})
        with torch.no_grad():
            for name, weight in head.named_parameters():
                weight.normal_(std=0.3 if "proj" in name else 0.7)

    def forward(self, target, features, anchors, forced=None):
        """[texts, slots, vocabulary]. Each slot follows the `forced` token of the one before, or else its likeliest."""
        embedded = target.get_input_embeddings()(F.pad(anchors[:, None], (0, BLOCK - 1), value=MASK))
        positions = torch.arange(features.shape[1] + BLOCK)[None]
        hidden = self.body(position_ids=positions, noise_embedding=embedded, target_hidden=features)
        head, previous, state, logits = self.markov_head, anchors, torch.zeros(len(anchors), RANK), []
        for slot, own in enumerate(hidden.unbind(1)):
            latent = head.markov_w1(previous)
            if self.kind == "gated":
                latent = latent * head.gate_proj(torch.cat([own, latent], 1)).sigmoid()
            if self.kind == "rnn":
                keep, new, output = head.joint_proj(torch.cat([state, latent, own], 1)).split(RANK, 1)
                state, latent = keep.sigmoid() * state + (1 - keep.sigmoid()) * new.tanh(), output.tanh()
            logits.append(target.lm_head(own) + head.markov_w2(latent))
            previous = logits[-1].argmax(1) if forced is None else forced[:, slot]
        return torch.stack(logits, 1)

    @torch.no_grad()
    def block_after(self, target, text):
        tokens = torch.tensor([text])
        return self(target, blocks.features_of(self.body, target, tokens[:, :-1]), tokens[:, -1])[0].numpy()

    def fit(self, target, texts, steps=40):
        with torch.no_grad():
            features = blocks.features_of(self.body, target, texts)
        optimizer = torch.optim.AdamW(self.parameters(), 2e-2)
        for _ in range(steps):
            rows, at = torch.randint(len(texts), (24,)), int(torch.randint(3, texts.shape[1] - BLOCK, ()))
            following = texts[rows, at + 1 : at + 1 + BLOCK]
            loss = F.cross_entropy(self(target, features[rows, :at], texts[rows, at], following).mT, following)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        return self

    def save(self, folder, **overrides):
        """In the layout of DeepSpec, its makers' package."""
        settings = self.body.config.to_dict()
        settings |= settings.pop("dflash_config") | {"architectures": ["Qwen3DSparkModel"], "num_anchors": 1}
        settings |= {"markov_rank": RANK, "markov_head_type": self.kind}
        settings |= {"enable_confidence_head": True, "confidence_head_with_markov": True}
        Path(folder).mkdir(parents=True, exist_ok=True)
        Path(folder, "config.json").write_text(json.dumps(settings | overrides))
        tensors = {name.removeprefix("body."): tensor for name, tensor in self.state_dict().items()}
        save_file(tensors, Path(folder, "model.safetensors"), {"format": "pt"})
        return str(folder)


def tokens_by_pass(block_after, text, prompt_length):
    """How many tokens each greedy pass gives after the first, from the logits of the block after a text."""
    length, counts = prompt_length + 1, []
    while length < len(text):
        rest = text[length:]
        guesses = block_after(text[:length]).argmax(1)[: len(rest)]
        hits = guesses == rest[: len(guesses)]
        counts.append(min(int(hits.cumprod().sum()) + 1, len(rest)))
        length += counts[-1]
    return counts


def largest_error(name, model, target, text, expected):
    """Of our candidates' logits in the block after `text`, against the `expected` [slots, vocabulary] on their line."""
    store, ours = blocks.tapped(model, name, target), blocks.load(name, target)
    store.reserve(4), ours.reserve(4)
    pages, anchor, shape = range(4), len(text) - 1, ours.config.block
    forward(store, [whole_text(text, 0)])
    ours.remember([Segment([0] * anchor, 0, pages, 0)], store.read(pages, range(anchor)))
    block = Segment([text[-1], *[shape.mask] * (shape.rows - 1)], anchor, pages, shape.slots)
    slots, line, errors = ours.draft([block, block]), [text[-1]], []
    for slot, theirs in zip(range(shape.slots, 2 * shape.slots), expected, strict=True):
        scores = ours.scores(slots, slot, line)
        errors.append(np.abs(scores - theirs[slots.tokens[slot]]).max())
        line.append(int(theirs.argmax()))
    return max(errors)
