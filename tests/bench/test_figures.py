import json
from types import SimpleNamespace

import pytest
from pytest import approx

from foredraft.decoding.errors import ForedraftError
from foredraft.tools.bench.comparison import Ratio, summarize
from foredraft.tools.bench.events import read_sample
from foredraft.tools.bench.figures import figures
from foredraft.tools.bench.records import Batch, Chunk, Round, Sample
from foredraft.tools.prompts import Prompt


def sample(*chunks, category="qa", **fields):
    chunks = [Chunk(*chunk) for chunk in chunks]
    tokens = sum(chunk.tokens for chunk in chunks)
    return Sample(category, 0, chunks=chunks, seconds=chunks[-1].seconds, tokens=tokens, **fields)


def batch(*samples, side="a", repeat=0):
    return Batch(side, Round(0, 1, repeat, (0,)), max(sample.seconds for sample in samples), list(samples))


def streamed(*events):
    lines = [(seconds, f"data: {json.dumps(event)}\r\n".encode()) for seconds, event in events]
    return read_sample(SimpleNamespace(prompt=Prompt("?"), seed=0), [(0, b": ping\n"), *lines])


def says(text, finish=None, **fields):
    return {"choices": [{"delta": {"content": text}, "finish_reason": finish}], **fields}


def test_rates_are_sums_over_sums():
    result = figures([batch(sample((1, 2), (2, 4), (3, 4))), batch(sample((3, 1), (9, 4))), batch(sample((8, 5)))])
    assert result.decoding_tokens_per_second == (8 + 4) / (2 + 6)
    assert result.overall_tokens_per_second == 20 / (3 + 9 + 8)
    assert (result.time_to_first_token_seconds, result.gap_p50_seconds, result.gap_p99_seconds) == approx((3, 1, 5.9))
    assert result.tokens_per_pass is result.acceptance is None


def test_an_event_for_each_token_measures_as_a_message_for_each_pass():
    counts = {"choices": [], "timings": {"predicted_n": 6, "draft_n": 4, "draft_n_accepted": 3}}
    tokens = [(seconds, says("x")) for seconds in (1, 1.0001, 2, 2.0001, 4)]
    theirs = streamed((0.1, says("")), *tokens, (4, says(None, "stop")), (5, counts))
    ours = sample((1, 2), (2, 2), (4, 2), target_passes=3, drafted_tokens=4, accepted_tokens=3)
    result = figures([batch(theirs)])
    assert result == figures([batch(ours)])
    assert (result.decoding_tokens_per_second, result.tokens_per_pass, result.acceptance) == (4 / 3, 2, 0.75)


def test_tokens_held_back_for_the_first_chunk_are_not_decoded_after_it():
    reply = streamed(
        (3, says("🦊", timings={"predicted_n": 3})), (5, says("ab", "length", usage={"completion_tokens": 5}))
    )
    assert figures([batch(reply)]).decoding_tokens_per_second == 1


@pytest.mark.parametrize(
    ("event", "cause"),
    [
        (says("a"), "ends with a finish_reason"),
        (says("a", "stop"), "no usage"),
        ({"error": {"message": "no slot"}}, "^no slot$"),
        ({"choices": 3}, "not a completion event"),
    ],
)
def test_a_reply_that_cannot_be_counted_is_a_failure(event, cause):
    with pytest.raises(ForedraftError, match=cause):
        streamed((1, event))


def test_categories_that_ran_together_have_no_wall_time_of_their_own():
    mixed = batch(sample((1, 1), (2, 3)), sample((1, 1), (4, 3), category="math"))
    rows = summarize([mixed], ["a"])
    assert [(r.category, r.figures.decoding_tokens_per_second, r.figures.overall_tokens_per_second) for r in rows] == [
        (None, 1.5, 2),
        ("math", 1, None),
        ("qa", 3, None),
    ]


def test_a_ratio_covers_only_rounds_that_both_sides_finished():
    baseline = [batch(sample((1, 1), (1 + seconds, 8)), repeat=repeat) for repeat, seconds in enumerate((4, 8, 99))]
    other = [batch(sample((1, 1), (3, 8)), side="b", repeat=repeat) for repeat in (0, 1)]
    first, second = summarize(baseline + other, ["a", "b"])
    assert first.against_baseline is None
    assert second.against_baseline.decoding == Ratio(3, [2, 4])
    assert second.against_baseline.overall.value == approx(14 / 6)


@pytest.mark.parametrize(("text", "ids", "identical"), [("ab", [1], 1), ("ab", None, 1), ("ab", [2], 0), ("a", [1], 0)])
def test_identity_takes_token_ids_where_both_sides_have_them(text, ids, identical):
    batches = [
        batch(sample((1, 1), text="ab", token_ids=[1])),
        batch(sample((1, 1), text=text, token_ids=ids), side="b"),
    ]
    assert summarize(batches, ["a", "b"])[1].against_baseline.identical == identical
