"""From a GGUF model's metadata to the settings that its config.json had."""

from collections.abc import Callable

from foredraft.decoding.errors import StartupError
from foredraft.text.gguf.architectures import decoders, gemma, granite, hybrids
from foredraft.text.gguf.architectures.keys import Keys, Settings
from foredraft.text.gguf.model import GgufModel

# By `general.architecture`. The text part of Mistral Small 3 is a Llama.
ARCHITECTURES: dict[str, Callable[[Keys], Settings]] = {
    "exaone4": decoders.exaone4,
    "gemma2": gemma.gemma2,
    "gemma3": gemma.gemma3,
    "gemma4": gemma.gemma4,
    "glm4moe": decoders.glm4_moe,
    "gpt-oss": decoders.gpt_oss,
    "gpt2": decoders.gpt2,
    "granite": granite.granite,
    "granitehybrid": granite.granite_hybrid,
    "granitemoe": granite.granite_moe,
    "lfm2": hybrids.lfm2,
    "lfm2moe": hybrids.lfm2_moe,
    "llama": decoders.llama,
    "mistral3": decoders.llama,
    "nemotron_h": hybrids.nemotron_h,
    "nemotron_h_moe": hybrids.nemotron_h,
    "phi3": decoders.phi3,
    "qwen2": decoders.qwen2,
    "qwen3": decoders.qwen3,
    "qwen35": hybrids.qwen3_5,
    "qwen35moe": hybrids.qwen3_5_moe,
    "qwen3moe": decoders.qwen3_moe,
    "qwen3next": hybrids.qwen3_5_moe,
    "smollm3": decoders.smollm3,
}
_WITH_MTP = ("glm4moe", "nemotron_h_moe", "qwen35", "qwen35moe", "qwen3next")
_WITH_FUSED_QKV = ("gpt2", "phi3")  # In their originals too.


def read_settings(model: GgufModel) -> Settings:
    """The arguments of transformers' `AutoConfig.for_model`. Refuses a model that no family computes rightly."""
    name = _architecture(model)
    if not (embedding := model.tensors.get("token_embd.weight")):
        raise StartupError(f"{model.name} lacks the weight token_embd.weight")
    keys = Keys(model, name, has_mtp=name in _WITH_MTP)
    _refuse_other_layouts(keys, name)
    keys.require("attention.causal", True)
    settings = ARCHITECTURES[name](keys)
    keys.refuse_unread()
    return settings | {
        "vocab_size": embedding.shape[0],
        "tie_word_embeddings": "output.weight" not in model.tensors,
        # transformers' defaults for these may lie outside the vocabulary. The tokenizer has the true ones.
        **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id")),
    }


def _architecture(model: GgufModel) -> str:
    kind = model.get("general.type", str, "model")
    if kind == "mmproj" or model.get("general.architecture", str, None) == "clip":
        raise StartupError(f"{model.name} is an mmproj file, which only reads images or sound: name the model's own")
    if kind != "model":
        raise StartupError(f"{model.name} is a GGUF file of the type {kind!r}, and not a model")
    if (name := model.get("general.architecture", str)) not in ARCHITECTURES:
        supported = ", ".join(ARCHITECTURES)
        raise StartupError(f"{model.name} has the architecture {name!r:.40}; in GGUF, supported are {supported}")
    return str(name)


def _refuse_other_layouts(keys: Keys, architecture: str) -> None:
    """Refuses what the converter writes with options whose changes are not undone."""
    model = keys.model
    if rotation := next((key for key in model.metadata if key.startswith("prism.hadamard.")), None):
        raise StartupError(
            f"{model.name} sets {rotation!r:.60}, but weights with a rotation folded in are not supported"
        )
    if keys.get("block_count", int) > keys.layers and not keys.has("attn_norm.weight"):
        raise StartupError(f"{model.name} has only a model's MTP layers, which cannot run alone: name the model's own")
    # Gated DeltaNet has an `attn_qkv` too, but no `attn_output`.
    layers = zip(keys.layers_with("attn_qkv.weight"), keys.layers_with("attn_output.weight"), strict=True)
    if architecture not in _WITH_FUSED_QKV and any(map(all, layers)):
        raise StartupError(f"{model.name} was converted with --fuse-qkv, which is not supported: convert it without")
