"""Tiny GGUF files, written by the `gguf` package with the changes that llama.cpp's converter makes."""

import json

import gguf
import numpy as np

from support import tiny
from support.gguf_converter import converted

Type = gguf.GGMLQuantizationType
# Where a block has its float16 fields.
FLOAT16_FIELDS = {
    **dict.fromkeys(["Q8_0", "Q4_0", "Q5_0", "IQ4_NL", "IQ4_XS"], slice(0, 2)),
    **dict.fromkeys(["Q4_1", "Q5_1", "Q4_K", "Q5_K"], slice(0, 4)),
    "Q6_K": slice(208, 210),
}
EPSILONS = ("rms_norm_eps", "norm_eps", "layer_norm_epsilon")


def random_blocks(kind, rows, inputs):
    """(uint8 [rows, bytes], type): random in every bit, but with small finite scales."""
    weights, size = gguf.GGML_QUANT_SIZES[Type[kind]]
    random = np.random.default_rng(0)
    blocks = random.integers(0, 256, (rows, inputs // weights, size), dtype=np.uint8)
    scales = blocks[..., FLOAT16_FIELDS[kind]].view(np.float16)
    scales[:] = random.normal(0, 1e-3, scales.shape)
    return blocks.reshape(rows, -1), Type[kind]


def vocabulary(size=tiny.VOCAB_SIZE):
    """The keys for `tiny.tokenizer()`, padded to `size`."""
    model = json.loads(tiny.tokenizer().backend_tokenizer.to_str())["model"]
    tokens = sorted(model["vocab"], key=model["vocab"].get)
    padding = [f"[PAD{index}]" for index in range(len(tokens), size)]
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "gpt-2",
        "tokenizer.ggml.tokens": tokens + padding,
        "tokenizer.ggml.token_type": [3, 3] + [1] * (len(tokens) - 2) + [5] * len(padding),
        "tokenizer.ggml.merges": [" ".join(pair) for pair in model["merges"]],
        "tokenizer.ggml.bos_token_id": 0,
        "tokenizer.ggml.eos_token_id": 1,
        "tokenizer.chat_template": tiny.CHAT_TEMPLATE,
    }


def write(path, made=None, architecture="llama", keys=None, tensors=None, **writer_options):
    """Writes `made`, with other `keys` and `tensors` if given. A key or tensor that is None is left out.

    A key with a dot in front is the architecture's. A quantised tensor is a pair of its bytes and its type.
    """
    made = made or tiny.model()
    config = made.config
    shape = {
        ".block_count": config.num_hidden_layers,
        ".context_length": config.max_position_embeddings,
        ".embedding_length": config.hidden_size,
        ".attention.head_count": config.num_attention_heads,
    }
    if architecture == "gpt2":
        shape |= {".feed_forward_length": 4 * config.n_embd, ".attention.layer_norm_epsilon": config.layer_norm_epsilon}
    else:
        first_layer = config.per_layer_config[0] if architecture == "gemma4" else config
        rope = getattr(config, "rope_parameters", None) or {}
        epsilon, *_ = filter(None, (getattr(config, name, 0) for name in EPSILONS))
        shape |= {
            ".feed_forward_length": config.intermediate_size,
            ".attention.head_count_kv": first_layer.num_key_value_heads,
            ".attention.key_length": first_layer.head_dim,
            ".attention.layer_norm_rms_epsilon": epsilon,
            ".rope.freq_base": rope.get("full_attention", rope).get("rope_theta"),
        }
    path.parent.mkdir(parents=True, exist_ok=True)
    writer = gguf.GGUFWriter(path, architecture, **writer_options)
    for key, value in (shape | vocabulary(config.vocab_size) | (keys or {})).items():
        if value is not None:
            writer.add_key_value(
                architecture + key if key[0] == "." else key, value, gguf.GGUFValueType.get_type(value)
            )
    for name, tensor in (converted(made, architecture) | (tensors or {})).items():
        data, kind = tensor if isinstance(tensor, tuple) else (tensor, None)
        if data is not None:
            writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return str(path)
