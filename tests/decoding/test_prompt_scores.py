"""Scoring a prompt in the scheduler."""

from dataclasses import replace

import pytest
import torch

from foredraft.cluster.api.scoring import scoring_request
from foredraft.decoding.request import Request
from support import toy
from support.simulator import Simulation, World

MODEL = toy.target()
ASKED = Request("asked", tuple(token * 7 % toy.VOCAB_SIZE for token in range(150)), 20, logprobs=2)


@pytest.mark.parametrize("pages", [16, 64])
def test_scores_are_those_of_one_pass_after_a_cache_hit_and_beside_drafted_requests(pages):
    simulation = Simulation(toy.ToyRunner(MODEL), toy.ToyRunner(toy.blurred(MODEL, 0.5)), World(target_pages=pages))
    simulation.run([ASKED])
    others = [replace(ASKED, id=f"other {n}", prompt=(n,) * 20, max_tokens=90) for n in range(2)]
    *_, scored = simulation.run([*others, scoring_request(ASKED)])
    assert scored.ids == list(ASKED.prompt[1:])
    for length, token in enumerate(scored.tokens, 1):
        expected = torch.tensor(MODEL(list(ASKED.prompt[:length]))).double().log_softmax(0)
        assert token.logprobs.chosen == pytest.approx(expected[token.id].item())
        assert [other for other, _ in token.logprobs.top] == expected.topk(2).indices.tolist()


def test_the_reply_finds_its_scored_prompt_in_the_cache():
    simulation = Simulation(toy.ToyRunner(MODEL))
    simulation.run([scoring_request(ASKED)])
    (written,) = simulation.run([ASKED])
    assert written.ids == toy.alone(MODEL, ASKED) and written.last.stats.cached_tokens == 144
