"""Load a tiny random model of every causal architecture in transformers, and count those served rightly, and wrongly.

Each is saved, loaded as a server loads its target, and compared with the model that was saved: see
tests/support/architectures.py. Each has a process of its own, with bounded memory and time. The exit status is 1 if
any is wrong.

PYTHONPATH=tests python benchmarks/architectures.py [--multimodal] [MODEL_TYPE ...]
"""

import argparse
import multiprocessing
import resource
import sys
import tempfile
import warnings
from collections import defaultdict
from multiprocessing.connection import Connection

import numpy as np
import transformers
from transformers.models.auto import modeling_auto

from foredraft.decoding.errors import StartupError, first_line
from foredraft.models.loading import load_target
from foredraft.text.hub import fetch_pair
from support import architectures, tiny

TOLERANCE = 2e-3  # Of the logits' standard deviation.
SECONDS, BYTES = 300, 8 * 2**30
FAMILY, GENERIC = "right, by a family", "right, on transformers' layers"
BY_CONFIG, AT_LOAD = "refused from config.json", "refused at load"
WRONG, UNBUILT = "WRONG", "no tiny config builds it"


def judge(model_type: str, folder: str, pipe: Connection) -> tuple[str, str]:
    """The outcome and its detail. Before each step, it sends down `pipe` what a death in that step would mean."""
    pipe.send((UNBUILT, "it ran out of memory or time"))
    try:
        model = architectures.model(model_type)
        expected = architectures.stock_logits(model)
        if expected.shape[0] != len(architectures.TOKENS) or not np.isfinite(expected).all() or not expected.std():
            return UNBUILT, "its own logits are of no use"
        tiny.save(model, folder)
    except Exception as error:
        return UNBUILT, f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"

    pipe.send((WRONG, "its process died or hung"))
    refused = BY_CONFIG
    try:
        fetch_pair(folder, None)
        refused = AT_LOAD
        runner = load_target(folder).runner
    except StartupError as error:
        return refused, str(error).replace(folder, "it").rpartition("transformers' layers: ")[2]
    try:
        gap = architectures.error(runner, expected)
    except Exception as error:
        return WRONG, f"it loaded, and then raised {first_line(error)}"
    right = GENERIC if runner.kernels == "transformers" else FAMILY
    return right if gap <= TOLERANCE else WRONG, f"{gap:.0e}"


def judge_apart(model_type: str) -> tuple[str, str]:
    def work(folder: str) -> None:
        resource.setrlimit(resource.RLIMIT_DATA, (BYTES, BYTES))
        theirs.send(judge(model_type, folder, theirs))

    ours, theirs = multiprocessing.Pipe()
    with tempfile.TemporaryDirectory() as folder:
        process = multiprocessing.get_context("fork").Process(target=work, args=(folder,))
        process.start()
        process.join(SECONDS)
        process.kill()
    outcome = ours.recv()
    while ours.poll():
        outcome = ours.recv()
    return outcome


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model_types", nargs="*")
    parser.add_argument("--multimodal", action="store_true", help="the models of images and text, for their text part")
    arguments = parser.parse_args()
    model_types = set(modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
    if arguments.multimodal:
        model_types = set(modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES) - model_types
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    warnings.simplefilter("ignore")

    found = defaultdict(list)
    for model_type in arguments.model_types or sorted(model_types):
        outcome, detail = judge_apart(model_type)
        found[outcome].append(model_type)
        print(f"{model_type:28} {outcome}: {detail}", flush=True)
    print(f"\ntransformers {transformers.__version__}")
    for outcome in (FAMILY, GENERIC, BY_CONFIG, AT_LOAD, WRONG, UNBUILT):
        print(f"{len(found[outcome]):4} {outcome}: {' '.join(found[outcome])}")
    sys.exit(bool(found[WRONG]))


if __name__ == "__main__":
    main()
