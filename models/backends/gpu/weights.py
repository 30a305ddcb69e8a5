"""Read a transformers model into tensors on a device, arranged for the kernels."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from foredraft.models.backends.gpu.linear import Linear, interleave
from foredraft.models.backends.gpu.rowwise import Norm
from foredraft.models.families import FAMILIES, Shape, find
from foredraft.models.parts import ACTIVATIONS, activation_name, rope_tables, weight_and_bias


class Layer(NamedTuple):
    qkv: Linear
    query_norm: Norm | None
    key_norm: Norm | None
    rope: torch.Tensor | None
    scale: float
    window: int | None
    output: Linear
    after_attention: Norm | None
    before_mlp: Norm
    up: Linear
    down: Linear
    after_mlp: Norm | None
    before_next: Norm  # The next layer's first norm, or the head's.


class Weights(NamedTuple):
    embedding: torch.Tensor
    embedding_scale: float
    position_embedding: torch.Tensor | None
    before_first: Norm
    layers: list[Layer]
    head: Linear
    logit_cap: float


def read_weights(model: Any, device: torch.device) -> Weights:
    """`model` stays as it is, for the plain path to take over if these kernels fail their check."""
    config = model.config
    family, shape = FAMILIES[config.model_type], Shape.of(config)
    layers = list(find(model, family.layers))

    def place(tensor: torch.Tensor, dtype: torch.dtype = model.dtype) -> torch.Tensor:
        # A copy even on the same device: a view into a checkpoint's file need not be aligned.
        return tensor.detach().to(device, dtype, copy=True, memory_format=torch.contiguous_format)

    def norm(module: Any) -> Norm:
        bias = getattr(module, "bias", None)
        weight = place(module.weight, torch.float32) + family.norm_offset
        return Norm(weight, getattr(config, family.epsilon_key), None if bias is None else place(bias, torch.float32))

    def optional_norm(owner: Any, path: str) -> Norm | None:
        return None if (module := find(owner, path)) is None else norm(module)

    def linear(owner: Any, paths: Sequence[str], activation: tuple[float, float] | None = None) -> Linear:
        gated = bool(activation) and len(paths) == 2

        def join(tensors: Sequence[Any]) -> torch.Tensor:
            placed = [place(tensor) for tensor in tensors]
            return interleave(*placed) if gated else torch.cat(placed) if len(placed) > 1 else placed[0]

        weights, biases = zip(*(weight_and_bias(find(owner, path)) for path in paths), strict=True)
        return Linear(join(weights), None if biases[0] is None else join(biases), activation, gated)

    kinds, tables = rope_tables(model, shape)
    ropes = [place(torch.from_numpy(table), torch.float32) if table.size else None for table in tables]
    first_norms = [norm(find(layer, family.before_attention)) for layer in layers]
    first_norms.append(norm(find(model, family.before_head)))

    def read_layer(index: int, layer: Any) -> Layer:
        attention = find(layer, family.attention)
        return Layer(
            qkv=linear(attention, family.qkv),
            query_norm=optional_norm(attention, "q_norm"),
            key_norm=optional_norm(attention, "k_norm"),
            rope=ropes[kinds[index]],
            scale=float(attention.scaling),
            window=family.window(attention),
            output=linear(attention, [family.output]),
            after_attention=optional_norm(layer, family.after_attention),
            before_mlp=norm(find(layer, family.before_mlp)),
            up=linear(layer, family.up, ACTIVATIONS[activation_name(config)]),
            down=linear(layer, [family.down]),
            after_mlp=optional_norm(layer, family.after_mlp),
            before_next=first_norms[index + 1],
        )

    embedding, learned = model.get_input_embeddings(), find(model, family.position_embedding)
    head = linear(model, ["lm_head"])
    return Weights(
        embedding=head.weight if embedding.weight is model.lm_head.weight else place(embedding.weight),
        embedding_scale=float(getattr(embedding, "scalar_embed_scale", 1)),
        position_embedding=None if learned is None else place(learned.weight),
        before_first=first_norms[0],
        layers=[read_layer(index, layer) for index, layer in enumerate(layers)],
        head=head,
        logit_cap=float(family.logit_cap(config) or 0),
    )
