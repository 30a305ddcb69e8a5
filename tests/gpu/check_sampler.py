"""The fused sampler against the host's."""

from dataclasses import replace
from functools import cache
from math import inf
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import triton
import triton.language as tl
from rig import DEVICE, ON_CARD, sized

from foredraft.decoding.request import Request, Sampling
from foredraft.models import selfcheck
from foredraft.models.backends.gpu.estimates import EPSILON, gumbel, noise_bits
from foredraft.models.backends.gpu.layout import MAX_ROWS, bucket
from foredraft.models.backends.gpu.sampler import FusedSampler
from foredraft.models.runner import Result, Shape, Summarized, TopTokens
from foredraft.models.sampling import noise
from foredraft.models.sampling.sampler import Sampler, logprobs

SIZES = sized([1500], [128256, 151936, 262208])
SETTINGS = [
    {"temperature": 0},
    {},
    {"temperature": 2.0, "top_k": 64},
    {"temperature": 0.7, "top_k": 20, "top_p": 0.8},
    {"temperature": 1.3, "top_p": 0.7},
    {"temperature": 3.0, "min_p": 0.2},
    {"temperature": 1.5, "top_k": 5, "top_p": 0.95, "min_p": 0.5},
    {"temperature": 1e-12, "top_p": 0.9},
]
QWEN = Sampling(temperature=0.7, top_k=20, top_p=0.8, repetition_penalty=1.05)


class Row:
    """A position: its logits, its request and its text."""

    def __init__(self, raw, sampling, prompt=(1, 2, 3), output=(), path=(), allowed=None, **request):
        mask = None if allowed is None else selfcheck._Mask(allowed)
        self.sampler = Sampler(Request("", tuple(prompt), 99, sampling, **request), mask)
        self.raw, self.text, self.path = np.asarray(raw, np.float32), [*prompt, *output], path
        self.sampling = self.sampler.row_sampling(self.text, path)._replace(logprobs=request.get("logprobs"))

    def on_host(self, count=1):
        return self.sampler.process(self.raw, self.text, self.path).top_tokens(count)

    def check(self, top, tolerance=1e-4):
        tokens, scores = self.on_host(len(top.tokens))
        assert (top.tokens, top.scores) == (tokens, pytest.approx(scores, rel=1e-6, abs=tolerance))


@cache
def device(size):
    logits = torch.zeros(MAX_ROWS, size, device=DEVICE)
    return logits, FusedSampler(logits)


def on_device(raws, samplings, wait=torch.cuda.synchronize if ON_CARD else lambda: None):
    logits, fused = device(len(raws[0]))
    logits[: len(raws)] = torch.from_numpy(np.array(raws))
    return fused.sample(samplings, lambda stage, rows: stage(bucket(rows)), wait)


def sample(rows, **options):
    return on_device([row.raw for row in rows], [row.sampling for row in rows], **options)


def answered(outputs):
    return [isinstance(output, TopTokens) for output in outputs]


def random_logits(*shape, seed=0):
    return 3 * np.random.default_rng(seed).standard_normal(shape, np.float32)


def only(*logits, size=200):
    return np.array([*logits, *[-inf] * (size - len(logits))], np.float32)


def seed_that_picks(token, raw, **settings):
    return next(seed for seed in range(999) if Row(raw, Sampling(seed, **settings)).on_host()[0] == [token])


@triton.jit
def _noise(key, given, bits, values, COUNT: tl.constexpr):
    index = tl.arange(0, COUNT)
    made = noise_bits(tl.load(key).to(tl.uint64, bitcast=True), index * 61)
    tl.store(bits + index, made.to(tl.int64, bitcast=True))
    tl.store(values + index, gumbel(tl.load(given + index).to(tl.uint64, bitcast=True)))


def test_the_noise_bits_are_the_hosts_and_the_noise_is_within_its_bound():
    random = np.random.default_rng(0).integers(0, 2**64, 2048, np.uint64)
    near_zero = random >> (np.arange(2048, dtype=np.uint64) % np.uint64(64))  # Every size of U, and then of 1 - U.
    given = np.concatenate([near_zero, ~near_zero])
    bits, values = torch.empty(4096, dtype=torch.int64, device=DEVICE), torch.empty(4096, device=DEVICE)
    key = torch.tensor([-12345], device=DEVICE)
    _noise[(1,)](key, torch.from_numpy(given.view(np.int64)).to(DEVICE), bits, values, 4096)
    assert bits.cpu().numpy().view(np.uint64).tolist() == [noise.fold(2**64 - 12345, [i * 61]) for i in range(4096)]
    expected = -np.log(-np.log(((given >> np.uint64(12)) + 0.5) * 2.0**-52))
    np.testing.assert_allclose(values.cpu().numpy(), expected, rtol=0, atol=19 * EPSILON.value)


@pytest.mark.parametrize("size", SIZES)
def test_the_top_tokens_are_the_hosts(size):
    count = len(SETTINGS) * (60 if ON_CARD else 2)
    raws = random_logits(count, size)
    raws[count // 2 :] = np.round(raws[count // 2 :] * 2) / 2  # Ties, at every filter's edge.
    rows = [Row(raw, Sampling(seed, **SETTINGS[seed % len(SETTINGS)])) for seed, raw in enumerate(raws)]
    outputs = sample(rows)
    assert answered(outputs[: count // 2]).count(False) <= count // 100 and sum(answered(outputs)) >= count * 7 // 8
    for row, top in zip(rows, outputs, strict=True):
        if isinstance(top, TopTokens):
            row.check(top)
    assert [len(top.tokens) for top in (*outputs[:3], outputs[count // 2])] == [8, 8, 8, 8]
    assert sample([Row(only(0, -30, -60), Sampling(temperature=0))])[0].tokens == [0, 1, 2]


@pytest.mark.parametrize("size", SIZES)
def test_each_edit_stays_on_the_device_and_gives_the_hosts_tokens(size):
    raw = random_logits(size)
    raw -= np.sort(raw)[-4]  # The repetition penalty meets both signs.
    a, b, c, d, e, f = np.argsort(-raw)[:6].tolist()
    crowd = np.random.default_rng(1).permutation(size)[:1100].tolist()  # More than a program takes at once.
    text = {"prompt": [a, e, 7], "output": [b, b, e, size - 1], "path": [b, c, c, a, f]}
    greedy, few = Sampling(temperature=0), np.isin(np.arange(size), [b, 0, size - 1])
    biases = ((a, -1.0), (e, 4.0), (c, 0.5), (0, -100.0))
    everything = Sampling(5, 1.2, 0, 0.9, 0.001, 1.4, 0.3, 0.2, biases)
    rows = [
        Row(raw, QWEN, **text),
        Row(raw, replace(greedy, repetition_penalty=1.6), **text),
        Row(raw, replace(greedy, presence_penalty=0.4, frequency_penalty=-0.3), **text),
        Row(raw, replace(greedy, logit_bias=tuple((token, 0.01 * place) for place, token in enumerate(crowd)))),
        Row(raw, Sampling(1, top_k=40, frequency_penalty=-2), output=crowd),
        Row(raw, greedy, end_tokens=frozenset({a, d, size + 5}), min_tokens=1),
        Row(raw, Sampling(2, 5.0), allowed=few),
        Row(raw, everything, **text, allowed=np.arange(size) != d, end_tokens=frozenset({b}), min_tokens=10),
    ]
    waits = []
    *outputs, plain = sample([*rows, Row(raw, greedy)], wait=lambda: waits.append(ON_CARD and torch.cuda.synchronize()))
    assert len(waits) == 1 and plain.tokens[:6] == [a, b, c, d, e, f]
    for row, top in zip(rows, outputs, strict=True):
        row.check(top)
        assert len(top.tokens) == len(row.on_host(8)[0])


def peaked_row(size, seed):
    """Under Qwen2.5's defaults. 60 tokens stand out, by a power law, and the text has many of them."""
    random = np.random.default_rng(seed)
    raw, head = 2 * random.standard_normal(size), random.choice(size, 60, replace=False)
    raw[head] = 22 - random.uniform(1, 5) * np.log(np.arange(1, 61)) + 0.5 * random.standard_normal(60)
    prompt = [*random.integers(0, size, 500).tolist(), *head[random.random(60) < 0.4].tolist()]
    output, path = (random.choice(head, count).tolist() for count in (8, seed % 5))
    return Row(raw, replace(QWEN, seed=seed), prompt, output, path)


@pytest.mark.parametrize(("size", "count"), sized([(1500, 4)], [(151936, 320)]))
def test_qwens_defaults_seldom_send_a_row_to_the_host(size, count):
    rows = [peaked_row(size, seed) for seed in range(count)]
    outputs = sample(rows)
    assert answered(outputs).count(False) <= count // 100
    for row, top in zip(rows, outputs, strict=True):
        if isinstance(top, TopTokens):
            row.check(top)


def test_a_drafters_padding_is_never_ranked():
    raw = random_logits(200)
    raw[150:] = np.nan, *[99] * 49
    rows = [Row(raw[:150], Sampling(1, top_p=0.9)), Row(raw[:150], QWEN, allowed=np.arange(150) % 2 == 1)]
    outputs = on_device([raw, raw], [row.sampling._replace(vocab_size=150) for row in rows])
    for row, top in zip(rows, outputs, strict=True):
        row.check(top)


def test_a_row_in_doubt_is_left_to_the_host():
    pair, above_one = only(0, 0), np.nextafter(np.float32(1), 2)
    seed = seed_that_picks(1, pair)
    lead = np.diff([Row(pair, Sampling(seed)).sampler.process(pair, (), ()).score(token) for token in (0, 1)])[0]
    edge = only(2, 1, above_one)
    rows = [
        Row(only(1, np.nan), Sampling()),
        Row(only(1, inf), Sampling()),
        Row(only(), Sampling()),
        Row(np.zeros(200), Sampling(top_k=3)),  # Too many candidates.
        Row(only(lead - 2e-5, 0), Sampling(seed)),  # Two scores all but tie.
        Row(pair, Sampling(seed, top_p=0.50001)),  # Token 1 has the better noise, and almost top_p's mass ahead.
        Row(pair, Sampling(seed, top_p=0.49999, top_k=2)),
        Row(only(0, -1), Sampling(seed_that_picks(1, only(0, -1)), min_p=np.exp(-1 - 1e-8))),
        Row(edge, Sampling(seed_that_picks(2, edge, top_k=2), top_k=2)),
        # In float32 the bias is lost, and the tie would go to token 0.
        Row(only(1, 1), Sampling(temperature=0, logit_bias=((1, 1e-9),))),
        # In float32 the bias leaves token 0 ahead by 3e-6, and in truth it is 1e-6 behind.
        Row(only(-100, -3e-6), Sampling(temperature=0, logit_bias=((0, 100 - 3.7e-6),))),
        Row(only(1e37, 3e38), Sampling(temperature=0, repetition_penalty=0.01), prompt=[0]),  # It overflows.
    ]
    for row, output in zip(rows, sample(rows), strict=True):
        np.testing.assert_array_equal(output, row.raw)


def test_the_list_of_top_tokens_ends_before_a_doubt():
    (top,) = sample([Row(only(3, 2, 1, 1, 0), Sampling(temperature=0, logit_bias=((3, 1e-9),)))])
    assert top.tokens == [0, 1]


def test_rows_share_their_requests_tables_and_one_without_room_goes_to_the_host(monkeypatch):
    raw, many = random_logits(200), Sampling(temperature=0, logit_bias=tuple((t, t / 50) for t in range(200)))
    first, other = Row(raw, many), Row(raw, many, prompt=[4])
    edits = device(200)[1]._edits
    monkeypatch.setattr(edits, "_buffer", edits._buffer[:500])
    outputs = sample([first, other, first, Row(raw, Sampling())])
    assert answered(outputs) == [True, False, True, True]
    first.check(outputs[2])


@pytest.mark.parametrize("size", SIZES)
def test_logprobs_are_of_the_raw_logits_and_the_same_in_any_batch_whoever_picks(size):
    raw = np.round(random_logits(size) * 4) / 4 + 20  # With ties among the alternatives.
    best, last = int(raw.argmax()), int(raw.argmin())
    rows = [
        Row(raw, replace(QWEN, logit_bias=((last, 100.0),)), [best], logprobs=20),
        Row(only(1, 2, size=size), Sampling(), logprobs=5),
        Row(random_logits(size, seed=1), Sampling(3), logprobs=0),
        Row(raw, Sampling()),
    ]
    *outputs, plain = sample(rows)
    assert isinstance(plain, TopTokens) and outputs[0].output.tokens[0] == last
    for row, output in zip(rows, outputs, strict=False):
        pick = output.output.tokens[0]
        found, expected = output.logprobs(pick), logprobs(row.raw, pick, row.sampling.logprobs)
        assert found.chosen == pytest.approx(expected.chosen, abs=1e-5)
        np.testing.assert_allclose(found.top, expected.top, rtol=0, atol=1e-5)

    doubted = Row(raw, Sampling(temperature=1e-9, presence_penalty=1), logprobs=20)
    flat = Row(np.zeros(size), Sampling(), logprobs=1)
    masked_nan = Row(only(np.nan, 1, size=size), Sampling(), allowed=np.arange(size) > 0, logprobs=1)
    *on_host, _, _, again = sample([flat, masked_nan, rows[3], rows[2], doubted])
    assert isinstance(again.output, np.ndarray) and again.logprobs(last) == outputs[0].logprobs(last)
    assert all(isinstance(output, np.ndarray) for output in on_host)


def without(*fields):
    return lambda row: row._replace(edits=row.edits._replace(**dict.fromkeys(fields, b""))) if row.edits else row


def test_the_check_at_load_notices_any_edit_that_is_lost_and_wrong_logprobs(monkeypatch):
    monkeypatch.setattr(selfcheck, "_SAMPLINGS", selfcheck._SAMPLINGS[:1])
    raws = [random_logits(200)]

    def passes(change_row=lambda row: row, change_output=lambda output: output):
        def run(batch):
            rows = [change_row(row) for row in batch.sampling]
            if rows and not rows[0].edits:  # To save the interpreter's time.
                rows = []
            return Result([change_output(each) for each in on_device(raws, rows)] if rows else raws)

        return selfcheck.samples_alike(SimpleNamespace(shape=Shape(200, 16), run=run))

    assert passes()
    for table in ("allowed", "biases", "bans", "repeated", "path_repeated", "penalties", "path_penalties"):
        assert not passes(without(table)), table
    assert not passes(change_output=lambda each: Summarized(each.output, each.summary._replace(log_total=0)))
