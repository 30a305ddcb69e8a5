"""transformers' names for the tensors of each GGUF architecture.

A table's key is a module, such as `attn_q` for its weight and its bias, or else one tensor's whole name. In a value,
the braces take the number of an expert.
"""

from typing import NamedTuple

Table = dict[str, str]

_OUTSIDE = {"token_embd": "embed_tokens", "output_norm": "norm", "output": "lm_head"}


class Names(NamedTuple):
    in_layers: Table
    outside: Table = _OUTSIDE
    layers: str = "layers"
    # For a family that keeps its MTP head apart from the layers: the whole names of what only that head has.
    mtp: Table | None = None

    def original(self, name: str, layer: int | None) -> str:
        """transformers' name for a tensor of that layer, or of none. One that it has no name for keeps its own."""
        table, (module, _, part) = self.outside if layer is None else self.in_layers, name.rpartition(".")
        found = table.get(name) or (f"{table[module]}.{part}" if module in table else None)
        if layer is None:
            return found or name
        return f"{self.layers}.{layer}.{found}" if found else f"blk.{layer}.{name}"

    def original_in_mtp(self, name: str, layer: int | None) -> str:
        """As `original`, where the layer is the first MTP layer."""
        if self.mtp is None or layer is None:
            return self.original(name, layer)
        if own := self.mtp.get(name.removesuffix(".weight")):
            return f"{own}.weight"
        return self.original(name, layer).replace(f"{self.layers}.{layer}.", "mtp.layers.0.")


def _under(module: str, table: Table) -> Table:
    return {name: f"{module}.{original}" for name, original in table.items()}


def _mlp(module: str, suffix: str = "") -> Table:
    return {f"ffn_{matrix}{suffix}": f"{module}.{matrix}_proj" for matrix in ("gate", "up", "down")}


def _experts(module: str, router: str = "gate") -> Table:
    return {"ffn_gate_inp": f"{module}.{router}"} | _mlp(f"{module}.experts.{{}}", "_exps")


def _granite_mlp(suffix: str) -> Table:
    """The names in Granite's shared MLP.

    The converter cuts `input_linear` into its halves, and each may then be quantised in another way.
    """
    halves = {f"ffn_gate{suffix}.weight": "input_linear.weight.0", f"ffn_up{suffix}.weight": "input_linear.weight.1"}
    return _under("shared_mlp", halves | {f"ffn_down{suffix}": "output_linear"})


_ATTENTION = {
    **{"attn_q": "q_proj", "attn_k": "k_proj", "attn_v": "v_proj", "attn_output": "o_proj"},
    **{"attn_q_norm": "q_norm", "attn_k_norm": "k_norm", "attn_sinks.weight": "sinks"},
}
_SCAN = {"ssm_conv1d": "conv1d", "ssm_dt.bias": "dt_bias", "ssm_a": "A_log", "ssm_norm": "norm", "ssm_out": "out_proj"}
_MAMBA2 = _SCAN | {"ssm_in": "in_proj", "ssm_d": "D"}
_DELTA_NET = _SCAN | {
    **{"attn_qkv": "in_proj_qkv", "attn_gate": "in_proj_z"},
    **{"ssm_beta": "in_proj_b", "ssm_alpha": "in_proj_a"},
}

_ATTENDING = _under("self_attn", _ATTENTION) | {"attn_norm": "input_layernorm"}
_LLAMA = _ATTENDING | _mlp("mlp") | _experts("mlp") | {"ffn_norm": "post_attention_layernorm"}
# Newer architectures have transformers' name for the norm before the MLP, and Gemma has it for the same module.
_NEWER = _ATTENDING | _mlp("mlp") | _experts("mlp") | {"post_attention_norm": "post_attention_layernorm"}
_POST_NORMS = _NEWER | {"ffn_norm": "pre_feedforward_layernorm", "post_ffw_norm": "post_feedforward_layernorm"}
_PHI3 = _LLAMA | {"attn_qkv": "self_attn.qkv_proj", "ffn_up": "mlp.gate_up_proj"}
_GLM4 = {
    **_NEWER,
    **_mlp("mlp.shared_experts", "_shexp"),
    "exp_probs_b.bias": "mlp.gate.e_score_correction_bias",
    **{f"nextn.{module}": module for module in ("enorm", "hnorm", "eh_proj", "embed_tokens")},
    **{f"nextn.shared_head_{module}": f"shared_head.{module}" for module in ("norm", "head")},
}
_GPT_OSS = _NEWER | {
    "ffn_gate_inp": "mlp.router",
    "ffn_gate_up_exps.bias": "mlp.experts.gate_up_proj_bias",
    "ffn_down_exps.bias": "mlp.experts.down_proj_bias",
}
_GRANITE = {
    **_LLAMA,
    **_under("mamba", _MAMBA2),
    **_experts("block_sparse_moe", "router"),
    **_granite_mlp(""),  # With no experts beside it.
    **_granite_mlp("_shexp"),
}
_QWEN_HYBRID = {
    **_NEWER,
    **_under("linear_attn", _DELTA_NET),
    **_mlp("mlp.shared_expert", "_shexp"),
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
}
_QWEN_MTP = {
    **{"nextn.enorm": "mtp.pre_fc_norm_embedding", "nextn.hnorm": "mtp.pre_fc_norm_hidden"},
    **{"nextn.eh_proj": "mtp.fc", "nextn.shared_head_norm": "mtp.norm"},
}

_GEMMA4 = Names(
    {
        **_POST_NORMS,
        **_mlp("experts.{}", "_exps"),
        "ffn_gate_inp": "router.proj",
        "ffn_gate_inp.scale": "router.scale",
        "ffn_down_exps.scale": "router.per_expert_scale",
        "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
        "post_ffw_norm_1": "post_feedforward_layernorm_1",
        "post_ffw_norm_2": "post_feedforward_layernorm_2",
        "inp_gate": "per_layer_input_gate",
        "proj": "per_layer_projection",
        "post_norm": "post_per_layer_input_norm",
        "layer_output_scale.weight": "layer_scalar",
    },
    {
        **_OUTSIDE,
        "per_layer_token_embd": "embed_tokens_per_layer",
        "per_layer_model_proj": "per_layer_model_projection",
        "per_layer_proj_norm": "per_layer_projection_norm",
    },
)
_GPT2 = Names(
    {
        **{"attn_norm": "ln_1", "attn_qkv": "attn.c_attn", "attn_output": "attn.c_proj"},
        **{"ffn_norm": "ln_2", "ffn_up": "mlp.c_fc", "ffn_down": "mlp.c_proj"},
    },
    _OUTSIDE | {"token_embd": "wte", "position_embd": "wpe", "output_norm": "ln_f"},
    layers="h",
)
_LFM2 = Names(
    {
        **{"attn_norm": "operator_norm", "ffn_norm": "ffn_norm"},
        **_under("self_attn", _ATTENTION),
        **_under("self_attn", {"attn_output": "out_proj", "attn_q_norm": "q_layernorm", "attn_k_norm": "k_layernorm"}),
        **{f"shortconv.{module}": f"conv.{module}" for module in ("in_proj", "conv", "out_proj")},
        **_under("feed_forward", {"ffn_gate": "w1", "ffn_up": "w3", "ffn_down": "w2"}),
        **_experts("feed_forward"),
        "exp_probs_b.bias": "feed_forward.expert_bias",
    },
    {"token_embd": "embed_tokens", "token_embd_norm": "embedding_norm", "output": "lm_head"},
)
_NEMOTRON_H = Names(
    {
        "attn_norm": "norm",
        **_under("mixer", _ATTENTION | _MAMBA2),
        **_mlp("mixer"),
        **_experts("mixer"),
        **_mlp("mixer.shared_experts", "_shexp"),
        "exp_probs_b.bias": "mixer.gate.e_score_correction_bias",
        "ffn_latent_down": "mixer.fc1_latent_proj",
        "ffn_latent_up": "mixer.fc2_latent_proj",
    },
    _OUTSIDE | {"token_embd": "embeddings", "output_norm": "norm_f"},
)

# By `general.architecture`.
NAMES = {
    **dict.fromkeys(("granite", "llama", "mistral3", "qwen2", "qwen3", "qwen3moe", "smollm3"), Names(_LLAMA)),
    **dict.fromkeys(("exaone4", "gemma2", "gemma3"), Names(_POST_NORMS)),
    **dict.fromkeys(("granitehybrid", "granitemoe"), Names(_GRANITE)),
    **dict.fromkeys(("lfm2", "lfm2moe"), _LFM2),
    **dict.fromkeys(("nemotron_h", "nemotron_h_moe"), _NEMOTRON_H),
    **dict.fromkeys(("qwen35", "qwen35moe", "qwen3next"), Names(_QWEN_HYBRID, mtp=_QWEN_MTP)),
    "gemma4": _GEMMA4,
    "glm4moe": Names(_GLM4),
    "gpt-oss": Names(_GPT_OSS),
    "gpt2": _GPT2,
    "phi3": Names(_PHI3),
}
