"""The bits of each family and each kind of quantised file, on one rank. `pins` has 0.1.0's families in more depth.

cd tests && python -m support.model_pins > compatibility/VERSION/models.json
"""

import hashlib
import json
import tempfile
from pathlib import Path

import gguf
import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from foredraft.decoding.batch import pages_for, whole_text
from foredraft.models.families.registry import FAMILIES
from foredraft.models.loading import load_target
from foredraft.models.runner import forward
from support import gguf_files, pins, quantized_checkpoints, tiny

TOKENS = pins.TOKENS[:40]
COMMON = pins.GROUPED | {"vocab_size": pins.VOCAB_SIZE, "bos_token_id": 0, "eos_token_id": 1, "pad_token_id": None}
LLAMA = COMMON | {"model_type": "llama", "intermediate_size": 256}  # A K-quant's block has 256 inputs.
CHECKPOINTS = ("fp8-block", "ct-fp8-row", "w8a8", "w4a16-asymmetric", "mxfp4", "nvfp4", "gptq-ordered", "awq")


def cases():
    """Each is stored with its pins, so that a later change to these settings leaves it as it was."""
    for family in sorted(FAMILIES.keys() - {config["model_type"] for config in pins.CONFIGS.values()}):
        config = COMMON | tiny.SIZES.get(family, {}) | {"model_type": family}
        if "vocab_size_per_layer_input" in config:
            config["vocab_size_per_layer_input"] = pins.VOCAB_SIZE
        yield family, {"config": config}
    yield from ((name, {"config": LLAMA, "checkpoint": name}) for name in CHECKPOINTS)
    yield from ((name, {"config": LLAMA, "gguf": name}) for name in gguf_files.FLOAT16_FIELDS)


def hashed_model(config):
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**config))
    model.load_state_dict(pins.hashed_weights(config))
    return model


def hashed_blocks(kind, rows, inputs):
    """A matrix in GGUF's blocks, hashed in every bit but with small finite scales."""
    weights, size = gguf.GGML_QUANT_SIZES[gguf_files.Type[kind]]
    hashed = hashlib.shake_128(kind.encode()).digest(rows * inputs // weights * size)
    blocks = np.frombuffer(hashed, np.uint8).reshape(rows, -1, size).copy()
    fields = blocks[..., gguf_files.FLOAT16_FIELDS[kind]]
    fields.view(np.float16)[:] = fields.view(np.int16) / 2**25
    return blocks.reshape(rows, -1), gguf_files.Type[kind]


def save(case, folder):
    """Returns the target's name."""
    config = case["config"]
    if kind := case.get("gguf"):
        matrix = hashed_blocks(kind, config["hidden_size"], config["intermediate_size"])
        return gguf_files.write(folder / "model.gguf", hashed_model(config), tensors={"blk.0.ffn_down.weight": matrix})
    if writer := case.get("checkpoint"):
        quantized_checkpoints.save(writer, folder, hashed_model(config))
    else:
        pins.write_files(config, pins.hashed_weights(config), folder, torch.bfloat16)
    return str(folder)


def compute(case):
    """A fingerprint hashes the files, so it is pinned only where no other library lays them out."""
    with tempfile.TemporaryDirectory() as folder:
        target = load_target(save(case, Path(folder)), threads=2, allow_fallback=False)
    target.runner.reserve(pages_for(len(TOKENS)))
    found = {"logits": pins.digest(forward(target.runner, [whole_text(TOKENS, len(TOKENS))]))}
    return found if "gguf" in case or "checkpoint" in case else found | {"fingerprint": target.fingerprint}


if __name__ == "__main__":
    lines = [f'  "{name}": {json.dumps({"pins": compute(case)} | case)}' for name, case in cases()]
    print("{", ",\n".join(lines), "}", sep="\n")
