"""Write block drafters for the default target that are never right: random weights, in the published proportions.

python benchmarks/useless_blocks.py FOLDER

FOLDER/dspark has five of the target's layers. FOLDER/d3d has the shape of SmolLM2-360M, a fifth of the target.
"""

import json
import sys
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, Qwen3Config

from foredraft.cluster.config import DEFAULT_TARGET

SHARED = ("vocab_size", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads", "head_dim")
D3D_SIZES = {"hidden_size": 960, "intermediate_size": 2560, "num_attention_heads": 15, "num_key_value_heads": 5}
TAPS, RANK, MASK = [1, 6, 11, 16, 21], 256, 16


def qwen3(**settings: object) -> torch.nn.Module:
    target = AutoConfig.from_pretrained(DEFAULT_TARGET)
    config = Qwen3Config(**{key: getattr(target, key) for key in SHARED} | {"mask_token_id": MASK} | settings)
    return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


def write_dspark(folder: Path) -> None:
    body = qwen3(num_hidden_layers=5).model
    width, vocab_size = body.config.hidden_size, body.config.vocab_size
    shapes = {"fc": (width, len(TAPS) * width)} | {f"markov_head.markov_w{n}": (vocab_size, RANK) for n in (1, 2)}
    tensors = {name: weight for name, weight in body.state_dict().items() if not name.startswith("embed_tokens")}
    tensors |= {f"{name}.weight": (0.02 * torch.randn(shape)).bfloat16() for name, shape in shapes.items()}
    folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors | {"hidden_norm.weight": body.norm.weight.clone()}, folder / "model.safetensors")
    own = {"architectures": ["Qwen3DSparkModel"], "block_size": 7, "target_layer_ids": TAPS, "markov_rank": RANK}
    (folder / "config.json").write_text(json.dumps(body.config.to_dict() | own))


def write_d3d(folder: Path) -> None:
    qwen3(**D3D_SIZES, num_hidden_layers=32, tie_word_embeddings=True, d3d_draft=True).save_pretrained(folder)
    AutoTokenizer.from_pretrained(DEFAULT_TARGET).save_pretrained(folder)


if __name__ == "__main__":
    write_dspark(Path(sys.argv[1], "dspark"))
    write_d3d(Path(sys.argv[1], "d3d"))
