"""Recurrent state: however a text's steps are divided among passes, slots and the log, its logits keep their bits."""

from functools import cache

import fake_graphs
import numpy as np
import pytest
import torch
from rig import DEVICE, ON_CARD, sized

from foredraft.decoding.batch import Segment, StateSizes, StateUse, whole_text
from foredraft.models.backends.gpu import runner as runner_module
from foredraft.models.backends.gpu import walks
from foredraft.models.backends.gpu.layout import pieces
from foredraft.models.backends.gpu.runner import GpuRunner
from foredraft.models.backends.torch.runner import TorchRunner
from foredraft.models.program.builder import Builder
from foredraft.models.program.operations import ScanHeads
from foredraft.models.runner import forward
from support.operations import SHAPE, TOKENS, matrix, noise

TINY = (ScanHeads(1, 2, 5, 3), True)
# Qwen3.5-35B-A3B's and Nemotron 3 Nano's.
MIXERS = sized([TINY], [(ScanHeads(16, 32, 128, 128), True), (ScanHeads(8, 64, 128, 64), False)])
TEXT, PAGES, STATES = TOKENS[:7], range(5), StateSizes(slots=4, entries=12)


def mixer(heads, delta_rule):
    """A convolution and a scan, which read slices of one product. It has no attention, so pages go unused."""
    b, width = Builder(SHAPE, torch.float32), 2 * heads.keys * heads.key_size + heads.values * heads.value_size
    raw = heads.values * (1 + delta_rule)
    projected = b.multiply(b.embed(matrix(SHAPE.vocab_size, 8)), matrix(raw + width, 8))
    qkv = b.conv(b.slice(projected, raw, width), noise(width, 4), noise(width), "silu")
    constants = {"rates": -noise(heads.values).exp() / 9, "step_bias": noise(1, heads.values)[0]}
    scanned = b.wanted(b.scan(qkv, b.slice(projected, 0, raw), heads, delta_rule=delta_rule, **constants))
    b.multiply(scanned, matrix(SHAPE.vocab_size, scanned.width))
    return b.finish()


def spoiled(runner, states=STATES):
    """`runner`, with NaN in all of its slots and entries."""
    runner.reserve(len(PAGES), states)
    for plane in runner._stages._states:
        for memory in plane:
            memory.fill_(torch.nan)
    return runner


@cache
def at_once(shape):
    return forward(spoiled(GpuRunner(mixer(*shape), str(DEVICE), use_graphs=False)), [whole_text(TEXT, len(TEXT))])


def part(start, end, *use, drafts=()):
    """A segment of the text that wants all of its rows, and perhaps goes on with wrong `drafts`."""
    tokens = [*TEXT[start:end], *drafts]
    return Segment(tokens, start, PAGES, len(tokens), state=StateUse(*use))


@pytest.mark.parametrize("shape", MIXERS, ids=str)
def test_a_text_agrees_with_torch(shape):
    expected = forward(TorchRunner(mixer(*shape)), [whole_text(TEXT, len(TEXT))])
    np.testing.assert_allclose(at_once(shape), expected, atol=2e-4 * np.abs(expected).max())


@pytest.mark.parametrize("shape", MIXERS, ids=str)
def test_replayed_graphs_roll_back_fork_and_save_anywhere(shape, monkeypatch):
    runner, whole = GpuRunner(mixer(*shape), str(DEVICE)), at_once(shape)
    if not ON_CARD:
        fake_graphs.install(runner, monkeypatch, (4,))
        monkeypatch.setattr(walks, "_WALKS_AT_ONCE", 1)  # So that a program takes several in turn.
    spoiled(runner)
    # A draft is logged and rejected. Then the state is saved amid the replay, and elsewhere.
    np.testing.assert_array_equal(forward(runner, [part(0, 3, None, (), 3, 1, [9, 4, 5], drafts=[1])])[:3], whole[:3])
    # The second segment loads what the first saves, and the third replays what the first logs, and saves.
    forked = [
        part(3, 5, 3, [9, 4], 0, 2, [5, 0]),
        part(4, 5, 0, [4, 5], None, 0, [1]),
        part(5, 6, 3, [9, 4, 5, 0], 2, 6),
    ]
    np.testing.assert_array_equal(forward(runner, forked), whole[[3, 4, 4, 5]])
    # A segment with no rows only saves, here in place.
    last = [part(5, 5, 0, [4, 5, 1], 0, 5), part(5, 7, 0, (), None, 0, [2, 3]), part(6, 7, 2, (), 2, 6, [11])]
    np.testing.assert_array_equal(forward(runner, last), whole[[5, 6, 6]])
    assert runner.warning is None and (ON_CARD or fake_graphs.Graph.replays == 6)


@pytest.mark.parametrize(("target", "saved"), [(None, 0), (1, 0), (1, 3), (1, 4), (1, 6)])
def test_a_segment_that_is_too_long_for_a_pass_is_split_with_its_state(target, saved, monkeypatch):
    monkeypatch.setattr(runner_module, "pieces", lambda segments: pieces(segments, 3))
    runner, log = spoiled(GpuRunner(mixer(*TINY), str(DEVICE), use_graphs=False)), range(6 - saved)
    logits = forward(runner, [part(0, 6, None, (), target, saved, log), part(6, 7, target, log, None, 0, [11])])
    np.testing.assert_array_equal(logits, at_once(TINY))


def test_the_state_takes_the_bytes_that_it_says():
    runner = spoiled(GpuRunner(mixer(*TINY), str(DEVICE), use_graphs=False))
    held = [sum(memory.nbytes for memory in kind) for kind in zip(*runner._stages._states, strict=True)]
    assert held == [count * size for count, size in zip(STATES, runner.state_bytes, strict=True)]


@pytest.mark.parametrize(
    "segments",
    [
        [Segment([1], 0, PAGES, 1)],
        [part(0, 1, None, (), 4, 1)],
        [part(1, 2, None, [12], 0, 2)],
        [part(0, 1, None, (), 0, 1), part(0, 1, None, (), 0, 1)],
        [part(0, 1, None, (), 0, 1), part(1, 2, 0, (), 1, 2)],
        [part(0, 0, None)] * 513,
    ],
    ids=["no state", "slot", "entry", "saved twice", "saved from what is saved", "too many"],
)
def test_state_out_of_bounds_or_in_a_race_never_reaches_the_kernels(segments):
    with pytest.raises(ValueError, match="segment"):
        forward(spoiled(GpuRunner(mixer(*TINY), str(DEVICE), use_graphs=False)), segments)


@pytest.mark.skipif(not ON_CARD, reason="it needs 19 GB")
@pytest.mark.gib(21)
def test_slots_and_entries_may_lie_more_than_two_billion_floats_in():
    slot, entry = 2**31 // (32 * 128 * 128), 2**31 // 8192
    runner = GpuRunner(mixer(*MIXERS[1]), str(DEVICE), use_graphs=False)
    runner.reserve(len(PAGES), StateSizes(slots=slot + 1))
    forward(runner, [part(0, 6, None, (), slot, 6)])
    np.testing.assert_array_equal(forward(runner, [part(6, 7, slot, (), slot, 7)]), at_once(MIXERS[1])[6:])
    runner.reserve(len(PAGES), StateSizes(slots=1, entries=entry + 6))
    forward(runner, [part(0, 6, None, (), None, 0, range(entry, entry + 6))])
    np.testing.assert_array_equal(
        forward(runner, [part(6, 7, None, range(entry, entry + 6), 0, 7)]), at_once(MIXERS[1])[6:]
    )
