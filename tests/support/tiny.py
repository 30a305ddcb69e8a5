"""Tiny random checkpoints with a real byte-level tokenizer, made on the spot."""

import copy
from functools import cache

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from foredraft.models.families.registry import build_program
from foredraft.models.weights.tensors import Tensors

VOCAB_SIZE = 320
CONTEXT = 512
CHAT_TEMPLATE = (
    "{% for message in messages %}<|start|>{{ message.role }}\n{{ message.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
CORPUS = (
    "the small model guesses the next words and the large model checks them all at once. "
    'naïve café, 日本語の文, and a smile 🙂. {"name": "value", "count": 12, "done": true}'
)


@cache
def tokenizer(corpus=CORPUS):
    core = Tokenizer(models.BPE())
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCAB_SIZE,
        special_tokens=["<|start|>", "<|end|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    core.train_from_iterator([corpus], trainer)
    return PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<|start|>", eos_token="<|end|>", chat_template=CHAT_TEMPLATE
    )


def model(family="llama", seed=0, **overrides):
    shape = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "max_position_embeddings": CONTEXT}
    if family != "gpt2":
        shape |= {"intermediate_size": 104, "num_key_value_heads": 2, "head_dim": 16, "tie_word_embeddings": False}
    settings = shape | {"vocab_size": VOCAB_SIZE, "bos_token_id": 0, "eos_token_id": 1, "pad_token_id": None}
    return randomize(AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **settings | overrides)), seed)


def randomize(made, seed=0):
    """Every parameter is random, norms and biases too, so that none can be skipped unnoticed."""
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, weight in made.named_parameters():
            noise = torch.randn(weight.shape, generator=generator)
            if weight.ndim == 1:
                weight += 0.1 * noise
            else:
                weight.copy_(noise * (0.3 if "embed" in name or "head" in name or "wte" in name else 0.12))
    return made.eval()


def program(made):
    return build_program(made.config, Tensors("a tiny model", made.state_dict(), made.dtype))


@torch.no_grad()
def logits(made, tokens):
    """transformers' own. Its other kinds of attention leave out soft caps."""
    made.set_attn_implementation("eager")
    return made(torch.tensor([tokens]), use_cache=False).logits[0].numpy()


def blurred(original, amount=0.012, seed=1):
    """A drafter for `original` that is right about two times in three."""
    made = copy.deepcopy(original)
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for weight in made.parameters():
            weight += amount * torch.randn(weight.shape, generator=generator).to(weight.dtype)
    return made


def save(made, folder, corpus=CORPUS):
    made.save_pretrained(folder)
    tokenizer(corpus).save_pretrained(folder)
    return str(folder)
