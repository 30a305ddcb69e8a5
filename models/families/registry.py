"""From a checkpoint's config to its family's program. What no family computes rightly is refused here, by name."""

import logging
from collections.abc import Collection

import transformers

from foredraft.decoding.errors import StartupError
from foredraft.models.families import exaone4, gemma, gpt2, granite, llama, mistral, phi3, qwen, smollm3
from foredraft.models.families.blocks import Config, Family
from foredraft.models.families.rope import ROPE_TYPES
from foredraft.models.program.builder import Builder
from foredraft.models.program.program import Program
from foredraft.models.runner import Shape
from foredraft.models.weights.checkpoint import Checkpoint
from foredraft.models.weights.tensors import Tensors, Weights

# By the `model_type` of config.json.
FAMILIES: dict[str, Family] = {
    "exaone4": exaone4.exaone4,
    "gemma2": gemma.gemma2,
    "gemma3_text": gemma.gemma3,
    "gpt2": gpt2.gpt2,
    "granite": granite.granite,
    "granitemoehybrid": granite.granite_hybrid,
    "llama": llama.llama,
    "ministral": mistral.mistral,
    "mistral": mistral.mistral,
    "phi3": phi3.phi3,
    "qwen2": qwen.qwen2,
    "qwen3": qwen.qwen3,
    "smollm3": smollm3.smollm3,
}
# Models that also read images. Their `text_config` is of a family above, and that part is served.
MULTIMODAL = ("gemma3", "mistral3")
# Release 0.1.0 served these whatever else their files held, so an unread tensor is only a warning.
_LENIENT = ("gemma3_text", "gpt2", "llama", "mistral", "qwen2", "qwen3")
_UNSUPPORTED_OPTIONS = (
    "quantization_config",
    "use_bidirectional_attention",
    "add_cross_attention",
)

logger = logging.getLogger(__name__)


def read_config(checkpoint: Checkpoint) -> Config:
    """transformers' config of the whole model, once it is known that a family computes its text part."""
    name = checkpoint.name
    _check_architecture(name, checkpoint.settings.get("model_type"), (*FAMILIES, *MULTIMODAL))
    config = transformers.AutoConfig.from_pretrained(checkpoint.folder)
    _check_architecture(name, config.get_text_config().model_type, tuple(FAMILIES))
    for part in (config, config.get_text_config()):
        check_options(name, part)
    config.get_text_config().tie_word_embeddings = config.tie_word_embeddings  # The head belongs to the whole model.
    return config


def build_program(config: Config, tensors: Tensors, context_length: int | None = None) -> Program:
    """Records the model's program, for at most `context_length` positions. The matrices stay unread."""
    text = config.get_text_config()
    if context_length is not None and context_length > text.max_position_embeddings:
        longest = f"{tensors.model_name} has only {text.max_position_embeddings} positions"
        raise StartupError(f"context_length is {context_length}, but {longest}")
    builder = Builder(Shape(text.vocab_size, context_length or text.max_position_embeddings), tensors.dtype)
    FAMILIES[text.model_type](builder, text, Weights(tensors))
    if config.model_type not in _LENIENT:
        refuse_unread(tensors)
    elif unread := tensors.unread:
        logger.warning("%s has %d weights that are not used, such as %s", tensors.model_name, len(unread), unread[0])
    return builder.finish(text.num_hidden_layers)


def refuse_unread(tensors: Tensors, spare: Collection[str] = ()) -> None:
    """Refuses a variant with parts that its family does not compute, apart from the modules that are `spare`."""
    if unread := [name for name in tensors.unread if name.partition(".")[0] not in spare]:
        count = f"{len(unread)} weights that are not supported"
        raise StartupError(f"{tensors.model_name} has {count}, such as {unread[0]}")


def check_options(name: str, config: Config) -> None:
    for option in _UNSUPPORTED_OPTIONS:
        if getattr(config, option, None):
            raise StartupError(f"{name} sets {option}, which is not supported")
    if config.model_type == "granitemoehybrid" and config.num_local_experts:
        raise StartupError(f"{name} sets num_local_experts, and experts are not supported")
    if not getattr(config, "is_causal", True):
        raise StartupError(f"{name} turns is_causal off, which is not supported")
    for kind in getattr(config, "layer_types", None) or ():
        if kind not in ("full_attention", "sliding_attention"):
            raise StartupError(f"{name} has layers of type {kind!r}, which are not supported")
    rope = getattr(config, "rope_parameters", None) or {}
    for parameters in [rope] if "rope_type" in rope else filter(None, rope.values()):
        if (kind := parameters["rope_type"]) not in ROPE_TYPES:
            raise StartupError(f"{name} uses {kind!r} RoPE scaling; supported are {', '.join(ROPE_TYPES)}")


def _check_architecture(name: str, model_type: str | None, supported: tuple[str, ...]) -> None:
    if model_type not in supported:
        raise StartupError(f"{name} has the architecture {model_type!r}; supported are {', '.join(sorted(supported))}")
