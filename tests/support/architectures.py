"""A tiny random model of any architecture in transformers, and how far a runner's logits are from that model's."""

import copy
import random
import re

import numpy as np
import torch
from transformers import (
    CONFIG_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedConfig,
)

from foredraft.decoding.batch import Segment, StateSizes, StateUse
from foredraft.models.runner import forward
from support import tiny
from support.operations import in_pieces

NAMED_TOKENS = 7  # The ids that a config names, such as an image's placeholder, are all below this.
TOKENS = random.Random(1).choices(range(NAMED_TOKENS, tiny.VOCAB_SIZE), k=120)
LAYERS = 4
# Where windows, chunks and the like begin to matter: past the probes of the checks at load, and well within TOKENS.
THRESHOLD = 56
MOST_PARAMETERS = 100_000_000

# By the pattern of a setting's name, its value in a tiny model. The first match counts.
_SIZES = {
    r"(.*_)?vocab_size(_per_layer_input)?": tiny.VOCAB_SIZE,
    r"max_position_embeddings|n_positions|max_seq_len|max_target_positions|n_ctx": tiny.CONTEXT,
    r"sliding_window(_size)?|window_size|attention_chunk_size|floor_scale|index_topk|keep_window_size": THRESHOLD,
    r"original_max_position_embeddings": THRESHOLD,
    r"num_(hidden_|decoder_|encoder_)?layers|n_layers?|(de|en)coder_layers|depth": LAYERS,
    r"hidden_size|d_model|n_embd|emb_dim|embed_dim|embedding_(size|dim)": 64,
    r"word_embed_proj_dim|(out|output)_hidden_size": 64,
    r"(.*_)?(intermediate_size(_mlp)?|ffn_dim|ffn_hidden_size)|n_inner|d_inner|dff|d_ff": 48,
    r"linear_num_(key|value)_heads|mamba_(n|num)_heads": 4,
    r"(swa_|num_global_)?(num_)?(key_value|kv)_heads|kv_n_heads": 2,
    r"(.*_)?attention_heads|n_heads?|num_heads|index_n_heads": 4,
    r"qk_(rope|nope)_head_dim|rotary_dim": 8,
    r"v_head_dim": 24,
    r"(.*_)?head_dim|kv_channels|.*_lora_rank|laurel_rank|hidden_size_per_layer_input": 16,
    r"mamba_d_state|ssm_state_size|state_size|(mamba_)?chunk_size": 16,
    r"num_experts_per_tok(en)?|moe_top_?k|moe_k|top_k_experts": 2,
    r"(moe_)?num_(local_)?experts|n_routed_experts|zero_expert_num": 8,
    r"n_groups?|num_expert_group|topk_group|mamba_n_groups|first_k_dense_replace|num_dense_layers": 1,
    r"encoder_hash_byte_group_vocab|hidden_size_global": 64,
    r"num_kv_shared_layers|num_nextn_predict_layers": 0,
}
# Some configs have no default for these.
_NEEDED = ("head_dim", "num_key_value_heads", "num_experts_per_tok", "n_routed_experts")
_MLA = {"num_key_value_heads": 4}
_INDEXER = {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 16, "indexer_compress_ratio": 4}
_QWEN4 = _INDEXER | {"indexer_budget": THRESHOLD}
_SECTIONS = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}
_MROPE = {"text_config": {"rope_parameters": _SECTIONS}}
_NO_WINDOW = {"text_config": {"sliding_window": None}}
# What an architecture needs besides, for its sizes to fit together or for its own features to be on.
_SPECIAL = {
    **dict.fromkeys(("glm46v", "glm4v", "glm_ocr", "glmga", "paddleocr_vl", "qwen2_5_vl", "qwen2_vl"), _MROPE),
    "cohere_compass_text": {"rope_parameters": {"full_attention": _SECTIONS}},
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 1.0}},
    "dory": {"n_input_layers": 1, "n_recurrent_layers": 2, "n_output_layers": 1},
    "dots1": {"n_shared_experts": 1},
    "dots3_note": {
        "vision_config": {"adapter_in_dim": 64, "adapter_out_dim": 64},
        "audio_config": {"adapter_out_dim": 64, "adapter_input_size": 64, "downsample_hidden_size": 16},
    },
    "emu3": {"vocabulary_map": {"<image>": 2, "<|extra_200|>": 3}, "vq_config": {"base_channels": 32, "embed_dim": 4}},
    "gemma3n_text": {"num_kv_shared_layers": 2, "layer_types": ["sliding_attention", "full_attention"] * 2},
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"] * 2},
    "kolibri1_1": {"index_layers": [3], "kv_source_layers": [0, 1, 2, 3], "index_num_heads": 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "longcat_flash": {"head_dim": 8, "num_layers": 2},
    "mamba2": {"num_heads": 8},
    "qwen4_exp": {"text_config": _QWEN4},
    "qwen4_exp_text": _QWEN4,
    **dict.fromkeys(("qwen3_omni_moe_thinker", "qwen3_vl_moe"), _NO_WINDOW),
    "reformer": {"axial_pos_embds_dim": [32, 32], "axial_pos_shape": [16, 32]},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"layers_block_type": ["linear_attention", "hybrid"] * 2},
    "zaya": {"num_experts_per_tok": 1},
}


def config(model_type, **overrides):
    kind = CONFIG_MAPPING[model_type]
    return kind(**_merged(_shrunk(kind()), copy.deepcopy(_SPECIAL.get(model_type, {})) | overrides))


def _shrunk(default):
    """The arguments for a tiny config. Those that follow from others, such as lists by layer, are left to it."""
    settings, arguments = default.to_dict(), {}
    layers = getattr(default, "num_hidden_layers", None)
    for name, value in settings.items():
        size = next((size for pattern, size in _SIZES.items() if re.fullmatch(pattern, name)), None)
        if isinstance(part := vars(default).get(name), PreTrainedConfig):
            arguments[name] = _shrunk(part) | ({"model_type": part.model_type} if part.model_type else {})
        elif type(value) is int and size is not None:
            arguments[name] = size if value else 0
        elif value is None and name in _NEEDED:
            arguments[name] = size
        elif name == "is_decoder":
            arguments[name] = True
        elif type(value) is int and re.fullmatch(r".*_token_(id|index)", name):
            arguments[name] = value % NAMED_TOKENS
        elif isinstance(value, list) and len(value) == layers:
            arguments[name] = _with_every_kind(value)
        elif name == "rope_parameters" and value and "original_max_position_embeddings" in value:
            arguments[name] = value | {"original_max_position_embeddings": THRESHOLD}
    if "mrope_section" in (rope := settings.get("rope_parameters") or {}):
        arguments["rope_parameters"] = rope | {"mrope_section": _SECTIONS["mrope_section"]}
    if "sliding_window" in settings and "layer_types" not in settings:
        arguments["sliding_window"] = THRESHOLD
    if "kv_lora_rank" in settings:  # Latent attention has a key for each head, and derives the sizes of a head.
        arguments = {
            name: value for name, value in (arguments | _MLA).items() if not re.fullmatch("(qk_)?head_dim", name)
        }
    return arguments


def _with_every_kind(by_layer):
    """The first layers of a list, ending with the kinds that only later ones have."""
    later = [kind for kind in dict.fromkeys(map(str, by_layer)) if kind not in map(str, by_layer[:LAYERS])][:2]
    kinds = {str(kind): kind for kind in by_layer}
    return (by_layer * LAYERS)[: LAYERS - len(later)] + [kinds[kind] for kind in later]


def _merged(settings, changes):
    nested = {name for name in changes if name.endswith("_config") and name in settings}
    return settings | changes | {name: _merged(settings[name], changes[name]) for name in nested}


def model(model_type, **overrides):
    """Every weight is random, and so is every buffer that a checkpoint holds, such as a router's bias."""
    made = config(model_type, **overrides)
    has_images = type(made) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING  # Then a real checkpoint holds both parts.
    loader = AutoModelForImageTextToText if has_images else AutoModelForCausalLM
    with torch.device("meta"):
        count = loader.from_config(copy.deepcopy(made)).num_parameters()
    if count > MOST_PARAMETERS:
        raise ValueError(f"it still has {count} parameters")
    torch.manual_seed(0)
    built = tiny.randomize(loader.from_config(made, attn_implementation="eager", dtype=torch.float32))
    saved = built.state_dict()
    for name, buffer in built.named_buffers():
        if name in saved and buffer.is_floating_point() and buffer.ndim < 2:
            buffer += 0.1 * torch.randn(buffer.shape)
    return built


@torch.no_grad()
def stock_logits(made, tokens=TOKENS):
    return made(input_ids=torch.tensor([tokens]), use_cache=False).logits[0].float().numpy()


def error(runner, expected):
    """The largest difference from the logits of TOKENS, as a share of their deviation.

    The text is read in random pieces, with rollbacks and batch mates. Then its start is read beside all of it.
    """
    runs = [in_pieces(runner, seed, TOKENS) for seed in range(2)]
    runner.reserve(9, StateSizes(slots=2))
    whole = Segment(TOKENS, 0, range(8), len(TOKENS), state=StateUse(None, (), 0, len(TOKENS)))
    both = forward(runner, [whole, Segment(TOKENS[:9], 0, [8], 9, state=StateUse(None, (), 1, 9))])
    runs += [both[:-9], both[-9:]]
    return float(np.max([np.abs(run - expected[: len(run)]).max() for run in runs]) / expected.std())
