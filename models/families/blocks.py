"""The parts that several families share. Throughout, `b` is the builder, `c` the config and `w` the weights."""

from collections.abc import Callable
from typing import Any

from foredraft.models.program.builder import Builder
from foredraft.models.program.operations import HeadNorms, Heads, Operation
from foredraft.models.weights.matrix import Matrix
from foredraft.models.weights.names import EMBEDDINGS
from foredraft.models.weights.tensors import Weights

Config = Any  # transformers' config of the family, with its defaults filled in.
Family = Callable[[Builder, Config, Weights], None]
# From a layer's number, the weights of its attention or MLP, and their normed input, to what they add to the stream.
Sublayer = Callable[[int, Weights, Operation], Operation]

CANDIDATES = 64  # How many tokens a block drafter or a head offers for each position. Only these leave the device.


def embedding_and_head(c: Config, embedding: Weights, head: Weights) -> tuple[Matrix, Matrix]:
    """The two tables. Where they are tied and hold the same values, they are one object, which is stored once.

    As in transformers, a checkpoint with tied tables may hold either of them, or both.
    """
    modules = [embedding, head]
    if c.tie_word_embeddings:
        modules = [module for module in modules if module.weight.exists()] or [embedding]
    first, *others = (module.weight.matrix(c.vocab_size, c.hidden_size) for module in modules)
    is_one_table = not others or (c.tie_word_embeddings and first.equals(others[0]))
    return first, first if is_one_table else others[0]


def borrowed_tables(c: Config, target: Weights) -> tuple[Matrix, Matrix]:
    """The embedding and the head of a target of any family, for a drafter that has none of its own."""
    name = next((name for name in EMBEDDINGS if target[name].exists()), EMBEDDINGS[0])
    return embedding_and_head(c, target[name.removesuffix(".weight")], target.lm_head)


def self_attention(
    b: Builder, c: Config, w: Weights, x: Operation, bias: bool = False, output_bias: bool | None = None, **options: Any
) -> Operation:
    """Attention between `q_proj`, `k_proj`, `v_proj` and `o_proj`. The options are those of `Builder.attention`.

    `o_proj` has a bias if the others do, unless `output_bias` says otherwise.
    """
    heads = Heads.of(c)
    queries, keys = heads.queries * heads.size, heads.kv * heads.size
    qkv = b.linear(x, (w.q_proj, queries), (w.k_proj, keys), (w.v_proj, keys), bias=bias)
    attended = b.attention(qkv, heads, **options)
    return b.linear(attended, (w.o_proj, c.hidden_size), bias=bias if output_bias is None else output_bias)


def head_norms(c: Config, w: Weights, offset: float = 0.0) -> HeadNorms:
    """The `q_norm` and `k_norm` of an attention, with `offset` added to their weights."""
    size = Heads.of(c).size
    return HeadNorms(w.q_norm.weight.floats(size) + offset, w.k_norm.weight.floats(size) + offset, c.rms_norm_eps)


def sliding_window(c: Config, layer: int) -> int | None:
    """The window of a layer, for a config that lists `layer_types`."""
    return c.sliding_window if c.layer_types[layer] == "sliding_attention" else None


def gated_mlp(
    b: Builder, c: Config, w: Weights, x: Operation, activation: str, bias: bool = False, units: int | None = None
) -> Operation:
    """down_proj(activation(gate_proj(x)) * up_proj(x)). It has `intermediate_size` units, unless they are given."""
    units = units or c.intermediate_size
    raised = b.linear(x, (w.gate_proj, units), (w.up_proj, units), bias=bias)
    return b.linear(b.activate(raised, activation, gated=True), (w.down_proj, x.width), bias=bias)
