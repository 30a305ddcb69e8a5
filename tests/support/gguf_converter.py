"""What llama.cpp's converter makes of a model's tensors. The names come from the `gguf` package's own map."""

import re

import gguf
import torch

PAIRS_ROWS = ("llama", "granite", "granitemoe", "granitehybrid", "nemotron_h", "nemotron_h_moe", "smollm3")
QWEN_HYBRIDS = ("qwen35", "qwen35moe", "qwen3next")
# From a module's name in transformers to one that the map knows. Those that begin with `blk` or `output` are final.
RESPELLED = {
    r"model\.layers\.(\d+)\.router\.scale": r"blk.\1.ffn_gate_inp.scale",
    r"model\.layers\.(\d+)\.router\.per_expert_scale": r"blk.\1.ffn_down_exps.scale",
    r"model\.layers\.(\d+)\..*experts\.(gate|up|gate_up|down)_proj$": r"blk.\1.ffn_\2_exps.weight",
    r"model\.layers\.(\d+)\..*experts\.(gate|up|down)_proj_bias": r"blk.\1.ffn_\2_exps.bias",
    r"model\.layers\.(\d+)\..*(e_score_correction|expert)_bias": r"blk.\1.exp_probs_b.bias",
    r"model\.layers\.(\d+)\..*dt_bias": r"blk.\1.ssm_dt.bias",
    r"^lm_head": "output",  # The map lacks it for LFM2, whose published models have tied tables.
    r"block_sparse_moe\.router": "block_sparse_moe.router.layer",
    r"(sinks|layer_scalar)$": r"\1.weight",
}


def converted(made, architecture):
    """The tensors of a transformers model, as float32 arrays under GGUF's names."""
    (number,) = (number for number, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(number, made.config.num_hidden_layers)
    tensors = {}
    for name, weight in made.state_dict().items():
        if name == "lm_head.weight" and made.config.tie_word_embeddings:
            continue
        for part, values in taken_apart(name, changed(name, weight, made.config, architecture), made, architecture):
            for old, new in RESPELLED.items():
                part = re.sub(old, new, part)
            if architecture.startswith("nemotron_h"):
                part = part.replace("model.", "backbone.")
            known = (
                part
                if part.startswith(("blk.", "output."))
                else names.get_name(part, try_suffixes=(".weight", ".bias"))
            )
            tensors[known] = values.contiguous().numpy()
    return tensors


def is_matrix(name, values):
    """Whether the converter stores a tensor in the file's type. It keeps the others in F32."""
    is_small = any(word in name for word in ("norm", "gate_inp", "conv1d", "conv.conv"))
    return values.ndim > 1 and name.endswith(".weight") and not is_small


def changed(name, weight, config, architecture):
    if architecture in PAIRS_ROWS and ("q_proj" in name or "k_proj" in name):
        halves = [head.chunk(2) for head in weight.split(config.head_dim)]
        weight = torch.cat([torch.stack(pair, 1).flatten(0, 1) for pair in halves])
    if architecture in ("gemma2", "gemma3", *QWEN_HYBRIDS) and "norm" in name and "linear_attn" not in name:
        weight = weight + 1
    if architecture == "gpt2" and ".c_" in name and weight.ndim == 2:
        weight = weight.T
    if architecture == "gpt-oss" and weight.ndim == 3:
        weight = weight.mT
    if name.endswith(("conv1d.weight", "conv.conv.weight")):
        weight = weight.squeeze(1)
    if name.endswith("A_log"):
        weight = -weight.exp()
    if re.search(r"(mamba|mixer)\.(A_log|D)$", name):
        weight = weight[:, None]
    if re.search(r"(mamba|mixer)\.norm\.", name):
        weight = weight.view(getattr(config, "n_groups", None) or config.mamba_n_groups, -1)
    if architecture in ("qwen35", "qwen35moe") and re.search(r"linear_attn\.(?!norm)", name):
        weight = tiled(weight.T, config).T if "out_proj" in name else tiled(weight, config)
    return weight


def tiled(weight, config):
    """The rows with their value heads dealt out: the first of each key head, then the second of each, and so on."""
    heads, sharing = config.linear_num_value_heads, config.linear_num_value_heads // config.linear_num_key_heads
    first = max(len(weight) - heads * config.linear_value_head_dim, 0)  # Queries and keys come before.
    values = weight[first:].chunk(heads)
    return torch.cat([weight[:first], *(head for turn in range(sharing) for head in values[turn::sharing])])


def taken_apart(name, weight, made, architecture):
    """The (name, values) that one tensor becomes."""
    config, block = made.config, re.sub(r"model\.layers\.(\d+)\..*", r"blk.\1", name)
    if "experts.gate_up_proj" in name and architecture != "gemma4":
        halves = (weight[:, 0::2], weight[:, 1::2]) if architecture == "gpt-oss" else weight.chunk(2, 1)
        return zip((name.replace("gate_up", "gate"), name.replace("gate_up", "up")), halves, strict=True)
    if "shared_mlp" in name:
        modules, suffix = ["gate", "up"] if "input" in name else ["down"], "_shexp" * bool(config.num_local_experts)
        return zip((f"{block}.ffn_{each}{suffix}.weight" for each in modules), weight.chunk(len(modules)), strict=True)
    if "in_proj_qkvz" in name:
        groups = weight.unflatten(0, (config.linear_num_key_heads, -1))
        sizes = [config.linear_key_head_dim] * 2 + [groups.shape[1] // 2 - config.linear_key_head_dim] * 2
        *qkv, gates = (part.flatten(0, 1) for part in groups.split(sizes, 1))
        return [(f"{block}.attn_qkv.weight", torch.cat(qkv)), (f"{block}.attn_gate.weight", gates)]
    return [(name, weight)]
