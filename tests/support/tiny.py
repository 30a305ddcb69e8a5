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

_DELTA_NET = {
    "layer_types": ["linear_attention", "full_attention"],
    **{"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 16, "linear_value_head_dim": 24},
}
_QWEN_EXPERTS = {"num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 32}
_ROUTED = {"n_routed_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 32, "routed_scaling_factor": 1.5}
_LOCAL_EXPERTS = {"num_local_experts": 8, "num_experts_per_tok": 3, "intermediate_size": 32}
_GEMMA4 = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 7, "global_head_dim": 32}
# What makes the families small that have more sizes than Llama. Each has every kind of layer that it can have.
SIZES = {
    "gemma4_text": _GEMMA4 | {"hidden_size_per_layer_input": 16, "vocab_size_per_layer_input": VOCAB_SIZE},
    "gemma4_unified_text": _GEMMA4,
    "glm4_moe": _ROUTED,
    "gpt_oss": _LOCAL_EXPERTS | {"sliding_window": 9, "swiglu_limit": 1.5},
    "granitemoe": _LOCAL_EXPERTS,
    "granitemoehybrid": _LOCAL_EXPERTS
    | {"layer_types": ["mamba", "attention"], "shared_intermediate_size": 72}
    | {"mamba_n_heads": 8, "mamba_d_state": 24, "mamba_chunk_size": 16},
    "lfm2": {"layer_types": ["conv", "full_attention"], "block_multiple_of": 32},
    "lfm2_moe": _QWEN_EXPERTS | {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    "mixtral": _LOCAL_EXPERTS,
    "nemotron_h": _ROUTED
    | {"hybrid_override_pattern": "ME*-", "num_hidden_layers": 4, "moe_shared_expert_intermediate_size": 40}
    | {"mamba_num_heads": 4, "mamba_head_dim": 24, "n_groups": 2, "ssm_state_size": 16, "chunk_size": 16},
    "qwen3_5_moe_text": _DELTA_NET | _QWEN_EXPERTS | {"shared_expert_intermediate_size": 40},
    "qwen3_5_text": _DELTA_NET,
    "qwen3_moe": _QWEN_EXPERTS,
    "qwen3_next": _DELTA_NET | _QWEN_EXPERTS | {"shared_expert_intermediate_size": 40},
}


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
    config = AutoConfig.for_model(family, **copy.deepcopy(settings | SIZES.get(family, {}) | overrides))
    with torch.random.fork_rng(devices=[]):  # Some vectors start out random, and `randomize` only adds to them.
        torch.manual_seed(seed)
        return randomize(AutoModelForCausalLM.from_config(config), seed)


def randomize(made, seed=0):
    """Every weight is random, norms, biases and saved buffers too, so that none can be skipped unnoticed."""
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, weight in made.named_parameters():
            noise = torch.randn(weight.shape, generator=generator)
            if name.endswith(("A_log", "dt_bias")):  # Some heads then forget at once, and some hardly at all.
                weight.copy_(1.5 * noise - 1)
            elif name.endswith("sinks"):
                weight.copy_(noise + 1)
            elif weight.ndim == 1:
                weight += 0.1 * noise
            else:
                weight.copy_(noise * (0.3 if "embed" in name or "head" in name or "wte" in name else 0.12))
        for name, buffer in made.named_buffers():
            if name.endswith(("e_score_correction_bias", "expert_bias", "layer_scalar")):
                buffer += 0.1 * torch.randn(buffer.shape, generator=generator)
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
