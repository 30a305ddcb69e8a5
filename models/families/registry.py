"""From a checkpoint's config to its family's program."""

import copy
import logging
from collections.abc import Collection
from pkgutil import resolve_name

import transformers

from foredraft.decoding.errors import StartupError, first_line
from foredraft.models.families.blocks import Config, Family
from foredraft.models.program.builder import Builder
from foredraft.models.program.operations import (
    OTHER_ACTIVATIONS,
    SLOPE_AND_CURVE,
    Activate,
    Conv,
    Experts,
    Operation,
    Route,
    Scan,
)
from foredraft.models.program.program import Program
from foredraft.models.runner import Shape
from foredraft.models.weights.checkpoint import Checkpoint
from foredraft.models.weights.tensors import Tensors, Weights
from foredraft.text.configs import mtp, supported

FAMILIES: dict[str, Family] = {
    model_type: resolve_name(f"{__package__}.{function}") for model_type, function in supported.FAMILIES.items()
}
MTP_FAMILIES: dict[str, Family] = {
    model_type: resolve_name(f"{__package__}.{function}") for model_type, function in mtp.FAMILIES.items()
}
_FIRST_FAMILIES = ("gemma3_text", "gpt2", "llama", "mistral", "qwen2", "qwen3")

logger = logging.getLogger(__name__)


def read_config(checkpoint: Checkpoint) -> Config:
    """transformers' config of the whole model, once it is known that a family computes its text part."""
    try:
        if checkpoint.is_gguf:
            config = transformers.AutoConfig.for_model(**copy.deepcopy(checkpoint.settings), is_from_gguf=True)
        else:
            config = transformers.AutoConfig.from_pretrained(checkpoint.folder, trust_remote_code=False)
    except Exception as error:  # A setting of the wrong kind can raise anything there.
        raise StartupError(f"transformers cannot read the config of {checkpoint.name}: {first_line(error)}") from error
    supported.check_model(checkpoint.name, config.to_dict())  # The file has passed, but a default may not.
    config.get_text_config().tie_word_embeddings = config.tie_word_embeddings  # The head belongs to the whole model.
    return config


def build_program(config: Config, tensors: Tensors, context_length: int | None = None) -> Program:
    """Records the model's program, for at most `context_length` positions. The matrices stay unread."""
    text = config.get_text_config()
    shape = Shape(text.vocab_size, served_context(tensors.model_name, text, context_length))
    is_first_release = is_of_first_release(config, tensors)
    builder = Builder(shape, tensors.dtype, portable=not is_first_release)
    FAMILIES[text.model_type](builder, text, Weights(tensors))
    if not is_first_release:
        refuse_unread(tensors)
    elif unread := tensors.unread:
        logger.warning("%s has %d weights that are not used, such as %s", tensors.model_name, len(unread), unread[0])
    return _with_possible_settings(tensors.model_name, builder.finish(text.num_hidden_layers))


def is_of_first_release(config: Config, tensors: Tensors) -> bool:
    """Whether release 0.1.0 served this family and format.

    Such a model keeps the RoPE tables of torch's math library, and an unread tensor in it is only a warning.
    """
    is_new_format = tensors.is_quantized or getattr(config, "is_from_gguf", False)
    return config.model_type in _FIRST_FAMILIES and not is_new_format


def build_mtp_program(config: Config, tensors: Tensors) -> Program:
    """Records the program of the model's MTP head. `tensors` may hold the model's own too."""
    text = config.get_text_config()
    builder = Builder(Shape(text.vocab_size, text.max_position_embeddings), tensors.dtype)
    MTP_FAMILIES[text.model_type](builder, text, Weights(tensors))
    of_a_head = ("mtp.", f"layers.{text.num_hidden_layers}.", f"blk.{text.num_hidden_layers}.")
    _refuse(f"the MTP head of {tensors.model_name}", [name for name in tensors.unread if name.startswith(of_a_head)])
    return _with_possible_settings(tensors.model_name, builder.finish())


def _with_possible_settings(name: str, program: Program) -> Program:
    if fault := next(filter(None, map(_impossible_settings, program.operations)), None):
        raise StartupError(f"the config of {name} has {fault}")
    return program


def _impossible_settings(operation: Operation) -> str | None:
    """What is wrong with settings that no weight's shape checks. A drafter's would reach the kernels untried."""
    if isinstance(operation, Activate | Experts | Conv) and not _is_known_activation(operation.function):
        return f"the activation {operation.function!r}, which transformers does not know"
    if isinstance(operation, Scan) and operation.heads.values % operation.heads.keys:
        return f"{operation.heads.values} recurrent heads, which cannot form {operation.heads.keys} equal groups"
    if isinstance(operation, Route):
        routing, experts = operation.routing, operation.inputs[0].width
        if not 0 < routing.kept_groups <= routing.groups or experts % routing.groups or routing.groups == experts > 1:
            return f"{experts} experts, which cannot be chosen from {routing.kept_groups} of {routing.groups} groups"
        if not 0 < routing.top_k <= (eligible := experts // routing.groups * routing.kept_groups):
            return f"{routing.top_k} experts for each row, out of {eligible} to choose from"
    return None


def _is_known_activation(function: object) -> bool:
    if not isinstance(function, str) or function in (*SLOPE_AND_CURVE, *OTHER_ACTIVATIONS):
        return True
    from transformers.activations import ACT2FN  # It takes seconds to import.

    return function in ACT2FN


def served_context(name: str, text: Config, context_length: int | None) -> int:
    """How many positions are served: `context_length` if the model has so many, or by default all that it has."""
    if context_length is not None and context_length > text.max_position_embeddings:
        longest = f"{name} has only {text.max_position_embeddings} positions"
        raise StartupError(f"context_length is {context_length}, but {longest}")
    return context_length or text.max_position_embeddings


def refuse_unread(tensors: Tensors, spare: Collection[str] = ()) -> None:
    """Refuses a variant with parts that its family does not compute, apart from the modules that are `spare`."""
    _refuse(tensors.model_name, [name for name in tensors.unread if name.partition(".")[0] not in spare])


def _refuse(owner: str, unread: list[str]) -> None:
    if unread:
        raise StartupError(f"{owner} has {len(unread)} weights that are not supported, such as {unread[0]}")
