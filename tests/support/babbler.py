"""A tiny random model that writes words, and a simulated provider that serves it.

Its words are syllables such as " ba". Like a real model, it sometimes spells one in two tokens, " b" and "a".
"""

import numpy as np
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from foredraft.decoding.batch import Segment, pages_for
from foredraft.models.runner import forward
from foredraft.tools.audit.openings import OPENINGS
from foredraft.tools.audit.samples import Sample
from support import tiny

VOWELS = "aeiouy"
STEMS = [f"Ġ{consonant}" for consonant in "bcdfghjklmnpqrstvwxz"]
WORDS = [stem + vowel for stem in STEMS for vowel in VOWELS]
PIECES = ["<|start|>", "<|end|>", *sorted(pre_tokenizers.ByteLevel.alphabet()), *STEMS, *WORDS]
IDS = {piece: index for index, piece in enumerate(PIECES)}


def model():
    made = tiny.model(vocab_size=len(PIECES))
    bias = torch.full([len(PIECES)], -60.0)
    for pieces, value in ((WORDS, 0), ([*STEMS, *VOWELS, ".", ",", "Ċ"], -1), (["<|end|>"], -2)):
        bias[[IDS[piece] for piece in pieces]] = value
    with torch.no_grad():  # The first channel stays constant, so its column of the head is a bias.
        made.model.embed_tokens.weight[:, 0] = 1.5
        for layer in made.model.layers:
            layer.self_attn.o_proj.weight[0] = layer.mlp.down_proj.weight[0] = 0
        made.lm_head.weight[:, 0] = bias
    return made


def save(made, folder):
    core = Tokenizer(models.BPE(IDS, [(piece[:-1], piece[-1]) for piece in STEMS + WORDS]))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<|start|>", eos_token="<|end|>", chat_template=tiny.CHAT_TEMPLATE
    ).save_pretrained(folder)
    made.save_pretrained(folder)
    return str(folder)


def honest(logits, temperatures, noise):
    """A way to pick: from [reply, vocabulary] logits, [reply, 1] temperatures and Gumbel noise, a token a reply."""
    return (logits + temperatures * noise).argmax(1)


def write(runner, prompts, temperatures, max_tokens, random, pick=honest):
    """The tokens of a reply to each prompt, with the end token if it came."""
    size = pages_for(max(map(len, prompts)) + max_tokens)
    runner.reserve(size * len(prompts))
    texts, written = [list(prompt) for prompt in prompts], [0] * len(prompts)
    for _ in range(max_tokens):
        logits = forward(
            runner,
            [
                Segment(text[start:], start, range(size * row, size * (row + 1)), 1)
                for row, (text, start) in enumerate(zip(texts, written, strict=True))
            ],
        )
        written = [len(text) for text in texts]
        tokens = pick(logits, np.array(temperatures)[:, None], random.gumbel(size=logits.shape))
        for text, token in zip(texts, tokens.tolist(), strict=True):
            text.append(token)
    replies, end = [text[len(prompt) :] for text, prompt in zip(texts, prompts, strict=True)], IDS["<|end|>"]
    return [reply[: reply.index(end) + 1] if end in reply else reply for reply in replies]


def provide(runner, tokenizer, count, max_tokens, seed=0, pick=honest, temperatures=(0, 1), prompts=OPENINGS):
    """What `foredraft audit --url` would save of `count` requests."""
    random = np.random.default_rng(seed)
    texts = random.choice(prompts, count, replace=False).tolist()
    encoded = [tokenizer.encode(text) for text in texts]
    temperatures = [temperatures[index % len(temperatures)] for index in range(count)]
    return [
        Sample(
            index=index,
            prompt=texts[index],
            temperature=temperatures[index],
            seed=seed,
            text=tokenizer.decode(reply),
            finish_reason="stop" if reply[-1] in tokenizer.eos_ids else "length",
            prompt_tokens=len(encoded[index]),
            completion_tokens=len(reply),
        )
        for index, reply in enumerate(write(runner, encoded, temperatures, max_tokens, random, pick))
    ]
