"""A trained DFlash2 drafter through the real server, for a target that is divided between two ranks."""

import pytest

from support.server import Server

PROMPT = list(range(100, 140))
LONG = {"max_tokens": 40, "ignore_eos": True, "seed": 5}


@pytest.fixture(scope="module")
def served(learnable_target, trained):
    with Server("--target", learnable_target, "--drafter", trained[True][1], "--tensor-parallel", 2) as running:
        yield running


@pytest.mark.parametrize("temperature", [0, 1])
def test_the_tokens_are_those_of_the_target_alone(served, temperature):
    alone, *drafted = (
        served.client.generate(PROMPT, **LONG, temperature=temperature, mode=mode, n=2).choices
        for mode in ("off", "serial", "pipelined", "auto")
    )
    for choices in drafted:
        assert [choice.token_ids for choice in choices] == [choice.token_ids for choice in alone]
        assert all(choice.guarantee == "SAME_TOKENS" and choice.usage.cached_tokens == 32 for choice in choices)
    # It was trained on greedy text, and a tiny target strays far from that at temperature 1.
    for choices in drafted[:2]:
        assert sum(choice.speculation.accepted_tokens for choice in choices) > (0 if temperature else 44)


@pytest.mark.parametrize("rule", [{"rule": "rejection"}, {"rule": "top_k", "k": 3}, {"rule": "margin", "delta": 1.0}])
def test_every_rule_gets_its_proposals(served, rule):
    speculation = served.client.generate(PROMPT, **LONG, **rule, temperature=0.2).speculation
    assert speculation.accepted_tokens > 0 and speculation.unproposed_tokens == 0


def test_killing_the_drafter_in_mid_stream_changes_no_token(served):
    options = [LONG | {"max_tokens": 200, "temperature": temperature} for temperature in (0, 1)]
    expected = [served.client.generate(PROMPT, **each, mode="off").token_ids for each in options]
    streams = [served.client.stream(PROMPT, **each, mode="serial") for each in options]
    replies = [[next(stream) for _ in range(3)] for stream in streams]
    with served.paused("TargetActor"):
        assert served.client.info().load.open_requests == 2
        served.actor("DrafterActor").kill()
    for received, stream, ids in zip(replies, streams, expected, strict=True):
        assert [token for reply in [*received, *stream] for token in reply.token_ids] == ids

    # Its successor starts with nothing, and the prompt's features come from the target's prefix cache.
    served.wait_for_load(drafter_restarts=1, drafter_ready=True)
    assert served.client.generate(PROMPT, **LONG, temperature=0, mode="serial").speculation.accepted_tokens > 22
