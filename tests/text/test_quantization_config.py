import pytest

from foredraft.decoding.errors import StartupError
from foredraft.text.configs import drafters, supported
from foredraft.text.configs.quantization import Layout, Scheme, read_schemes

GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 128, "version": "gemm"}
FP8 = {"quant_method": "fp8"}


def compressed(stored_as="pack-quantized", **weights):
    group = {"targets": ["Linear"], "weights": {"num_bits": 4, "strategy": "group", "group_size": 128} | weights}
    return {"quant_method": "compressed-tensors", "format": stored_as, "config_groups": {"group_0": group}}


def schemes(config):
    return read_schemes("tiny", {"quantization_config": config})


@pytest.mark.parametrize(
    ("config", "told"),
    [
        ({"quant_method": "bitsandbytes"}, "quant_method 'bitsandbytes'; supported are awq, compressed-tensors"),
        ({"quant_method": "quark"}, "quant_method 'quark'"),
        ({"bits": 4, "group_size": 64}, "quant_method None"),
        (GPTQ | {"bits": 3}, "bits 3; supported are 4, 8"),
        (GPTQ | {"group_size": 48}, "group_size 48"),
        (GPTQ | {"group_size": 0}, "group_size 0"),
        (GPTQ | {"checkpoint_format": "marlin"}, "format 'marlin'"),
        (GPTQ | {"is_marlin_format": True}, "is_marlin_format"),
        (GPTQ | {"pack_dtype": "int16"}, "pack_dtype 'int16'"),
        (GPTQ | {"rotation": "hadamard"}, "rotation"),
        (GPTQ | {"dynamic": {"+:.*mlp": {"bits": 2}}}, "bits 2"),
        (AWQ | {"version": "GEMV"}, "version 'gemv'; supported is gemm"),
        (AWQ | {"backend": "llm-awq"}, "'llm-awq'"),
        (AWQ | {"bits": 8}, "bits 8"),
        (FP8 | {"fmt": "e5m2"}, "fmt 'e5m2'"),
        (FP8 | {"scale_fmt": "e4m3"}, "scale_fmt 'e4m3'"),
        (FP8 | {"weight_block_size": [128, 8]}, "weight_block_size of width 8"),
        (FP8 | {"weight_block_size": [0, 128]}, r"weight_block_size \[0, 128\]"),
        (FP8 | {"weight_scale_semantics": "inverse"}, "weight_scale_semantics"),
        ({"quant_method": "modelopt", "quant_algo": "W4A8_AWQ"}, "quant_algo 'W4A8_AWQ'"),
        ({"quant_algo": "NVFP4", "group_size": 32}, "group_size 32"),
        (compressed(num_bits=3), "pack-quantized weights of the type 'int3'"),
        (compressed("marlin-24"), "format 'marlin-24'"),
        (compressed("dense"), "format 'dense'"),
        (compressed(strategy="attn_head"), "strategy 'attn_head'"),
        (compressed(strategy="block", block_structure=[128, 128]), "blocks of the type 'int4'"),
        (compressed("nvfp4-pack-quantized", type="float"), "group_size 128; supported is 16"),
        (compressed("float-quantized", type="float", num_bits=8, symmetric=False), "asymmetric weights"),
        (compressed() | {"transform_config": {"config_groups": {"u": {"type": "hadamard"}}}}, "transform_config"),
        (compressed() | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "'sparse-24-bitmask'"),
        (compressed() | {"config_groups": ["W4A16"]}, r"config_groups \['W4A16'\]; supported is an object"),
        (GPTQ | {"dynamic": {"+:(": {}}}, "pattern that cannot be read"),
        (GPTQ | {"dynamic": {"+:a": 4}}, r"\+:a 4; supported is an object"),
        (compressed() | {"config_groups": {"a": {"weights": True}}}, "weights True"),
        (compressed() | {"config_groups": {"a": {"weights": {"num_bits": 4}, "targets": [1]}}}, r"targets \[1\]"),
        (FP8 | {"weight_block_size": 128}, "weight_block_size 128"),
        (GPTQ | {"group_size": 2**64}, f"group_size {2**64}"),
        ("awq", "the value 'awq'"),
    ],
)
def test_what_no_reader_takes_is_refused_by_name(config, told):
    text = {"model_type": "llama", "quantization_config": config}
    for settings in (text, {"model_type": "mistral3", "text_config": text}):
        with pytest.raises(StartupError, match=f"^tiny has a quantization_config .*{told}"):
            supported.check_model("tiny", settings)


@pytest.mark.parametrize(
    ("config", "scheme"),
    [
        (GPTQ | {"format": "gptq_v2", "group_size": -1, "desc_act": True}, Scheme(Layout.GPTQ_V2, 4, None, 1, True)),
        (
            {"quant_method": "AWQ", "w_bit": 4, "q_group_size": 64, "version": "GEMM"},
            Scheme(Layout.AWQ, 4, 64, 1, True),
        ),
        ({"quant_algo": "NVFP4", "producer": {"name": "modelopt"}}, Scheme(Layout.MODELOPT_NVFP4, 4, 16)),
        (compressed(actorder="weight"), Scheme(Layout.PACKED_INTEGERS, 4, 128)),
        (compressed() | {"sparsity_config": {"format": "dense"}}, Scheme(Layout.PACKED_INTEGERS, 4, 128)),
    ],
)
def test_other_spellings_are_understood(config, scheme):
    assert schemes(config).of("model.layers.0.mlp.up_proj") == scheme


def test_a_name_comes_before_a_pattern_and_that_before_a_class():
    targets = {32: "Linear", 64: "re:.*mlp", 96: "layers.0.mlp.up_proj", 128: "Embedding"}
    groups = {
        size: {"targets": [name], "weights": {"num_bits": 4, "group_size": size}} for size, name in targets.items()
    }
    found = schemes(compressed() | {"config_groups": groups})
    modules = ["lm_head", "layers.1.mlp.up_proj", "layers.0.mlp.up_proj", "model.embed_tokens"]
    assert [found.of(module).group_size for module in modules] == list(targets)


def test_a_block_drafter_must_be_unquantised():
    with pytest.raises(StartupError, match="block drafter must be unquantised"):
        drafters.check_drafter("tiny", drafters.Kind.BLOCK, {"dflash_config": {}, "quantization_config": GPTQ})
