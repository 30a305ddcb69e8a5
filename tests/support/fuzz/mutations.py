"""Random damage to JSON values and to bytes."""

import copy
import json

NUMBERS = [0, 1, -1, 2, 3, 7, 16, 33, 64, 319, 320, 4096, 2**20, 2**31 - 1, -(2**31), 0.0, 0.5, -0.5, 1e-30, 1e30]
NUMBERS += [float("nan"), float("inf")]
WORDS = ["", "a", "1", "a b", "\n", "\0", "é🙂", "re:(", "re:(.*)*x", "(.*)*x", "../x", "<|end|>", "x" * 20_000]
_OTHERS = [None, True, False, [], {}, [[]], [None], {"a": 1}, [1, 2], ["a"], "\ud800", 2**64, 10**400]


def odd_value(rng, usual):
    """A value to put in place of the `usual` one. Most are of its kind, so that they get past the first check."""
    if rng.random() < 0.3 or not isinstance(usual, int | float | str):
        return copy.deepcopy(rng.choice(rng.choice([NUMBERS, WORDS, _OTHERS, _OTHERS])))
    if isinstance(usual, bool):
        return not usual
    return rng.choice(WORDS if isinstance(usual, str) else [*NUMBERS, usual + 1, usual - 1, 2 * usual])


def mutated(rng, value):
    """A copy of a JSON object, in which one value is replaced, removed, repeated or put under another key."""
    root = holder = copy.deepcopy(value)
    while True:
        key = rng.choice(list(holder) if isinstance(holder, dict) else range(len(holder)))
        if not (holder[key] and isinstance(holder[key], dict | list) and rng.random() < 0.85):
            break
        holder = holder[key]
    how = rng.random()
    if how < 0.7:
        holder[key] = odd_value(rng, holder[key])
    elif how < 0.88:
        del holder[key]
    elif isinstance(holder, list):
        holder[key:key] = [holder[key]] * rng.choice([1, 1000])
    else:
        holder[rng.choice(WORDS)] = holder.pop(key)
    return root


def damaged(rng, data, at=None):
    """The bytes, cut short or with a few changed, near `at` if that is given."""
    at = rng.randrange(len(data)) if at is None else at
    width = rng.choice([1, 4, 8])
    number = rng.choice([0, 1, rng.randrange(256), rng.getrandbits(8 * width), 256**width - 1])
    patch = number.to_bytes(width, "little")
    before, after = data[:at], data[at:]
    return rng.choices(
        [before + patch + after[width:], before + patch + after, before + after[width:], before], [9, 1, 1, 1]
    )[0]


def damaged_json(rng, value):
    """The text of a JSON object, mostly with a value changed, and else with damaged bytes or nested too deeply."""
    how = rng.random()
    if how < 0.9:
        return json.dumps(mutated(rng, value)).encode()
    if how < 0.96:
        return damaged(rng, json.dumps(value).encode())
    depth = rng.choice([200, 900, 100_000])
    return json.dumps(value | {rng.choice(list(value)): "deep"}).replace('"deep"', "[" * depth + "]" * depth).encode()
