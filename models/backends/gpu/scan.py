"""The recurrence of Gated DeltaNet and Mamba2, one step after another. walks.py describes the launches.

An entry is [keys | values | a decay for each value head | a strength for each]. A slot is [value heads, value size,
key size], so each row of it is one column of a head's S. Columns are independent: one warp keeps a few of them in its
registers for a whole walk, and its sums over the key wait at no barrier.

One loop takes every step, of a replayed entry and of a row, before the save and after it. So all have the same bits.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from foredraft.models.backends.gpu.activations import clamp, sigmoid, softplus
from foredraft.models.backends.gpu.early_launch import await_previous_kernel, early_launch
from foredraft.models.backends.gpu.rowwise import load_sum
from foredraft.models.backends.gpu.walks import PHASES, Walks, entry_of, load_walk
from foredraft.models.backends.torch.recurrence import StatePlane
from foredraft.models.program.operations import L2_EPSILON, ScanHeads

_STATE_VALUES = 1024  # For one program. It orders the sums.
_ENTRY_VALUES = 512  # Of its rows' heads, for a program that writes entries.


class ScanWeights(NamedTuple):
    """The fields of a `Scan`, on the device."""

    heads: ScanHeads
    delta_rule: bool
    rates: torch.Tensor
    step_bias: torch.Tensor
    skip: torch.Tensor | None
    step_limits: tuple[float, float]


def scan(qkv: torch.Tensor, raw: torch.Tensor, weights: ScanWeights, walks: Walks, plane: StatePlane) -> torch.Tensor:
    """float32 [rows, value heads * value size], from the parts of both inputs. Rows of padding are left unwritten."""
    heads, rows, floats = weights.heads, qkv.shape[1], plane.log.shape[1]
    widths = (floats, heads.keys * heads.key_size, heads.values * heads.value_size)
    entries, queries, out = (qkv.new_empty((rows, width), dtype=torch.float32) for width in widths)
    padded_key, padded_value = triton.next_power_of_2(heads.key_size), triton.next_power_of_2(heads.value_size)
    options = {"enable_fp_fusion": False, **early_launch(qkv.device)}

    height = max(_ENTRY_VALUES // max(padded_key, padded_value), 1)
    _write_entries[(triton.cdiv(rows, height), heads.values)](
        qkv, raw, weights.rates, weights.step_bias, queries, entries, plane.log, walks.logged,
        rows, qkv.stride(1), raw.stride(1), *map(float, weights.step_limits), L2_EPSILON, heads.key_size**-0.5,
        len(qkv), len(raw), weights.delta_rule, *heads, floats, height, padded_key, padded_value, **options,
    )  # fmt: skip
    columns = min(max(_STATE_VALUES // padded_key, 1), padded_value)
    for phase in PHASES:  # On Ada ptxas spills, unless it is told to use all registers.
        _scan[(triton.cdiv(heads.value_size, columns), heads.values, walks.at_once(rows))](
            queries, entries, plane.log, plane.slots, weights.skip, out,
            walks.bounds, walks.walks, walks.replayed, phase,
            weights.delta_rule, *heads, floats, columns, padded_key, num_warps=1, maxnreg=255, **options,
        )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["rows"])
def _write_entries(
    qkv, raw, rates, step_bias, queries, entries, log, logged,
    rows, stride, raw_stride, least_step, most_step, epsilon, query_scale,
    PARTS: tl.constexpr, RAW_PARTS: tl.constexpr, DELTA_RULE: tl.constexpr,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, KEY_SIZE: tl.constexpr, VALUE_SIZE: tl.constexpr,
    FLOATS: tl.constexpr, ROWS: tl.constexpr, PADDED_KEY: tl.constexpr, PADDED_VALUE: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    """One value head of some rows. The first of those that share a key head also takes that, and its queries."""
    await_previous_kernel(EARLY)
    KEYS: tl.constexpr = KEY_HEADS * KEY_SIZE
    SHARING: tl.constexpr = HEADS // KEY_HEADS
    row, head = (tl.program_id(0) * ROWS + tl.arange(0, ROWS))[:, None], tl.program_id(1)
    real = row < rows
    entry = tl.load(logged + row, real, -1).to(tl.int64)
    places, source = (entries + row * FLOATS, log + entry * FLOATS, entry >= 0), qkv + row * stride

    if head % SHARING == 0:
        d = tl.arange(0, PADDED_KEY)[None, :]
        in_keys, has_key = head // SHARING * KEY_SIZE + d, real & (d < KEY_SIZE)
        query = load_sum(source + in_keys, rows * stride, has_key, PARTS)
        key = load_sum(source + KEYS + in_keys, rows * stride, has_key, PARTS)
        if DELTA_RULE:
            query = query * tl.rsqrt(tl.sum(query * query, 1) + epsilon)[:, None] * query_scale
            key *= tl.rsqrt(tl.sum(key * key, 1) + epsilon)[:, None]
        tl.store(queries + row * KEYS + in_keys, query, has_key)
        _store_in_entry(places, in_keys, key, has_key)

    column = tl.arange(0, PADDED_VALUE)[None, :]
    in_values, has_value = head * VALUE_SIZE + column, real & (column < VALUE_SIZE)
    value = load_sum(source + 2 * KEYS + in_values, rows * stride, has_value, PARTS)
    _store_in_entry(places, KEYS + in_values, value, has_value)

    own = raw + row * raw_stride + head
    time_step = softplus(load_sum(own, rows * raw_stride, real, RAW_PARTS) + tl.load(step_bias + head))
    time_step = clamp(time_step, least_step, most_step)
    strength = sigmoid(load_sum(own + HEADS, rows * raw_stride, real, RAW_PARTS)) if DELTA_RULE else time_step
    _store_in_entry(places, FLOATS - 2 * HEADS + head, tl.exp(tl.load(rates + head) * time_step), real)
    _store_in_entry(places, FLOATS - HEADS + head, strength, real)


@triton.jit
def _store_in_entry(places, offset, values, mask):
    in_pass, in_log, is_logged = places
    tl.store(in_pass + offset, values, mask)
    tl.store(in_log + offset, values, mask & is_logged)


@triton.jit(do_not_specialize=["phase"])
def _scan(
    queries, entries, log, slots, skip, out, bounds, walks, replayed, phase, DELTA_RULE: tl.constexpr,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, KEY_SIZE: tl.constexpr, VALUE_SIZE: tl.constexpr,
    FLOATS: tl.constexpr, COLUMNS: tl.constexpr, PADDED_KEY: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    """Some columns of one head's state, through the walks of a phase."""
    await_previous_kernel(EARLY)
    KEYS: tl.constexpr = KEY_HEADS * KEY_SIZE
    WIDTH: tl.constexpr = HEADS * VALUE_SIZE
    column, d, head = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS), tl.arange(0, PADDED_KEY), tl.program_id(1)
    in_values, has_value = head * VALUE_SIZE + column, column < VALUE_SIZE
    in_keys, has_key = head // (HEADS // KEY_HEADS) * KEY_SIZE + d, d < KEY_SIZE
    in_slot, has_state = in_values[:, None] * KEY_SIZE + d[None, :], has_value[:, None] & has_key[None, :]
    for number in range(tl.load(bounds + phase) + tl.program_id(2), tl.load(bounds + phase + 1), tl.num_programs(2)):
        first_row, first_replayed, replays, steps, source, target, saved_steps = load_walk(walks, number)
        state = tl.load(slots + source.to(tl.int64) * (WIDTH * KEY_SIZE) + in_slot, has_state & (source >= 0), 0.0)
        for leg in range(2):  # Up to the save, and from there on.
            for step in range(tl.where(leg == 0, 0, saved_steps), tl.where(leg == 0, saved_steps, steps)):
                entry = entry_of(step, True, entries, log, replayed + first_replayed, first_row, replays, FLOATS)
                row, is_row = first_row + step - replays, step >= replays
                query = tl.load(queries + row * KEYS + in_keys, has_key & is_row, 0.0)[None, :]
                key = tl.load(entry + in_keys, has_key, 0.0)[None, :]
                value = tl.load(entry + KEYS + in_values, has_value, 0.0)
                decay, strength = tl.load(entry + KEYS + WIDTH + head), tl.load(entry + KEYS + WIDTH + HEADS + head)

                state *= decay
                update = strength * (value - tl.sum(state * key, 1) if DELTA_RULE else value)
                state += update[:, None] * key
                result = tl.sum(state * query, 1)
                if skip is not None:
                    result += tl.load(skip + head) * value
                tl.store(out + row * WIDTH + in_values, result, has_value & is_row)
            if (leg == 0) & (target >= 0):
                tl.store(slots + target.to(tl.int64) * (WIDTH * KEY_SIZE) + in_slot, state, has_state)
