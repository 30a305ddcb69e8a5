"""How far a GGUF file's next-token distributions are from those of the same weights in float32: ours and llama.cpp's.

The text is prompts in Spec-Bench's format. It needs llama-cpp-python, whose LLAMA_CPP_LIB_PATH may name a native build.

python benchmarks/quantized_error.py MODEL.gguf PROMPTS.jsonl
"""

import argparse
import json
from pathlib import Path

import numpy as np
import torch

from foredraft.cluster.placement.hardware import usable_cores
from foredraft.decoding.batch import pages_for, whole_text
from foredraft.models.families.registry import build_program, read_config
from foredraft.models.loading import load_target
from foredraft.models.reference import Reference, load_transformers_model
from foredraft.models.runner import forward
from foredraft.models.weights.checkpoint import Checkpoint
from foredraft.text.tokenizer import Tokenizer

TEXTS, LENGTH = 8, 250


def pick_texts(model: str, prompts: Path) -> list[list[int]]:
    """The first tokens of long prompts, spread over the file."""
    tokenizer, lines = Tokenizer.load(model), prompts.read_text().splitlines()
    chats = (tokenizer.encode_chat([{"role": "user", "content": json.loads(line)["turns"][0]}]) for line in lines)
    long = [tokens[:LENGTH] for tokens in chats if len(tokens) >= LENGTH]
    return long[:: len(long) // TEXTS][:TEXTS]


def in_float32(model: str, texts: list[list[int]]) -> np.ndarray:
    checkpoint = Checkpoint(model)
    config, tensors = read_config(checkpoint), checkpoint.tensors(torch.float32)
    build_program(config, tensors)  # That reads the matrices which transformers is then given.
    stock = load_transformers_model(None, config, tensors, LENGTH, narrowing=0)
    return np.vstack([Reference.of(stock, text, torch.float32, "cpu", rounds=False).logits for text in texts])


def ours(model: str, texts: list[list[int]], kv_cache_dtype: str) -> np.ndarray:
    runner = load_target(model, threads=usable_cores(), kv_cache_dtype=kv_cache_dtype, allow_fallback=False).runner
    runner.reserve(pages_for(LENGTH))
    return np.vstack([forward(runner, [whole_text(text, LENGTH)]) for text in texts])


def peers(model: str, texts: list[list[int]]) -> np.ndarray:
    import llama_cpp

    threads = usable_cores()
    peer = llama_cpp.Llama(model, logits_all=True, n_threads=threads, n_threads_batch=threads, verbose=False)
    logits = []
    for text in texts:
        peer.reset()
        peer.eval(text)
        logits.append(peer.scores[:LENGTH].copy())
    return np.vstack(logits)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("prompts", type=Path)
    arguments = parser.parse_args()
    model, texts = arguments.model, pick_texts(arguments.model, arguments.prompts)
    exact = torch.from_numpy(in_float32(model, texts)).double().log_softmax(1)

    def report(side: str, logits: np.ndarray) -> None:
        found = torch.from_numpy(logits).double().log_softmax(1)
        divergences = (exact.exp() * (exact - found)).sum(1)
        same = (exact.argmax(1) == found.argmax(1)).double().mean()
        print(
            f"{side:26} KL mean {divergences.mean():.5f}, median {divergences.median():.5f}; same top token {same:.1%}"
        )

    print(f"{len(exact)} tokens")
    report("llama.cpp", peers(model, texts))
    report("Foredraft", ours(model, texts, "auto"))
    report("Foredraft, float32 cache", ours(model, texts, "float32"))


if __name__ == "__main__":
    main()
