"""The verdict of the last stage of `make test-gpu`. test_without_a_card.py runs that stage itself."""

from dataclasses import replace

import gpu_pipeline

from foredraft.decoding.output import Stats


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
