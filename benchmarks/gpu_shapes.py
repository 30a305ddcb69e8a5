"""Real models' shapes, with random weights, for the GPU's checks and timings.

    python benchmarks/gpu_shapes.py llama-8b FOLDER

saves one as a checkpoint that a server can load. Its text is nonsense, and no drafter can guess it.
"""

import argparse
import copy

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from foredraft.models.families.registry import build_program
from foredraft.models.weights.tensors import Tensors


def _shape(family, layers, hidden, units, heads, kv_heads, head_size, vocabulary, **more):
    sizes = {"hidden_size": hidden, "intermediate_size": units, "head_dim": head_size, "vocab_size": vocabulary}
    counts = {"num_hidden_layers": layers, "num_attention_heads": heads, "num_key_value_heads": kv_heads}
    return {"model_type": family, "max_position_embeddings": 8192, "tie_word_embeddings": False} | sizes | counts | more


SHAPES = {
    "tiny": _shape("llama", 1, 64, 96, 2, 1, 32, 320, max_position_embeddings=128),
    "qwen3-0.6b": _shape("qwen3", 28, 1024, 3072, 16, 8, 128, 151936, tie_word_embeddings=True),
    "llama-1b": _shape("llama", 16, 2048, 8192, 32, 8, 64, 128256, tie_word_embeddings=True),
    "qwen2-7b": _shape("qwen2", 28, 3584, 18944, 28, 4, 128, 152064),
    "llama-8b": _shape("llama", 32, 4096, 14336, 32, 8, 128, 128256),
    "qwen3-8b": _shape("qwen3", 36, 4096, 12288, 32, 8, 128, 151936),
    "gemma3-12b": _shape("gemma3_text", 48, 3840, 15360, 16, 8, 256, 262208, sliding_window=1024),
    "qwen3-32b": _shape("qwen3", 64, 5120, 25600, 64, 8, 128, 151936),
    "llama-70b": _shape("llama", 80, 8192, 28672, 64, 8, 128, 128256),
    "gpt2": {"model_type": "gpt2"},
}

_DELTA_NET = {"layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 16}
_WINDOWS = {"layer_types": ["sliding_attention", "full_attention"]}
# Models with experts, recurrent layers or unlike heads, cut down to one layer of each kind.
EXCERPTS = {
    "qwen3.5-2b": _shape("qwen3_5_text", 2, 2048, 6144, 8, 2, 256, 248320, **_DELTA_NET, linear_num_value_heads=16),
    "qwen3.8-27b": _shape("qwen3_5_text", 2, 5120, 17408, 24, 4, 256, 248320, **_DELTA_NET, linear_num_value_heads=48),
    "qwen3.5-35b-a3b": _shape("qwen3_5_moe_text", 2, 2048, 512, 16, 2, 256, 248320, **_DELTA_NET)
    | {"linear_num_value_heads": 32, "num_experts": 256, "num_experts_per_tok": 8, "moe_intermediate_size": 512},
    "qwen3-30b-a3b": _shape("qwen3_moe", 1, 2048, 6144, 32, 4, 128, 151936, norm_topk_prob=True)
    | {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768},
    "gpt-oss-20b": _shape("gpt_oss", 2, 2880, 2880, 64, 8, 64, 201088, **_WINDOWS, sliding_window=128)
    | {"num_local_experts": 32, "num_experts_per_tok": 4},
    "nemotron3-30b-a3b": _shape("nemotron_h", 3, 2688, 1856, 32, 2, 128, 131072, hybrid_override_pattern="M*E")
    | {"mamba_num_heads": 64, "mamba_head_dim": 64, "n_groups": 8, "ssm_state_size": 128, "n_routed_experts": 128}
    | {"num_experts_per_tok": 6, "moe_intermediate_size": 1856, "moe_shared_expert_intermediate_size": 3712},
    "gemma4-26b-a4b": _shape("gemma4_text", 2, 2816, 2112, 16, 8, 256, 262144, **_WINDOWS, sliding_window=1024)
    | {"global_head_dim": 512, "attention_k_eq_v": True, "num_global_key_value_heads": 2, "enable_moe_block": True}
    | {"num_experts": 128, "top_k_experts": 8, "moe_intermediate_size": 704, "hidden_size_per_layer_input": 0},
}


def random_model(shape, device, dtype=torch.bfloat16, **changes):
    torch.manual_seed(0)
    config = AutoConfig.for_model(**copy.deepcopy((SHAPES | EXCERPTS)[shape] | changes))
    with torch.device(device):
        model = AutoModelForCausalLM.from_config(config, dtype=dtype)
    return model.eval().requires_grad_(False)


def program_of(model):
    return build_program(model.config, Tensors("a random model", model.state_dict(), model.dtype))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("folder")
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    options = parser.parse_args()
    random_model(options.shape, "cuda" if torch.cuda.is_available() else "cpu").save_pretrained(options.folder)
    AutoTokenizer.from_pretrained(options.tokenizer).save_pretrained(options.folder)
