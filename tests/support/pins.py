"""The digests of logits, and the fingerprints, that a release must keep on a CPU.

    cd tests && python -m support.pins > compatibility/VERSION/bits.json

The checkpoints are the same bytes everywhere: no random number generator and no `save_pretrained` has a part in them.
"""

import copy
import hashlib
import json
import math
import tempfile
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from safetensors.torch import save_file
from torch.overrides import TorchFunctionMode
from transformers import AutoConfig, AutoModelForCausalLM

from foredraft.decoding.batch import Segment
from foredraft.models.loading import load_target
from foredraft.models.runner import forward
from support.ranks import in_two_ranks

SIZES = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "max_position_embeddings": 128}
GROUPED = SIZES | {"intermediate_size": 104, "num_key_value_heads": 2, "head_dim": 16, "tie_word_embeddings": False}
WINDOWS = {"sliding_window": 9, "layer_types": ["sliding_attention", "full_attention"]}
ODD = {"hidden_size": 54, "num_attention_heads": 9, "num_key_value_heads": 3, "head_dim": 6, "intermediate_size": 51}
BIASED_AND_TIED = {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}
SCALED_ROPE = {"rope_theta": 500.0, "factor": 4.0, "original_max_position_embeddings": 32}
LLAMA3_ROPE = SCALED_ROPE | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
VOCAB_SIZE = 333

CONFIGS = {
    "llama": GROUPED | {"model_type": "llama", "rope_parameters": LLAMA3_ROPE},
    "llama-odd": GROUPED | ODD | BIASED_AND_TIED | {"model_type": "llama"},
    "qwen2": GROUPED | WINDOWS | {"model_type": "qwen2", "use_sliding_window": True},
    "qwen3": GROUPED | {"model_type": "qwen3", "head_dim": 32, "rope_parameters": SCALED_ROPE | {"rope_type": "yarn"}},
    "mistral": GROUPED | {"model_type": "mistral", "sliding_window": 21},
    "gemma3": GROUPED | WINDOWS | {"model_type": "gemma3_text", "hidden_size": 72, "final_logit_softcapping": 5.0},
    "gpt2": SIZES | {"model_type": "gpt2", "scale_attn_by_inverse_layer_idx": True},
}
TOKENS = [(101 * position + 7) % VOCAB_SIZE for position in range(75)]


class Case(NamedTuple):
    model: str
    dtype: str
    kernels: str
    ranks: int

    def __str__(self):
        return " ".join(map(str, self))

    @classmethod
    def parse(cls, name):
        *words, ranks = name.split()
        return cls(*words, int(ranks))


def cases():
    arithmetics = [(dtype, "invariant") for dtype in ("float32", "float16", "bfloat16")] + [("bfloat16", "bfloat16")]
    for model in CONFIGS:
        for dtype, kernels in arithmetics:
            for ranks in (1,) if model == "gpt2" else (1, 2):
                yield Case(model, dtype, kernels, ranks)


def make_weights(model):
    return hashed_weights(CONFIGS[model] | {"vocab_size": VOCAB_SIZE})


def hashed_weights(config):
    """float32, with each tensor's values hashed from its name."""
    with torch.device("meta"):
        skeleton = AutoModelForCausalLM.from_config(AutoConfig.for_model(**copy.deepcopy(config)))
    saved_buffers = [(name, buffer) for name, buffer in skeleton.named_buffers() if name in skeleton.state_dict()]
    weights = {}
    for name, parameter in [*skeleton.named_parameters(), *saved_buffers]:
        words = np.frombuffer(hashlib.shake_128(name.encode()).digest(4 * math.prod(parameter.shape)), "<i4")
        values = torch.from_numpy(words.astype(np.float32) / 2**33).view(parameter.shape)  # Within ±1/4.
        is_gain = parameter.ndim == 1 and name.endswith("weight")
        weights[name] = values + 1 if is_gain else values
    return weights


def write_checkpoint(case, weights, folder):
    write_files(CONFIGS[case.model] | {"vocab_size": VOCAB_SIZE}, weights, folder, getattr(torch, case.dtype))


def write_files(config, weights, folder, dtype=torch.float32):
    (folder / "config.json").write_text(json.dumps(config))
    save_file({name: tensor.to(dtype) for name, tensor in weights.items()}, folder / "model.safetensors")


class PortableRope(TorchFunctionMode):
    """Rounds float32 sines, cosines and powers correctly. torch's math library picks their code by the CPU."""

    def __torch_function__(self, function, _types, arguments=(), options=None):
        if function.__name__ in ("sin", "cos", "__rpow__") and arguments[0].dtype == torch.float32:
            return function(arguments[0].double(), *arguments[1:]).float()
        return function(*arguments, **options or {})


def three_ways(runner):
    """The logits of TOKENS: whole, in pieces, and with the end on a fork that leaves its trunk in mid-page."""
    runner.reserve(8)
    pages, length = [3, 0, 4, 1, 2], len(TOKENS)
    whole = forward(runner, [Segment(TOKENS, 0, pages, length)])
    cuts = pairwise([0, 1, 3, 8, 15, 16, 33, 39, 70, length])
    pieces = [forward(runner, [Segment(TOKENS[start:end], start, pages, end - start)]) for start, end in cuts]
    trunk = Segment([*TOKENS[:53], 5, 6], 0, pages, 55)
    forked = forward(runner, [trunk, Segment(TOKENS[53:], 53, [*pages[:3], 6, 7], length - 53, fork=pages[3])])
    return whole, np.concatenate(pieces), np.delete(forked, [53, 54], 0)


def compute(case, folder):
    """The target in `folder`, and its logits in `three_ways`."""

    def on_rank(group=None):
        with PortableRope():
            target = load_target(str(folder), threads=2, kernels=case.kernels, group=group)
        assert target.invariant, target.warning
        return target, three_ways(target.runner)

    return on_rank() if case.ranks == 1 else in_two_ranks(on_rank)[0]


def digest(logits):
    return hashlib.sha256(np.ascontiguousarray(logits, "<f4")).hexdigest()[:24]


def record(case):
    with tempfile.TemporaryDirectory() as folder:
        write_checkpoint(case, make_weights(case.model), Path(folder))
        target, logits = compute(case, folder)
    (digested,) = set(map(digest, logits))
    return {"fingerprint": target.fingerprint, "logits": digested}


if __name__ == "__main__":
    lines = [f'  "{case}": {json.dumps(record(case))}' for case in cases()]
    print("{", ",\n".join(lines), "}", sep="\n")
