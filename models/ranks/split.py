"""Which heads, units and logits each rank computes."""

import math
from dataclasses import dataclass
from typing import Any

from foredraft.decoding.errors import StartupError
from foredraft.models.families import FAMILIES, Shape

_UNITS_PER_BLOCK = 128  # The MLP is cut at multiples of this where it can be, which keeps the kernels' tiles full.


@dataclass(frozen=True)
class Share:
    heads: range
    kv_heads: range
    units: range  # Of the MLP.
    logits: range  # Of one length on every rank, so the last may reach past the vocabulary.


def check_divisible(name: str, config: Any, size: int) -> None:
    if len(FAMILIES[config.model_type].qkv) == 1:
        reason = f"the {config.model_type} architecture keeps queries, keys and values in one matrix"
    elif config.num_attention_heads < size:
        reason = f"it has only {config.num_attention_heads} attention heads"
    else:
        return
    raise StartupError(f"tensor_parallel is {size}, but {name} cannot be divided so: {reason}")


def share_of(config: Any, rank: int, size: int) -> Share:
    """The shares need not be equal. A query head is always on a rank that holds its KV head."""
    kv_count = Shape.of(config).kv_heads
    sharing = config.num_attention_heads // kv_count
    if kv_count >= size:
        kv_heads = _part(range(kv_count), rank, size)
        heads = range(kv_heads.start * sharing, kv_heads.stop * sharing)
    else:  # Several ranks hold a copy of one KV head, and divide its queries.
        holders = [_part(range(size), head, kv_count) for head in range(kv_count)]
        head = next(head for head, ranks in enumerate(holders) if rank in ranks)
        kv_heads = range(head, head + 1)
        heads = _part(range(head * sharing, (head + 1) * sharing), holders[head].index(rank), len(holders[head]))

    block = math.gcd(config.intermediate_size, _UNITS_PER_BLOCK)
    if config.intermediate_size < block * size:
        block = 1
    blocks = _part(range(config.intermediate_size // block), rank, size)
    width = -(-config.vocab_size // size)
    units, logits = range(blocks.start * block, blocks.stop * block), range(rank * width, (rank + 1) * width)
    return Share(heads, kv_heads, units, logits)


def _part(whole: range, index: int, count: int) -> range:
    return whole[index * len(whole) // count : (index + 1) * len(whole) // count]
