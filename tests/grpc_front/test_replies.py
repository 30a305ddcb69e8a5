import asyncio
import subprocess
import sys
import threading
from contextlib import aclosing

import pytest

from foredraft.client import AsyncClient, DeadlineError, InvalidRequestError
from foredraft.client.request import generate_request
from foredraft.cluster.api.chat import Chat, Tool
from foredraft.cluster.api.query import JsonSchema, Query, Regex
from foredraft.cluster.grpc.messages import read_query
from foredraft.decoding.request import Exact, Margin, Mode, Rejection, Speculation, TopK
from support.scripted_engine import query
from support.server import wait_until

SAID = "the small model guesses 🙂 the next words"
CHAT = [{"role": "user", "content": "hello"}]


def translated(input, **options):
    return read_query(generate_request(input, options).SerializeToString())[1]


def test_every_option_reaches_the_query_unrounded():
    options = {
        "model": "tiny",
        "n": 3,
        "seed": 2**64 - 1,
        "temperature": 0.7,
        "top_k": 5,
        "top_p": 0.9,
        "min_p": 0.1,
        "repetition_penalty": 1.1,
        "presence_penalty": 0.2,
        "frequency_penalty": -0.3,
        "logit_bias": {7: -0.1},
        "max_tokens": 9,
        "min_tokens": 2,
        "stop": ("a", "b"),
        "stop_token_ids": (4,),
        "ignore_eos": True,
        "logprobs": 6,
        "cache_salt": "mine",
    }
    assert translated([1, 2], **options) == query((1, 2), **options)


def test_zero_differs_from_unset():
    assert translated("x") == Query("x")
    zeros = {"temperature": 0, "seed": 0, "top_k": 0, "logprobs": 0, "n": 0, "max_tokens": 0}
    assert translated("x", **zeros) == query("x", **zeros)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"mode": "off"}, Speculation(Mode.OFF, None, Exact())),
        ({"mode": "serial", "rule": "rejection"}, Speculation(Mode.SERIAL, None, Rejection())),
        ({"mode": "pipelined", "rule": "top_k", "k": 3}, Speculation(Mode.PIPELINED, None, TopK(3))),
        ({"max_draft_tokens": 4, "rule": "margin", "delta": 0.0}, Speculation(Mode.AUTO, 4, Margin(0.0))),
    ],
)
def test_speculation(options, expected):
    assert translated("x", **options).speculation == expected


def test_constraints():
    assert translated("x", json_schema={"type": "null"}).constraint == JsonSchema('{"type": "null"}')
    assert translated("x", regex="").constraint == Regex("")


def test_tools_take_the_shape_that_chat_templates_expect():
    tool = {"name": "add", "description": "Adds.", "parameters": {"type": "object"}}
    called = {"role": "assistant", "tool_calls": [{"id": "c1", "name": "add", "arguments": '{"a": 1}'}]}
    answered = {"role": "tool", "content": "2", "tool_call_id": "c1"}
    call = {"id": "c1", "type": "function", "function": {"name": "add", "arguments": {"a": 1}}}
    assert translated([called, answered], tools=[tool]).input == Chat(
        [{"role": "assistant", "content": "", "tool_calls": [call]}, answered], [Tool(**tool)]
    )


def test_a_stream_adds_up_to_the_whole_reply(front):
    whole = front.client.generate(CHAT, seed=0, logprobs=2)
    replies, front.engine.turns = [], threading.Semaphore(0)  # A front that is behind would join the messages.
    for reply in front.client.stream(CHAT, seed=0, logprobs=2):
        replies.append(reply)
        front.engine.turns.release()
    first, *middle, last = replies

    assert "".join(reply.text for reply in replies) == whole.text == SAID
    for field in ("token_ids", "origins", "logprobs"):
        assert [each for reply in replies for each in getattr(reply, field)] == getattr(whole, field)
    assert (first.seed, first.fingerprint) == (whole.seed, whole.fingerprint) == (0, "fp-scripted")
    assert middle and all(reply.seed is reply.finish_reason is reply.guarantee is None for reply in middle)
    assert (last.finish_reason, last.guarantee) == (whole.finish_reason, whole.guarantee) == ("stop", "SAME_TOKENS")
    assert (last.usage, last.speculation) == (whole.usage, whole.speculation)


def test_a_reply_reports_origins_logprobs_and_counts(front):
    reply = front.client.generate(CHAT, max_tokens=6, logprobs=2)

    assert reply.origins == ["accepted", "accepted", "corrected"] * 2
    assert [each.token_id for each in reply.logprobs] == reply.token_ids
    assert b"".join(each.piece for each in reply.logprobs).decode() == reply.text
    assert [each.logprob for each in reply.logprobs[1].top] == [-0.25, -1.25]
    assert reply.finish_reason == "length"
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (len(front.client.tokenize(CHAT)), 6)
    counts = reply.speculation
    assert (counts.target_passes, counts.drafted_tokens, counts.accepted_tokens) == (2, 6, 4)


def test_several_choices(front):
    front.engine.script = lambda request: [100 + request.choice]
    choices = front.client.generate("x", n=3, max_tokens=4).choices
    assert [(choice.index, choice.token_ids) for choice in choices] == [(i, [100 + i] * 4) for i in range(3)]

    replies = list(front.client.stream("x", n=3, max_tokens=4))
    assert sorted(reply.index for reply in replies if reply.seed is not None) == [0, 1, 2]
    assert sorted(reply.index for reply in replies if reply.finish_reason) == [0, 1, 2]


def test_a_lossy_rule_says_so(front):
    assert front.client.generate("x", rule="top_k", k=2).guarantee == "APPROXIMATE"
    assert front.client.generate("x", rule="rejection").guarantee == "SAME_DISTRIBUTION"


def test_closing_a_stream_cancels_it(front):
    front.engine.hangs = True
    stream = front.client.stream("x")
    next(stream)
    assert front.client.info().load.open_requests == 1
    stream.close()
    wait_until(lambda: front.engine.cancelled, "the request is cancelled")


def test_the_async_client(front):
    async def use():
        async with AsyncClient(front.address) as client:
            assert (await client.generate("x")).text == SAID
            assert "".join([reply.text async for reply in client.stream("x")]) == SAID
            assert await client.tokenize(CHAT) == front.client.tokenize(CHAT)
            assert (await client.info()).context_length == 512
            with pytest.raises(InvalidRequestError, match="temperature"):
                await anext(client.stream("x", temperature=-1))

            front.engine.hangs = True
            async with aclosing(client.stream("x")) as stream:
                await anext(stream)
            await asyncio.to_thread(wait_until, lambda: front.engine.cancelled, "the request is cancelled")
        async with AsyncClient(front.address, timeout=0.05) as client:
            with pytest.raises(DeadlineError):
                await client.generate("x")

    asyncio.run(use())


def test_the_client_imports_neither_torch_nor_ray():
    code = "import sys, foredraft.client; print({'torch', 'ray', 'transformers', 'numpy'} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
