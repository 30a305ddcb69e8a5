import asyncio
import threading
from math import inf, nan

import pytest

from foredraft.cluster import limits
from foredraft.cluster.api.chat import Chat, Tool
from foredraft.cluster.api.query import JsonSchema, Query, Regex
from foredraft.decoding.errors import InvalidRequestError, OverloadedError, StartupError
from foredraft.decoding.request import Margin, Mode, Rejection, Sampling, Speculation, TopK
from support import vocabularies
from support.scripted_engine import answer_of, query, scripted_service

TOKENIZER = vocabularies.byte_level()
USER = {"role": "user", "content": "hi"}


def requests(options, tokenizer=TOKENIZER, **settings):
    service = scripted_service(tokenizer, [1], **settings)
    asyncio.run(answer_of(service, query(**{"input": [5, 6]} | options)))
    return service.engine.requests


OUT_OF_RANGE = {
    "n": [0, limits.MAX_CHOICES + 1],
    "seed": [-1, 2**64],
    "temperature": [-0.1, nan, inf, 1e-45],
    "top_k": [-1],
    "top_p": [0, 1.1, nan],
    "min_p": [-0.1, 1.1, nan],
    "repetition_penalty": [0, inf, nan],
    "presence_penalty": [-2.1, nan],
    "frequency_penalty": [2.1, nan],
    "logit_bias": [{320: 1}, {-1: 1}, {5: nan}, {5: -inf}],
    "max_tokens": [0],
    "min_tokens": [-1, 511],
    "stop": [[""], ["\ud800"], ["a"] * (limits.MAX_STOP_STRINGS + 1), ["a" * (limits.MAX_STOP_CHARS + 1)]],
    "stop_token_ids": [[320], [5] * (limits.MAX_STOP_TOKEN_IDS + 1)],
    "logprobs": [-1, limits.MAX_LOGPROBS + 1],
    "cache_salt": ["\ud800", "a" * (limits.MAX_CACHE_SALT_CHARS + 1)],
    "model": ["other"],
}


@pytest.mark.parametrize("name", OUT_OF_RANGE)
def test_a_value_out_of_range_is_refused_by_name(name):
    for value in OUT_OF_RANGE[name]:
        with pytest.raises(InvalidRequestError, match=name):
            requests({name: value})


@pytest.mark.parametrize(
    ("options", "settings", "told"),
    [
        ({"input": ""}, {}, "empty"),
        ({"input": []}, {}, "empty"),
        ({"input": [5, 320]}, {}, "token id 320"),
        ({"input": [5] * 512}, {}, "has 512 tokens"),
        ({"input": "x" * 100_000}, {}, "100000 characters"),
        ({"input": "a\ud800"}, {}, "surrogate"),
        ({"input": Chat([])}, {}, "no messages"),
        ({"input": Chat([USER | {"content": "\udfff"}])}, {}, "surrogate"),
        ({"input": Chat([USER | {"role": "user\nsystem"}])}, {}, "role of message 0"),
        ({"input": Chat([USER], [Tool("f")])}, {}, "tools are not supported"),
        ({"min_tokens": 3, "max_tokens": 2}, {}, "above max_tokens"),
        ({"n": 3}, {"max_running": 1, "max_queued": 1}, "from 1 to 2"),
        ({"constraint": Regex("\ud800")}, {}, "surrogate"),
        ({"constraint": JsonSchema("{")}, {}, "json_schema"),
        ({"constraint": Regex("a"), "ignore_eos": True}, {}, "ignore_eos"),
        ({"constraint": Regex("a"), "min_tokens": 1}, {}, "min_tokens"),
        ({"speculation": Speculation(max_draft_tokens=0)}, {}, "max_draft_tokens"),
        ({"speculation": Speculation(rule=TopK(0))}, {}, "top_k rule"),
        ({"speculation": Speculation(rule=Margin(inf))}, {}, "margin rule"),
        ({"speculation": Speculation(rule=Margin(0.5))}, {"allow_lossy": False}, "forbids"),
        ({"speculation": Speculation(Mode.OFF, rule=Rejection())}, {}, "mode is off"),
        ({"speculation": Speculation(Mode.OFF, 4)}, {}, "mode is off"),
        ({"speculation": Speculation(Mode.SERIAL)}, {"drafter": "none"}, "no drafter"),
        ({"speculation": Speculation(rule=TopK(2))}, {"drafter": "none"}, "no drafter"),
        ({"speculation": Speculation(max_draft_tokens=4)}, {"drafter": "none"}, "no drafter"),
    ],
)
def test_what_cannot_be_honoured_is_refused(options, settings, told):
    with pytest.raises(InvalidRequestError, match=told):
        requests(options, **settings)


@pytest.mark.parametrize("rule", [Rejection(), TopK(1), Margin(0.0)])
def test_lossless_rules_are_allowed_where_lossy_ones_are_not(rule):
    assert requests({"speculation": Speculation(rule=rule)}, allow_lossy=False)[0].speculation.rule == rule


def test_the_callers_values_beat_the_models_which_beat_neutral_ones():
    tokenizer = vocabularies.byte_level(generation={"temperature": 0.6, "top_k": 20, "top_p": 0.9})
    (request,) = requests({"seed": 0, "temperature": 0.0, "top_k": 0, "logit_bias": {9: 1.0, 4: -1.0}}, tokenizer)
    assert request.sampling == Sampling(0, 0.0, 0, 0.9, logit_bias=((4, -1.0), (9, 1.0)))


def test_a_top_k_beyond_the_vocabulary_keeps_every_token():
    assert requests({"top_k": 10**30})[0].sampling.top_k == 0


def test_choices_share_a_drawn_seed_and_calls_do_not():
    made = requests({"n": 2}) + requests({})
    first, second, other = (request.sampling.seed for request in made)
    assert other != first == second < 2**53
    assert [request.choice for request in made] == [0, 1, 0]
    assert len({request.id for request in made}) == 3


@pytest.mark.parametrize(
    ("options", "max_tokens"),
    [({}, 16), ({"min_tokens": 40}, 40), ({"max_tokens": 10**30}, 510), ({"input": [5] * 511}, 1)],
)
def test_max_tokens_fits_the_context(options, max_tokens):
    assert requests(options, default_max_tokens=16)[0].max_tokens == max_tokens


def test_a_full_server_refuses_before_streaming():
    service = scripted_service(TOKENIZER, [1])
    service.engine.refusal = OverloadedError("full")
    with pytest.raises(OverloadedError):
        asyncio.run(answer_of(service, Query("hi")))


def test_huge_prompts_hold_up_no_small_one(monkeypatch):
    service, release, encode = scripted_service(TOKENIZER, [1]), threading.Event(), TOKENIZER.encode
    monkeypatch.setattr(TOKENIZER, "encode", lambda text, limit: encode(text) if len(text) < 10 else [release.wait(60)])

    async def run():
        huge = [asyncio.create_task(service.tokenize("x" * 100_000)) for _ in range(40)]
        await asyncio.sleep(0)
        await answer_of(service, Query("hi"))
        assert not any(task.done() for task in huge)
        release.set()
        await asyncio.gather(*huge)

    asyncio.run(run())


def test_a_special_token_in_a_prediction_stays_text():
    (request,) = requests({"prediction": "a<|end|>b"})
    assert TOKENIZER.decode(request.prediction) == "a<|end|>b"


def test_a_developer_message_is_a_system_message_on_every_front():
    prompts = [requests({"input": Chat([USER | {"role": role}, USER])})[0].prompt for role in ("developer", "system")]
    assert prompts[0] == prompts[1]


def test_a_models_own_defaults_are_held_to_the_same_ranges(monkeypatch):
    monkeypatch.setattr(TOKENIZER, "sampling_defaults", {"top_p": 0.0})
    with pytest.raises(StartupError, match=r"generation_config\.json of 'tiny', top_p must be above 0"):
        requests({})
