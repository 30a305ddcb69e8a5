"""What the heads share. A head is a drafter whose row reads a feature and the token after it."""

from collections.abc import Callable
from typing import NamedTuple

from foredraft.models.families.blocks import CANDIDATES
from foredraft.models.program.builder import Builder
from foredraft.models.program.operations import Operation
from foredraft.models.weights.matrix import Matrix
from foredraft.models.weights.tensors import Weights


class MtpModules(NamedTuple):
    """The modules of an MTP head, wherever its family keeps them."""

    embedding_norm: Weights
    feature_norm: Weights
    projection: Weights
    layer: Weights  # With the modules of an ordinary layer.
    final_norm: Weights


def head_output(b: Builder, logits: Operation, feature: Operation) -> None:
    """Ends a head's program with [the candidates' logits | their columns | the feature for the next row]."""
    b.concat(b.top_k(logits, min(CANDIDATES, logits.width)), feature)


def mtp_head(
    b: Builder,
    w: MtpModules,
    tables: tuple[Matrix, Matrix],
    norm: Callable[[Operation, Weights], Operation],
    attend: Callable[[Weights, Operation], Operation],
    feed_forward: Callable[[Weights, Operation], Operation],
) -> None:
    """Multi-token prediction: one more layer of the target's kind, between the target's embedding and head."""
    embedding, head = tables
    width, layer = embedding.inputs, w.layer
    joined = b.concat(norm(b.embed(embedding), w.embedding_norm), norm(b.input(width), w.feature_norm))
    x = b.linear(joined, (w.projection, width))
    # The other rows have now stored their keys and values, which is all that they are read for.
    x = b.wanted(b.add(x, attend(layer.self_attn, norm(x, layer.input_layernorm))))
    x = norm(b.add(x, feed_forward(layer.mlp, norm(x, layer.post_attention_layernorm))), w.final_norm)
    head_output(b, b.multiply(x, head), x)
