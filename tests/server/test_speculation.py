"""Speculation through the real server, on the tiny pair."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import pytest
from openai import OpenAI

from foredraft.client import InvalidRequestError

PROMPT = "the small model guesses"
LONG = {"max_tokens": 60, "ignore_eos": True, "seed": 3}
SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 8},
        "count": {"type": "integer", "minimum": 0, "maximum": 99},
        "tags": {"type": "array", "items": {"enum": ["a", "b"]}, "maxItems": 2},
    },
    "required": ["name", "count", "tags"],
    "additionalProperties": False,
}


def in_parallel(function, arguments):
    with ThreadPoolExecutor(8) as pool:
        return list(pool.map(function, arguments))


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 0},
        {"temperature": 0.7, "top_p": 0.8},
        {"top_k": 5, "min_p": 0.2},
        {"temperature": 0, "repetition_penalty": 1.5},
        {"presence_penalty": 1.5, "frequency_penalty": 1},
        {"logit_bias": {70: 5, 71: 5}},
        {"logit_bias": {1: 100}, "min_tokens": 21, "ignore_eos": False},
        {"logit_bias": {70: 4}, "stop_token_ids": [70], "min_tokens": 15},
        {"stop": ["e", "a"], "min_tokens": 15},
        {"logprobs": 3},
        {"n": 3},
        {"regex": "[a-z ]{40}[0-9]{10}", "ignore_eos": False},
    ],
    ids=str,
)
def test_every_option_gives_the_same_reply_with_and_without_the_drafter(server, options):
    def reply(mode):
        return server.client.generate(PROMPT, **LONG | options, mode=mode).choices

    alone, *drafted = in_parallel(reply, ["off", "serial", "pipelined", "auto"])
    for choices in drafted:
        for ours, theirs in zip(choices, alone, strict=True):
            assert (ours.token_ids, ours.text, ours.logprobs) == (theirs.token_ids, theirs.text, theirs.logprobs)
            assert (ours.finish_reason, ours.guarantee) == (theirs.finish_reason, "SAME_TOKENS")
    assert all(choices[0].speculation.accepted_tokens > 0 for choices in drafted[:2])
    assert len({choice.text for choice in alone}) == options.get("n", 1)
    assert re.fullmatch(options.get("regex", "(?s).*"), alone[0].text)


def test_fifty_seeds_under_a_schema_all_validate(server):
    def replies(mode):
        return in_parallel(
            lambda seed: server.client.generate(PROMPT, json_schema=SCHEMA, seed=seed, mode=mode), range(50)
        )

    drafted = replies("pipelined")
    for reply in drafted:
        jsonschema.validate(json.loads(reply.text), SCHEMA)
    assert [reply.token_ids for reply in drafted] == [reply.token_ids for reply in replies("off")]
    assert sum(reply.speculation.accepted_tokens for reply in drafted) > 0
    # Only in the serial mode does the target wait for its windows, so that the machine's load has no say.
    serial = replies("serial")
    assert [reply.token_ids for reply in serial] == [reply.token_ids for reply in drafted]
    assert sum(reply.speculation.accepted_tokens for reply in serial) > 0.5 * sum(len(r.token_ids) for r in serial)


@pytest.mark.parametrize(
    ("rule", "guarantee"),
    [
        ({"rule": "rejection"}, "SAME_DISTRIBUTION"),
        ({"rule": "top_k", "k": 3}, "APPROXIMATE"),
        ({"rule": "margin", "delta": 1.0}, "APPROXIMATE"),
    ],
    ids=str,
)
def test_each_rule_says_what_it_did_and_pipelining_changes_nothing(server, rule, guarantee):
    serial, pipelined = (server.client.generate(PROMPT, **LONG, **rule, mode=mode) for mode in ("serial", "pipelined"))
    assert serial.token_ids == pipelined.token_ids != server.client.generate(PROMPT, **LONG).token_ids
    assert (serial.guarantee, serial.speculation.unproposed_tokens) == (guarantee, 0)
    assert serial.speculation.relaxed_tokens == serial.origins.count("relaxed") > 0


def test_a_prediction_is_drafted_from_on_both_fronts(server, tiny_target):
    # Letters that no token joins, so that the text tokenises as it was generated.
    options = {"regex": "[A-Z]{80}", "seed": 1, "mode": "serial", "max_draft_tokens": 12}
    plain = server.client.generate(PROMPT, **options)
    predicted = server.client.generate(PROMPT, **options, prediction=plain.text)
    assert predicted.token_ids == plain.token_ids
    assert predicted.speculation.target_passes < 0.6 * plain.speculation.target_passes

    with OpenAI(base_url=f"{server.http_url}/v1", api_key="unused") as http:
        extra = {
            "prediction": {"type": "content", "content": plain.text},
            "response_format": {"type": "regex", "regex": options["regex"]},
            "speculation": {"mode": "serial", "max_draft_tokens": 12},
        }
        reply = http.completions.create(model=tiny_target, prompt=PROMPT, seed=1, extra_body=extra)
    assert reply.choices[0].text == plain.text
    assert reply.speculation["target_passes"] < 0.6 * plain.speculation.target_passes


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"mode": "off"}, "prediction needs drafts"),
        ({"rule": "rejection"}, "prediction needs the exact rule"),
        ({"prediction": "X" * 600}, "prediction has more tokens than the context"),
    ],
)
def test_a_prediction_that_cannot_be_honoured_is_refused(server, options, cause):
    with pytest.raises(InvalidRequestError, match=cause):
        server.client.generate(PROMPT, **{"prediction": "the"} | options)


def test_the_prefix_cache_changes_no_token_and_respects_the_salt(server):
    prompt = list(range(2, 102))
    replies = [server.client.generate(prompt, **LONG, cache_salt=salt) for salt in ("one", "one", "other")]
    assert [reply.usage.cached_tokens for reply in replies] == [0, 96, 0]
    assert replies[0].token_ids == replies[1].token_ids == replies[2].token_ids


def test_a_client_that_stops_reading_holds_nobody_up(server):
    stream = server.client.stream(PROMPT, max_tokens=480, ignore_eos=True, logprobs=20, n=4)
    first = next(stream)
    assert server.client.generate(PROMPT, **LONG).finish_reason == "length"
    server.wait_for_load(running=0, target_pages_used=0, drafter_pages_used=0)
    assert sum(len(reply.token_ids) for reply in [first, *stream]) == 4 * 480
