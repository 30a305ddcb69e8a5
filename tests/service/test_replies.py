"""The text and the counts of a reply, however the engine groups its tokens."""

import asyncio
from contextlib import aclosing

import pytest
from hypothesis import given
from hypothesis import strategies as st

from foredraft.cluster import limits
from foredraft.cluster.api.chat import Chat
from foredraft.cluster.api.choice import Choice
from foredraft.cluster.api.query import Query, Regex
from foredraft.decoding.errors import GenerationError, InvalidRequestError, OverloadedError
from foredraft.decoding.output import Delta, Finish, Origin, Stats, Token
from foredraft.decoding.request import Guarantee, Rejection, Request, Speculation, TopK
from support import vocabularies
from support.scripted_engine import answer_of, query, scripted_service

TOKENIZER = vocabularies.byte_level()
EOS = 1
SIZES = [(1,), (2,), (3,), (4,), (1, 5), (64,)]


def letters(text):
    """One token for each character."""
    return [token for character in text for token in TOKENIZER.encode(character)]


def collect(service, prompt="go", **options):
    return asyncio.run(answer_of(service, query(prompt, **options)))


def outcome(script, sizes, tokenizer=TOKENIZER, **options):
    service = scripted_service(tokenizer, script, sizes)
    (whole,) = collect(service, logprobs=1, **options)
    count = whole.summary.completion_tokens
    assert list(whole.token_ids) == [entry.token_id for entry in whole.logprobs] == script[:count]
    assert whole.summary.accepted_tokens == whole.origins.count(Origin.ACCEPTED)
    assert not service.engine.live
    return whole.text, count, whole.summary.finish


@pytest.mark.parametrize("sizes", SIZES)
@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, ("abcdabcd", 9, Finish.STOP)),
        ({"stop": ["d", "bc"]}, ("a", 3, Finish.STOP)),
        ({"stop": ["c", "abc"]}, ("", 3, Finish.STOP)),
        ({"stop": ["abcdx"]}, ("abcdabcd", 9, Finish.STOP)),
        ({"stop": ["cd"], "max_tokens": 4}, ("ab", 4, Finish.STOP)),
        ({"stop": ["cd"], "max_tokens": 3}, ("abc", 3, Finish.LENGTH)),
        ({"stop": ["bc"], "min_tokens": 2}, ("a", 3, Finish.STOP)),
        ({"stop": ["bc"], "min_tokens": 3}, ("abcda", 7, Finish.STOP)),
        ({"stop_token_ids": letters("c")}, ("ab", 3, Finish.STOP)),
        ({"stop_token_ids": letters("c"), "stop": ["bc"]}, ("ab", 3, Finish.STOP)),
        ({"ignore_eos": True, "max_tokens": 10}, ("abcdabcdx", 10, Finish.LENGTH)),
    ],
)
def test_how_a_reply_ends(sizes, options, expected):
    assert outcome([*letters("abcdabcd"), EOS, *letters("xyz")], sizes, **options) == expected


@pytest.mark.parametrize("sizes", [(1,), (3,), (64,)])
@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"stop": ["<|start|>"]}, ("ab", 3, Finish.STOP)),
        ({"stop": ["b<|start|>c"]}, ("a", 4, Finish.STOP)),
        ({"stop": ["<|start|>e"]}, ("abcd", 7, Finish.STOP)),
        ({"stop": ["<|start|>x"]}, ("abcde", 8, Finish.STOP)),
        ({"stop": ["<|start|>x"], "max_tokens": 3}, ("ab", 3, Finish.LENGTH)),
        ({"stop": ["<|start|>"], "min_tokens": 3}, ("abcd", 6, Finish.STOP)),
        ({"stop": ["<|end|>"], "ignore_eos": True, "max_tokens": 9}, ("abcde", 8, Finish.STOP)),
    ],
)
def test_a_special_token_in_a_stop_string_matches_that_token(sizes, options, expected):
    assert outcome([*TOKENIZER.encode("ab<|start|>cd<|start|>e"), EOS, *letters("xyz")], sizes, **options) == expected


@pytest.mark.parametrize("other", ["zz<|start|>", "a<|start|>z"])
def test_a_stop_string_with_a_special_token_hides_no_other(other):
    assert outcome([*TOKENIZER.encode("xa<|start|>b c"), EOS], (3,), stop=["ab", other]) == ("x", 4, Finish.STOP)


def test_a_special_token_in_a_stop_string_matches_its_spelling_too():
    assert outcome([*letters("ab<|start|>c"), EOS], (3,), stop=["<|start|>"]) == ("ab", 11, Finish.STOP)


@pytest.mark.parametrize("position", range(6))
@pytest.mark.parametrize("eos", [EOS, 70, 71])
def test_every_eos_ends_it_at_every_position_of_a_window(position, eos):
    tokenizer = vocabularies.byte_level(config={"eos_token_id": 70}, generation={"eos_token_id": [71]})
    script = [*letters("x" * position), eos, *letters("yyyyyy")]
    assert outcome(script, (4,), tokenizer) == ("x" * position, position + 1, Finish.STOP)


@given(
    words=st.lists(st.sampled_from(["the", " the", "t", "h", "e", " ", "🙂", "é"]), min_size=1, max_size=12),
    stops=st.lists(st.text("the 🙂é", min_size=1, max_size=4), max_size=4),
    sizes=st.lists(st.integers(1, 6), min_size=1, max_size=4),
    max_tokens=st.integers(1, 30),
)
def test_it_equals_decoding_each_prefix_and_searching_it(words, stops, sizes, max_tokens):
    script = [*(token for word in words for token in TOKENIZER.encode(word)), EOS]
    for count in range(1, min(max_tokens, len(script)) + 1):
        text = TOKENIZER.decode(script[:count])
        finish = Finish.STOP if count == len(script) else Finish.LENGTH
        if starts := [text.index(stop) for stop in stops if stop in text]:
            text, finish = text[: min(starts)], Finish.STOP
            break
    assert outcome(script, sizes, stop=stops, max_tokens=max_tokens) == (text, count, finish)


def test_text_is_held_only_while_it_may_be_a_stop():
    async def run():
        service = scripted_service(TOKENIZER, letters("xabyabc"), sizes=(1,))
        async with service.open(Query("go", stop=["abc"])) as reply:
            return [chunk.text async for chunk in reply.chunks()]

    assert asyncio.run(run()) == ["x", "", "", "aby", "", "", ""]


@pytest.mark.parametrize(
    ("prompt", "options", "text"),
    [
        ("a", {}, " ab b"),
        ([1], {}, "ab b"),
        (Chat([{"role": "user", "content": "a"}]), {}, "ab b"),
        (Chat([{"role": "user", "content": "a"}]), {"constraint": Regex(" ab b")}, " ab b"),
    ],
)
def test_sentencepieces_first_space_is_kept_where_it_is_text(prompt, options, text):
    tokenizer = vocabularies.sentencepiece()
    service = scripted_service(tokenizer, [*tokenizer.encode("ab b")[1:], 2])
    assert collect(service, prompt, **options)[0].text == text


def test_a_stop_cancels_its_own_choice_only():
    service = scripted_service(TOKENIZER, lambda request: letters(["abcdef", "a.cdef"][request.choice]), sizes=(2,))
    assert [chunk.text for chunk in collect(service, n=2, stop=["."], max_tokens=6)] == ["abcdef", "a"]
    assert service.engine.cancelled == [service.engine.requests[1].id]


def test_nothing_runs_before_it_is_read_or_after_it_is_closed():
    service = scripted_service(TOKENIZER, letters("a"))

    async def run():
        async with service.open(Query("go", n=3)) as reply, aclosing(reply.chunks()) as chunks:
            assert not service.engine.requests
            await anext(chunks)
            assert len(service.engine.live) == 3
        assert not service.engine.live

    asyncio.run(run())


def test_a_failure_reaches_the_caller():
    service = scripted_service(TOKENIZER, letters("a"))
    service.engine.failure = GenerationError("the target died")
    with pytest.raises(GenerationError):
        collect(service)


@pytest.mark.parametrize(
    ("speculation", "invariant", "guarantee"),
    [
        (Speculation(), True, Guarantee.SAME_TOKENS),
        (Speculation(), False, Guarantee.SAME_DISTRIBUTION),
        (Speculation(rule=TopK(2)), True, Guarantee.APPROXIMATE),
    ],
)
def test_the_guarantee_follows_the_rule_and_the_target(speculation, invariant, guarantee):
    service = scripted_service(TOKENIZER, "hi")
    service.engine.info.invariant = invariant
    assert collect(service, speculation=speculation)[0].summary.guarantee is guarantee


@pytest.mark.parametrize(("speculation", "unproposed"), [(Speculation(), 0), (Speculation(rule=Rejection()), 4)])
def test_counts_come_from_the_origins(speculation, unproposed):
    origins = [Origin.ACCEPTED] + [Origin.RELAXED] * 2 + [Origin.CORRECTED] * 3 + [Origin.ALONE] * 4
    choice = Choice(Query("go"), Request("r", (5,), 10, speculation=speculation), TOKENIZER, Guarantee.APPROXIMATE)
    summary = choice.take(Delta("r", tuple(Token(70, origin) for origin in origins), Stats(), Finish.LENGTH)).summary
    assert (summary.accepted_tokens, summary.relaxed_tokens, summary.unproposed_tokens) == (3, 2, unproposed)


def test_a_reply_with_too_many_logprobs_is_refused_before_it_is_generated():
    service = scripted_service(TOKENIZER, letters("a"), context_length=4096)
    with pytest.raises(InvalidRequestError, match=f"the limit is {limits.MAX_REPLY_LOGPROBS}"):
        collect(service, n=128, max_tokens=2000, logprobs=20, ignore_eos=True)
    assert not service.engine.requests


def test_a_reply_that_may_end_sooner_is_refused_only_at_the_limit(monkeypatch):
    monkeypatch.setattr(limits, "MAX_REPLY_LOGPROBS", 30)
    assert collect(scripted_service(TOKENIZER, "a" * 9), logprobs=2)
    service = scripted_service(TOKENIZER, "a" * 10)
    with pytest.raises(InvalidRequestError, match="the limit is 30"):
        collect(service, logprobs=2)
    assert not service.engine.live


def test_calls_to_tokenize_are_bounded():
    async def run():
        service = scripted_service(TOKENIZER, [1])
        calls = [service.tokenize("a") for _ in range(limits.MAX_OPEN_TOKENIZE_CALLS + 1)]
        *answers, refusal = await asyncio.gather(*calls, return_exceptions=True)
        assert answers == [await service.tokenize("a")] * len(answers) and isinstance(refusal, OverloadedError)

    asyncio.run(run())
