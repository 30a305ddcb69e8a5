"""Models that must give the same fingerprint, logits and seeded text on every CPU, over their whole context.

    python -m support.every_cpu            compares this CPU with compatibility/every_cpu.json
    python -m support.every_cpu --record   adds the cases that the file lacks

It imports no Ray and no pytest, so that it can run under an emulator.
"""

import json
import sys
import tempfile
from contextlib import nullcontext
from pathlib import Path

from foredraft.decoding.batch import pages_for, whole_text
from foredraft.decoding.request import Request, Sampling
from foredraft.models.loading import load_target
from foredraft.models.runner import forward
from foredraft.models.sampling.sampler import Sampler
from support import pins

FILE = Path(__file__).parents[1] / "compatibility" / "every_cpu.json"
CONTEXT = 512
TOKENS = [(101 * position + 7) % pins.VOCAB_SIZE for position in range(CONTEXT)]
COMMON = pins.GROUPED | {"max_position_embeddings": CONTEXT, "vocab_size": pins.VOCAB_SIZE, "pad_token_id": None}
EXPERTS = {"num_local_experts": 8, "num_experts_per_tok": 3, "intermediate_size": 32}
LLAMA = {"model_type": "llama", "rope_parameters": pins.LLAMA3_ROPE}
YARN = pins.SCALED_ROPE | {"rope_type": "yarn", "factor": 16.0}
GPT_OSS = EXPERTS | {"model_type": "gpt_oss", "sliding_window": 9, "rope_parameters": YARN}
DELTA_NET = {
    **{"model_type": "qwen3_5_moe_text", "layer_types": ["linear_attention", "full_attention"]},
    **{"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 16, "linear_value_head_dim": 24},
    **{"num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 32, "shared_expert_intermediate_size": 40},
}
MAMBA = EXPERTS | {
    **{"model_type": "granitemoehybrid", "layer_types": ["mamba", "attention"], "shared_intermediate_size": 72},
    **{"mamba_n_heads": 8, "mamba_d_state": 24, "mamba_chunk_size": 16},
}
# Each has a config, and options of `load_target`.
CASES = {
    "0.1.0's": (LLAMA, {}),
    "0.1.0's, bfloat16 kernels": (LLAMA, {"dtype": "bfloat16", "kernels": "bfloat16"}),
    "quantised": (LLAMA, {"quantization": "int4"}),
    "experts": (GPT_OSS, {"dtype": "float16"}),
    "Mamba2 hybrid, bfloat16 kernels": (MAMBA, {"dtype": "bfloat16", "kernels": "bfloat16"}),
    "Gated DeltaNet hybrid, quantised": (DELTA_NET, {"quantization": "int8"}),
}


def load(case):
    """0.1.0's models leave RoPE to torch, so their tables are pinned here. The others are loaded as by any server."""
    config, options = CASES[case]
    with tempfile.TemporaryDirectory() as folder, pins.PortableRope() if case.startswith("0.1.0") else nullcontext():
        pins.write_files(COMMON | config, pins.hashed_weights(COMMON | config), Path(folder))
        return load_target(folder, threads=2, allow_fallback=False, **options)


def compute(case):
    target = load(case)
    target.runner.reserve(pages_for(CONTEXT))
    logits = forward(target.runner, [whole_text(TOKENS, CONTEXT)])
    found = {"fingerprint": target.fingerprint, "logits": pins.digest(logits), "picks": picks(logits)}
    return found, target.runner.kernels


def picks(logits):
    """A digest of each row's pick, under settings that take logarithms and exponentials."""
    tokens = []
    for sampling in (Sampling(seed=1), Sampling(seed=2, temperature=0.7, top_p=0.9, min_p=0.01)):
        sampler = Sampler(Request("pinned", tuple(TOKENS[:1]), CONTEXT, sampling))
        tokens += [sampler.process(row, TOKENS[: place + 1], ()).pick() for place, row in enumerate(logits)]
    return pins.digest(tokens)


def pinned():
    return json.loads(FILE.read_text())


def compare():
    """Prints a line for each case, and returns whether all are as pinned."""
    all_equal = True
    for case, expected in pinned().items():
        found, kernels = compute(case)
        different = [key for key in expected if found[key] != expected[key]]
        print(f"{case} ({kernels}): {'DIFFERENT ' + ', '.join(different) if different else 'equal'}", flush=True)
        all_equal &= not different
    return all_equal


def record():
    known = pinned() if FILE.exists() else {}
    FILE.write_text(json.dumps({case: known.get(case) or compute(case)[0] for case in CASES}, indent=2) + "\n")


if __name__ == "__main__":
    if "--record" in sys.argv:
        record()
    else:
        sys.exit(not compare())
