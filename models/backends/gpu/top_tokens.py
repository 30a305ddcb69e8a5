"""The kernels that find a row's top tokens, as docs/sampler.md defines them.

It never sorts a row. Each token gets a *mark*: its processed logit under top-k, and else its score. The highest marks
of LANES interleaved sets of tokens give a bar that enough tokens clear, and few more; those are the candidates. What
top-k and top-p make of a candidate depends only on the tokens above it, which are counted or weighed.

Processed logits and noise bits equal the host's exactly. Logarithms, exponentials and the order of sums may differ in
the last place, so a row gets no answer if its pick hangs on less than SLACK, and the host then samples it itself.
"""

import triton
import triton.language as tl

from foredraft.models.runner import MAX_DEVICE_TOP_K, MAX_TOP_TOKENS

LANES = tl.constexpr(2 * MAX_DEVICE_TOP_K)  # Also the most candidates. Half the lanes let about 90 tokens through.
TOP = tl.constexpr(MAX_TOP_TOKENS)
SLACK = tl.constexpr(1e-9)
STEP = tl.constexpr(8 * LANES.value)  # Tokens that a program takes at once.
WEIGHED, _COLUMNS = tl.constexpr(32), tl.constexpr(256)  # The candidates and the tokens that top-p weighs at once.
# A row's settings, of 8 bytes each: key, temperature, top-k, top-p, the logarithm of min-p, and how many lanes are to
# clear the bar. With no lanes the row is left alone.
FIELDS = tl.constexpr(6)


@triton.jit
def _read(settings, row):
    own = settings + row * FIELDS
    temperature = tl.load(own + 1).to(tl.float64, bitcast=True)
    top_p, floor = tl.load(own + 3).to(tl.float64, bitcast=True), tl.load(own + 4).to(tl.float64, bitcast=True)
    return tl.load(own).to(tl.uint64, bitcast=True), temperature, tl.load(own + 2), top_p, floor, tl.load(own + 5)


@triton.jit
def _processed(logits, peaks, row, size, token, mask, temperature):
    raw = tl.load(logits + row.to(tl.int64) * size + token, mask, float("-inf")).to(tl.float64)
    return (raw - tl.load(peaks + row).to(tl.float64)) / tl.where(temperature > 0, temperature, 1.0)


@triton.jit
def uniform(key, token):
    z = key + (token + 1).to(tl.uint64) * 0x9E3779B97F4A7C15
    z = (z ^ (z >> 30)) * 0xBF58476D1CE4E5B9
    z = (z ^ (z >> 27)) * 0x94D049BB133111EB
    return (((z ^ (z >> 31)) >> 12).to(tl.float64) + 0.5) * 2.0**-52


@triton.jit
def mark(logits, peaks, settings, size, span, marks, tops):
    """Marks are kept in float32. Rounding keeps their order, so it can only let a few more through."""
    row, part = tl.program_id(0), tl.program_id(1)
    key, temperature, top_k, _, floor, lanes = _read(settings, row)
    if lanes > 0:
        lane = tl.arange(0, LANES)
        top = tl.full((STEP // LANES, LANES), float("-inf"), tl.float32)
        for first in range(part * span, (part + 1) * span, STEP):
            token = first + tl.arange(0, STEP // LANES)[:, None] * LANES + lane[None, :]
            x = _processed(logits, peaks, row, size, token, token < size, temperature)
            if top_k == 0:
                x = tl.where(x >= floor, x - tl.log(-tl.log(uniform(key, token))), float("-inf"))
            tl.store(marks + row.to(tl.int64) * size + token, x.to(tl.float32), token < size)
            top = tl.maximum(top, x.to(tl.float32))
        tl.store(tops + (row * tl.num_programs(1) + part) * LANES + lane, tl.max(top, 0))


@triton.jit
def gather(settings, size, span, marks, tops, bars, found, candidates, SPANS: tl.constexpr):
    """The candidates arrive in any order, which nothing depends on."""
    row, part = tl.program_id(0), tl.program_id(1)
    lanes = tl.load(settings + row * FIELDS + 5).to(tl.int32)
    if lanes > 0:
        lane = tl.arange(0, LANES)
        top = tl.max(tl.load(tops + (row * SPANS + tl.arange(0, SPANS)[:, None]) * LANES + lane[None, :]), 0)
        higher = tl.sum((top[None, :] > top[:, None]).to(tl.int32), 1)
        bar = tl.min(tl.where(higher < lanes, top, float("inf")), 0)
        if part == 0:
            tl.store(bars + row, bar)
        for first in range(part * span, (part + 1) * span, STEP):
            token = first + tl.arange(0, STEP)
            own = tl.load(marks + row.to(tl.int64) * size + token, token < size, float("-inf"))
            clears = (own >= bar) & (own > float("-inf"))
            place = tl.atomic_add(found + row + 0 * token, 1, clears, sem="relaxed")
            tl.store(candidates + row * LANES + place, token, clears & (place < LANES))


@triton.jit
def weigh(logits, peaks, settings, size, span, found, candidates, above):
    """For top-p without top-k: this span's mass above each candidate, and then its whole mass."""
    row, part = tl.program_id(0), tl.program_id(1)
    _, temperature, top_k, top_p, _floor, lanes = _read(settings, row)
    if (lanes > 0) & (top_k == 0) & (top_p < 1):
        count, lane = tl.load(found + row), tl.arange(0, WEIGHED)
        rivals = tl.load(candidates + row * LANES + lane, lane < count, 0)
        heights = _processed(logits, peaks, row, size, rivals, lane < count, temperature)
        mass, whole = tl.full((WEIGHED, _COLUMNS), 0, tl.float64), tl.full((_COLUMNS,), 0, tl.float64)
        for first in range(part * span, tl.minimum((part + 1) * span, size), _COLUMNS):
            token = first + tl.arange(0, _COLUMNS)
            x = _processed(logits, peaks, row, size, token, token < size, temperature)
            weight = tl.exp(x)
            whole += weight
            mass += tl.where(_ahead(x, token, heights, rivals), weight[None, :], 0.0)
        own = above + (row * tl.num_programs(1) + part) * (WEIGHED + 1)
        tl.store(own + lane, tl.sum(mass, 1))
        tl.store(own + WEIGHED, tl.sum(whole, 0))


@triton.jit
def _ahead(value, token, rival_value, rival):
    """[rivals, tokens]: whether the token ranks before the rival."""
    tied = (value[None, :] == rival_value[:, None]) & (token[None, :] < rival[:, None])
    return (value[None, :] > rival_value[:, None]) | tied


@triton.jit
def rank(logits, peaks, settings, size, bars, found, candidates, above, results, SPANS: tl.constexpr):
    row, lane, slot = tl.program_id(0), tl.arange(0, LANES), tl.arange(0, TOP)
    key, temperature, top_k, top_p, floor, lanes = _read(settings, row)
    top_ids, scores = tl.full((TOP,), -1, tl.int32), tl.full((TOP,), 0, tl.float64)
    count = tl.load(found + row)
    room = tl.where((top_k == 0) & (top_p < 1), WEIGHED, LANES)
    if (lanes > 0) & (count <= room) & (tl.abs(tl.load(peaks + row)) < float("inf")):
        real = lane < count
        token = tl.load(candidates + row * LANES + lane, real, 0)
        x = _processed(logits, peaks, row, size, token, real, temperature)
        kept = real & (x >= floor)
        mass, whole = tl.full((LANES,), 0, tl.float64), tl.full((), 1, tl.float64)
        if top_k > 0:
            ahead = _ahead(x, token, x, token)
            among = tl.sum(ahead.to(tl.int32), 1) < top_k
            weight = tl.where(among, tl.exp(x), 0.0)
            mass, whole = tl.sum(tl.where(ahead, weight[None, :], 0.0), 1), tl.sum(weight, 0)
            kept &= among
        elif top_p < 1:
            own = above + (row * SPANS + tl.arange(0, SPANS)) * (WEIGHED + 1)
            mass = tl.sum(tl.load(own[:, None] + lane[None, :], real[None, :], 0.0), 0)
            whole = tl.sum(tl.load(own + WEIGHED), 0)
        excess = mass / whole - tl.where(top_p < 1, top_p, 2.0)
        score = x
        if temperature > 0:
            score = x - tl.log(-tl.log(uniform(key, token)))
        score = tl.where(kept & (excess < SLACK), score, float("-inf"))

        # A score under the bar could have lost to a token that is no candidate.
        bar = tl.where(top_k == 0, tl.load(bars + row).to(tl.float64), float("-inf"))
        place = tl.sum(_ahead(score, token, score, token).to(tl.int32), 1)
        best = tl.max(score, 0)
        rivalled = (place == 1) & (score > tl.where(temperature > 0, best - SLACK, float("inf")))
        doubted = ~(score > bar + SLACK) | (excess > -SLACK)
        sure = tl.min(tl.where(rivalled, 0, tl.where(doubted, place, TOP)), 0)
        chosen = (place[None, :] == slot[:, None]) & (place < sure)[None, :]
        top_ids = tl.max(tl.where(chosen, token[None, :], -1), 1)
        scores = tl.sum(tl.where(chosen, score[None, :], 0.0), 1)
    tl.store(results + 2 * TOP * row + slot, top_ids.to(tl.float64))
    tl.store(results + 2 * TOP * row + TOP + slot, scores)
