"""Tiny D3D drafters. The reference is transformers' Qwen3 under D3D's mask, as its makers' own tests have it."""

import json
from pathlib import Path

import torch
import torch.nn.functional as F

from foredraft.models.backends.choice import cpu_backend
from foredraft.models.backends.cpu.packing import Arithmetic
from foredraft.models.drafters.d3d.drafter import load_d3d
from support import tiny

ROWS, MASK = 16, tiny.VOCAB_SIZE - 1


def ring_target(family="qwen3_5_text", **overrides):
    """A target that mostly goes round a ring of tokens, which a drafter soon learns. At two places it may jump."""
    made, ring = tiny.model(family, **overrides), torch.arange(10, 34)
    with torch.no_grad():
        for name, weight in made.named_parameters():
            weight *= 0.03 if name.endswith(("o_proj.weight", "out_proj.weight", "down_proj.weight")) else 1
        directions, head = F.normalize(made.get_input_embeddings().weight[ring]), made.lm_head.weight
        head *= 0.1
        head[ring.roll(-1)] = 2 * directions
        head[ring[[2, 17]]] += 2 * directions[[8, 21]]
    return made


def block_logits(drafter, texts, rows=ROWS):
    """[texts, slots, vocabulary], for the block that hangs from each text's last token."""
    tokens = F.pad(texts, (0, rows - 1), value=MASK)
    visible = torch.ones(tokens.shape[1], tokens.shape[1], dtype=torch.bool).tril()
    visible[texts.shape[1] - 1 :] = True
    return drafter(tokens, attention_mask=visible[None, None], use_cache=False, logits_to_keep=rows - 1).logits


def continuations(target, count=48, length=60):
    """The target's sampled texts after random prompts."""
    torch.manual_seed(0)
    prompts = torch.randint(2, MASK, (count, 4))
    settings = {"max_new_tokens": length, "eos_token_id": [], "pad_token_id": 1, "do_sample": True}
    return target.generate(prompts, attention_mask=torch.ones_like(prompts), **settings)


def train(target, steps=130):
    torch.set_num_threads(1)  # On tensors this small, a second thread only spins.
    drafter, texts = tiny.model("qwen3", seed=3, num_hidden_layers=1), continuations(target)
    optimizer = torch.optim.AdamW(drafter.parameters(), 1e-2)
    for _ in range(steps):
        rows, at = torch.randint(len(texts), (16,)), int(torch.randint(4, texts.shape[1] - ROWS, ()))
        logits = block_logits(drafter, texts[rows, : at + 1])
        loss = F.cross_entropy(logits.flatten(0, 1), texts[rows, at + 1 : at + ROWS].flatten())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return drafter.requires_grad_(False)


@torch.no_grad()
def tokens_by_pass(drafter, text, prompt_length):
    """How many tokens each pass gives in its makers' greedy loop, after the first. `text` is the target's."""
    length, counts = prompt_length + 1, []
    while length < len(text):
        rows = min(ROWS, len(text) - length + 1)
        guesses = block_logits(drafter, torch.tensor([text[:length]]), rows)[0].argmax(1)
        accepted = int((guesses == torch.tensor(text[length : length + rows - 1])).cumprod(0).sum())
        counts.append(min(accepted + 1, len(text) - length))
        length += counts[-1]
    return counts


def save(drafter, folder, **settings):
    """As its makers' config class writes one: a plain Qwen3, but for a mark."""
    path = Path(tiny.save(drafter, folder), "config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"d3d_draft": True, "mask_token_id": MASK} | settings))
    return str(folder)


def load(name, arithmetic=Arithmetic.FLOAT32):
    return load_d3d(name, [cpu_backend(1, arithmetic)])
