"""Echo and lists of prompts. The scripted engine gives the n-th token of a request the logprob -n/8."""

import asyncio
from dataclasses import replace

import pytest

from foredraft.cluster import limits
from foredraft.cluster.api.chat import Chat
from foredraft.cluster.api.query import Progress, Resume
from foredraft.decoding.errors import InvalidRequestError
from foredraft.decoding.output import Origin
from support import vocabularies
from support.scripted_engine import answer_of, query, scripted_service

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # All that the client says about /v1/completions.

SCORE = {"model": "tiny", "echo": True, "logprobs": 1}


def test_an_echo_has_an_entry_for_every_token_up_to_the_end_token(front):
    (choice,) = front("z").client.completions.create(**SCORE, prompt="x✓<|start|>y").choices
    assert choice.text == "x✓<|start|>yz"
    assert choice.logprobs.tokens == [
        "x",
        "bytes:\\xe2",
        "bytes:\\x9c",
        "bytes:\\x93",
        "<|start|>",
        "y",
        "z",
        "<|end|>",
    ]
    assert choice.logprobs.token_logprobs == [None, -1 / 8, -2 / 8, -3 / 8, -4 / 8, -5 / 8, -1 / 8, -2 / 8]
    assert choice.logprobs.top_logprobs[:2] == [None, {"bytes:\\xe2": -1 / 8}]
    assert choice.logprobs.text_offset == [0, 1, 1, 1, 2, 11, 12, 13]


def test_what_the_tokenizer_adds_has_no_width(front):
    create = front([2], tokenizer=vocabularies.sentencepiece()).client.completions.create
    (choice,) = create(**SCORE, prompt="ab a", max_tokens=0).choices
    assert (choice.text, choice.logprobs.tokens) == ("ab a", ["<s>", " ab", " a"])
    assert choice.logprobs.text_offset == [0, 0, 2]


@pytest.mark.parametrize(("prompt", "logprobs", "submitted"), [("xyz", 0, 1), ("x", 0, 0), ("xyz", None, 0)])
def test_with_no_tokens_to_generate_only_the_scoring_runs(front, prompt, logprobs, submitted):
    server = front()
    reply = server.client.completions.create(**SCORE | {"logprobs": logprobs}, prompt=prompt, max_tokens=0, n=2)
    assert [(choice.text, choice.finish_reason) for choice in reply.choices] == [(prompt, "length")] * 2
    assert reply.choices[1].logprobs is None if logprobs is None else reply.choices[1].logprobs.tokens == list(prompt)
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (len(prompt), 0)
    assert [bool(request.claim) for request in server.engine.requests] == [True] * submitted


def test_a_streamed_echo_adds_up_to_the_whole_one(front):
    create, options = front("z").client.completions.create, SCORE | {"prompt": ["xy" * 300, "y"]}
    events = [event.choices[0] for event in create(**options, stream=True)]
    for choice in create(**options).choices:
        parts = [part for part in events if part.index == choice.index]
        assert "".join(part.text for part in parts) == choice.text
        for name, whole in choice.logprobs:
            assert [each for part in parts for each in getattr(part.logprobs, name)] == whole
    assert max(len(part.logprobs.tokens) for part in events) < 300


def test_each_prompt_of_a_list_is_asked_as_it_would_be_alone(front):
    server = front(lambda request: [request.prompt[-1]] * (1 + request.choice) + [0, 1])
    ids = server.tokenizer.encode("xyz")
    reply = server.client.completions.create(model="tiny", prompt=["q", ids], n=2, echo=True)
    assert [(choice.index, choice.text) for choice in reply.choices] == list(enumerate(["qq", "qqq", "xyzz", "xyzzz"]))
    assert [(each.sampling.seed, each.choice) for each in server.engine.requests] == [
        (reply.seed, c % 2) for c in range(4)
    ]
    assert reply.usage.prompt_tokens == 4


@pytest.mark.parametrize(
    ("fields", "told"),
    [
        ({"prompt": ["x"] * 129}, "129 prompts"),
        ({"prompt": ["x"] * 65, "n": 2}, "130 choices"),
        ({"prompt": ["x" * (limits.MAX_PROMPT_CHARS // 2 + 1)] * 2}, "list of prompts has 4194306 characters"),
        ({"prompt": ["x", ""]}, "at index 1 of the prompts, the prompt is empty"),
        (
            {"prompt": [[5] * 2000] * 8, "n": 2, "echo": True, "logprobs": 20, "max_tokens": 0},
            "echo has 671664 logprobs",
        ),
        ({"prompt": "x", "max_tokens": 0}, "max_tokens"),
    ],
)
def test_limits_hold_for_the_whole_list(front, fields, told):
    server = front()
    response = server.http.post("/v1/completions", json=fields)
    assert (response.status_code, server.engine.requests) == (400, []) and told in response.text


def test_a_resumed_choice_does_not_get_its_echo_again():
    service, asked = scripted_service(vocabularies.byte_level(), "zzz"), query("xy", n=2, seed=1, echo=True, logprobs=0)

    async def resume():
        async with service.open(asked) as reply:
            begun = {0: Progress(tuple(service.tokenizer.encode("z")), (Origin.ALONE,))}
            resume = Resume(reply.fingerprint, reply.request_digest, begun)
        return await answer_of(service, replace(asked, resume=resume))

    assert [(chunk.text, chunk.echo and chunk.echo.text) for chunk in asyncio.run(resume())] == [
        ("zz", None),
        ("zzz", "xy"),
    ]


def test_a_failure_while_scoring_leaves_nothing_running(front):
    server = front(sizes=(1,))
    server.engine.failure = InvalidRequestError("no")
    assert server.http.post("/v1/completions", json=SCORE | {"prompt": ["xyz", "zyx"]}).status_code == 400
    assert (len(server.engine.cancelled), server.engine.live) == (2, set())


@pytest.mark.parametrize(
    ("asked", "told"),
    [
        (query("x", more_prompts=["y"], receipt=True), "receipt"),
        (query("x", more_prompts=["y"], resume=Resume("", "", {})), "resume"),
        (query("x", echo=True, max_tokens=0, receipt=True), "receipt"),
        (query(Chat([{"role": "user", "content": "x"}]), echo=True), "echo"),
        (query(Chat([{"role": "user", "content": "x"}]), more_prompts=["y"]), "chat"),
    ],
)
def test_what_cannot_go_together_is_refused(asked, told):
    with pytest.raises(InvalidRequestError, match=told):
        asyncio.run(answer_of(scripted_service(vocabularies.byte_level(), "z"), asked))
