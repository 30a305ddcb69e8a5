"""With random weights nothing is accepted, which would hide a slip by one position. These drafters are trained."""

from collections import Counter

import dflash.model
import pytest
import torch

from foredraft.decoding.request import Mode, Request, Sampling, Speculation
from support import blocks
from support.simulator import Simulation

PROMPTS = [(7, 80, 133, 21), (250, 3, 3, 99, 17, 64), tuple(range(100, 130))]


@pytest.mark.parametrize("second", [False, True], ids=["DFlash", "DFlash2"])
def test_accepted_lengths_equal_the_references_round_by_round(
    second, trained, learnable, learnable_target, monkeypatch
):
    monkeypatch.setattr(dflash.model, "_cuda_time", lambda: 0.0)
    # The reference has neither lookup nor a track record, and either can put another token first.
    monkeypatch.setattr("foredraft.decoding.drafter.calibration.Calibration.learn", lambda *_: None)
    drafter, name = trained[second]
    simulation = Simulation(
        blocks.tapped(learnable, name, learnable_target),
        blocks.load(name, learnable_target),
    )
    simulation.drafter.planner.make_sources = lambda request: []
    simulation.run()
    rounds = []
    for number, prompt in enumerate(PROMPTS):
        theirs = dflash.model.dflash_generate(drafter, learnable, torch.tensor([prompt]), 50, None, return_stats=True)
        request = Request(str(number), prompt, 50, Sampling(temperature=0), Speculation(Mode.SERIAL))
        (stream,) = simulation.run([request])
        assert stream.ids == theirs.output_ids[0, len(prompt) :].tolist()
        assert list(Counter(stream.times).values())[1:] == theirs.acceptance_lengths
        rounds += theirs.acceptance_lengths
    # A round also gives the target's own token.
    assert sum(rounds) / len(rounds) - 1 > 2 and len(set(rounds)) > 3, rounds
