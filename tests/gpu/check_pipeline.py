"""The last stage of `make test-gpu`, which a card runs at full size."""

from dataclasses import replace

import gpu_pipeline
import pytest
from rig import ON_CARD

from foredraft.decoding.output import Stats

pytestmark = pytest.mark.skipif(ON_CARD, reason="make test-gpu runs it at full size")


def test_both_loops_write_one_text_at_the_imposed_acceptance(monkeypatch, capsys):
    monkeypatch.delenv("FOREDRAFT_INTERPRET_GPU")  # The CPU's kernels, as the interpreter would take minutes.
    sizes = ["--context=8", "--tokens=100", "--prompts=3", "--windows=3"]
    gpu_pipeline.main(["--device=cpu", "--target=tiny", "--drafter=tiny", *sizes, "--chances", "0.5", "0.25"])
    output = capsys.readouterr().out
    rows = [line.strip("| ").split(" | ") for line in output.splitlines() if line.startswith("| ")][1:]
    kept = {side: int(share.rstrip("%")) for side, *_, share, _ready in rows}
    assert list(kept) == ["off", "serial, 3", "pipelined, 3", "default"] and "texts were identical" in output
    # Left alone, this drafter is the target's twin, and nearly all of its proposals would be kept.
    assert kept["off"] == 0 and 40 <= kept["serial, 3"] <= 60 and 35 <= kept["pipelined, 3"] <= 65


def test_another_text_and_a_drafter_that_never_helps_are_faults():
    reply = gpu_pipeline.Reply([1, 2], seconds=1, timed_tokens=1, stats=Stats(), judged=1, kept=1)
    replies = {
        "off": [reply, replace(reply, kept=0)],
        "serial, 2": [replace(reply, tokens=[1, 3]), reply],
        "pipelined, 2": [reply, replace(reply, kept=0)],
    }
    assert list(gpu_pipeline.faults(replies)) == [
        "serial, 2: the text for prompt 0 differs from that of mode off",
        "pipelined, 2: no proposal was kept",
    ]
