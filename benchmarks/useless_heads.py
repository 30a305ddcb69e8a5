"""Write heads that cost as much as published ones and are never right: their shapes, with random weights.

python benchmarks/useless_heads.py FOLDER

FOLDER/eagle3 is for the default target. FOLDER/mtp is a whole target of about Qwen3.5-0.8B's size, with an MTP head.
Its greedy text falls into loops that lookup would guess, so time it at temperature 1.
"""

import json
import sys
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from foredraft.cluster.config import DEFAULT_TARGET

DRAFT_VOCAB_SIZE = 32000
QWEN_SIZES = {"hidden_size": 1024, "intermediate_size": 3584, "num_hidden_layers": 24, "tie_word_embeddings": True}
QWEN_HEADS = {"num_attention_heads": 8, "num_key_value_heads": 2, "linear_num_value_heads": 16}


def random_matrix(outputs: int, inputs: int) -> torch.Tensor:
    return (0.02 * torch.randn(outputs, inputs)).bfloat16()


def write_eagle3(folder: Path) -> None:
    config = AutoConfig.from_pretrained(DEFAULT_TARGET, num_hidden_layers=1)
    body, width = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).model, config.hidden_size
    tensors = {name: weight for name, weight in body.state_dict().items() if not name.startswith("embed_tokens")}
    for name in (f"layers.0.self_attn.{part}_proj.weight" for part in "qkv"):
        tensors[name] = random_matrix(len(tensors[name]), 2 * width)
    tensors |= {
        "layers.0.hidden_norm.weight": body.norm.weight.clone(),
        "fc.weight": random_matrix(width, 3 * width),
        "lm_head.weight": random_matrix(DRAFT_VOCAB_SIZE, width),
        "d2t": torch.zeros(DRAFT_VOCAB_SIZE, dtype=torch.int64),
    }
    folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors, folder / "model.safetensors")
    settings = {"speculators_model_type": "eagle3", "draft_vocab_size": DRAFT_VOCAB_SIZE}
    (folder / "config.json").write_text(json.dumps(settings | {"transformer_layer_config": config.to_dict()}))


def write_mtp_target(folder: Path) -> None:
    config = AutoConfig.for_model("qwen3_5_text", **QWEN_SIZES, **QWEN_HEADS)
    model, width = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16), config.hidden_size
    tensors = {name: weight for name, weight in model.state_dict().items() if name != "lm_head.weight"}
    tensors |= {f"mtp.layers.0.{name}": weight.clone() for name, weight in model.model.layers[-1].state_dict().items()}
    for norm in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"):
        tensors[f"mtp.{norm}.weight"] = model.model.norm.weight.clone()
    tensors["mtp.fc.weight"] = random_matrix(width, 2 * width)
    config.save_pretrained(folder)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    AutoTokenizer.from_pretrained(DEFAULT_TARGET).save_pretrained(folder)


if __name__ == "__main__":
    write_eagle3(Path(sys.argv[1], "eagle3"))
    write_mtp_target(Path(sys.argv[1], "mtp"))
