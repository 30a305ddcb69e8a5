"""The readers of quantised safetensors, against each format's own library."""

import json
import re

import numpy as np
import pytest
import torch
from compressed_tensors import ModelCompressor
from compressed_tensors.entrypoints.convert.converters import AutoAWQConverter
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config, preset_name_to_scheme
from safetensors.torch import load_file, save_file

from foredraft.decoding.batch import Segment
from foredraft.decoding.errors import StartupError
from foredraft.models.backends.torch.runner import TorchRunner
from foredraft.models.families.registry import build_program, read_config
from foredraft.models.loading import load_target
from foredraft.models.program.operations import Linear
from foredraft.models.runner import forward
from foredraft.models.weights.checkpoint import Checkpoint
from foredraft.models.weights.formats.quantized_modules import replace_quantized
from foredraft.models.weights.matrix import FloatMatrix
from foredraft.models.weights.quantized import E2M1, E4M3, FACTOR_TYPES, INT4, INT8, Codebook
from foredraft.text.configs.quantization import read_schemes
from support import quantized_checkpoints, tiny
from support.quantized_checkpoints import WRITERS, compressed, gptq, pack_awq, pack_gptq, save_mixed

TOKENS = list(range(5, 26))
UP = "model.layers.1.mlp.up_proj"


def read(parts, config):
    tensors = {f"up.{leaf}": part.contiguous() for leaf, part in parts.items()}
    stored = replace_quantized("tiny", tensors, read_schemes("tiny", {"quantization_config": config}))
    assert list(stored) == ["up.weight"]
    return stored["up.weight"]


def written(writer, outputs=96, inputs=320):
    return writer.write(torch.randn(outputs, inputs, generator=torch.Generator().manual_seed(0)))


@pytest.mark.parametrize("name", WRITERS)
def test_the_weights_equal_those_of_the_formats_library(name):
    parts, expected = written(WRITERS[name])
    matrix = read(parts, WRITERS[name].config)
    assert expected.dtype == torch.float32
    assert torch.equal(matrix.dense(), expected)
    for rows in (range(1), range(3, 5), range(13, 59), range(90, 200), range(200, 210)):
        assert torch.equal(matrix.rows(rows).dense(), expected[rows.start : rows.stop])
        assert torch.equal(matrix.rows(rows).columns(range(52, 301)).dense(), expected[rows.start : rows.stop, 52:301])
    whole = matrix.read()
    assert len(whole.codes.unique()) >= (16 if whole.codebook.bits == 4 else 128)
    for factor in (*whole.scales, *whole.offsets):
        assert factor.values.dtype in FACTOR_TYPES
        assert factor.values.shape == (96, -(-320 // factor.span))


@pytest.mark.parametrize("bits", [4, 8])
def test_packed_words_that_are_not_full_are_read(bits):
    writer = compressed("pack-quantized", num_bits=bits, strategy="channel", symmetric=False)
    parts, expected = written(writer, 13, 45)
    assert torch.equal(read(parts, writer.config).dense(), expected)


@pytest.mark.parametrize(
    ("name", "codebook", "scales", "offsets", "is_reordered"),
    [
        ("fp8-ue8m0", E4M3, [torch.float8_e8m0fnu], [], False),
        ("w8a8", INT8, [torch.bfloat16], [], False),
        ("mxfp4", E2M1, [torch.float8_e8m0fnu], [], False),
        ("nvfp4", E2M1, [torch.float8_e4m3fn, torch.float32], [], False),
        ("gptq", INT4, [torch.float16], [], False),  # Its file has zero points, all the same.
        ("gptq-v2-8-ordered", INT8, [torch.float16], [], True),
        ("gptq-8", INT8, [torch.float16], [torch.float16, torch.int8], False),
        ("awq", Codebook(4), [torch.float16], [torch.float16, torch.int8], False),
    ],
)
def test_a_matrix_holds_no_more_than_its_file(name, codebook, scales, offsets, is_reordered):
    whole = read(written(WRITERS[name])[0], WRITERS[name].config).read()
    assert (whole.codebook, whole.sources is not None) == (codebook, is_reordered)
    assert [factor.values.dtype for factor in whole.scales] == scales
    assert [factor.values.dtype for factor in whole.offsets] == offsets


@pytest.mark.parametrize(("bits", "first", "last"), [(4, 3, 3), (4, 8, 9), (8, 7, 7)])
def test_zero_points_that_are_nearly_all_alike_are_kept(bits, first, last):
    codes, zeros = torch.arange(32 * 32).view(32, 32) % 2**bits, torch.tensor([first] * 31 + [last])[:, None]
    parts = pack_gptq(codes, zeros, bits, "gptq") | {"scales": torch.ones(1, 32)}
    assert torch.equal(read(parts, gptq(bits, 32).config).dense(), (codes - zeros).float())


# The bytes of `qweight` and `qzeros` that GPTQModel 7.7.0 and AutoAWQ 0.2.9 packed from the codes in the test below.
GPTQ_CODES = "50fa943e832dc761b650fa94e9832dc71cb650fa4fe9832d721cb650a54fe983"
RECORDED = [
    ("gptq", 4, GPTQ_CODES, "f27df06a"),
    ("gptq_v2", 4, GPTQ_CODES, "038f017c"),
    ("gptq", 8, "0055aaff3388dd2266bb005599ee33884499ee3377cc1166aaff4499dd2277cc", "32fffd87"),
    ("awq", 4, "602c935fb571e8a40ac63df95f1b824ea460d793f9b52ce84e0a713d935fc682", "f3c18070"),
]


@pytest.mark.parametrize(("version", "bits", "qweight", "qzeros"), RECORDED, ids=["gptq", "gptq_v2", "gptq 8", "awq"])
def test_words_from_the_packers_themselves_are_read(version, bits, qweight, qzeros):
    outputs, step = 32 // bits, 1 if bits == 4 else 17
    codes = (3 * torch.arange(outputs)[:, None] + 5 * torch.arange(8)) % 16 * step
    zeros = torch.tensor([3, 0, 15, 8, 1, 0, 12, 7])[:outputs, None] * step
    packed = pack_awq(codes, zeros) if version == "awq" else pack_gptq(codes, zeros, bits, version)
    assert [part.numpy().tobytes().hex() for part in packed.values()] == [qweight, qzeros]
    config = WRITERS["awq"].config if version == "awq" else gptq(bits, -1, version).config
    assert torch.equal(read(packed | {"scales": torch.ones(1, outputs)}, config).dense(), (codes - zeros).float())


@pytest.mark.parametrize("zero_point", [True, False])
def test_awq_equals_its_conversion_by_compressed_tensors(zero_point):
    parts, config = written(WRITERS["awq"])[0], WRITERS["awq"].config | {"zero_point": zero_point}
    if not zero_point:
        del parts["qzeros"]
    converter = AutoAWQConverter.from_autoawq_config(config)
    converted = converter.process({f"up.{leaf}": part for leaf, part in parts.items()})
    converted = {name.removeprefix("up."): part for name, part in converted.items()}
    theirs = read(converted, converter.update_config(None).model_dump(mode="json"))
    assert torch.equal(read(parts, config).dense(), theirs.dense())


def test_what_older_writers_stored_otherwise_is_read():
    def check(name, change):
        parts, expected = written(WRITERS[name])
        assert torch.equal(read(parts | change(parts), WRITERS[name].config).dense(), expected)

    check("fp8-ue8m0", lambda parts: {"weight_scale_inv": parts["weight_scale_inv"].view(torch.uint8)})
    check("fp8-tensor", lambda parts: {"weight_scale_inv": parts["weight_scale_inv"][0, 0]})
    check("fbgemm-fp8", lambda parts: {"weight_scale": parts["weight_scale"][:, 0]})
    check("w4a16", lambda _: {"weight_zero_point": torch.zeros(96, 5, dtype=torch.int8)})
    check("w4a16", lambda _: {"weight_g_idx": torch.full((320,), -1, dtype=torch.int32)})


def program_of(folder):
    checkpoint = Checkpoint(str(folder))
    return build_program(read_config(checkpoint), checkpoint.tensors(torch.float32))


def logits_of(runner):
    runner.reserve(2)
    return forward(runner, [Segment(TOKENS, 0, [0, 1], len(TOKENS))])


def assert_same_logits(folder, model):
    np.testing.assert_allclose(logits_of(TorchRunner(program_of(folder))), tiny.logits(model, TOKENS), atol=2e-4)


def test_each_of_joined_matrices_keeps_its_own_scale(tmp_path):
    model = tiny.model("qwen2")
    model.model.layers[0].self_attn.k_proj.weight.data *= 0.01
    model = quantized_checkpoints.save("fp8-tensor", tmp_path, model)
    query_key_value = next(op for op in program_of(tmp_path).operations if isinstance(op, Linear)).matrices
    assert len({matrix.read().scales[0].values[0].item() for matrix in query_key_value}) == 3
    assert_same_logits(tmp_path, model)


def test_a_model_of_mixed_precision_saved_by_compressed_tensors_is_read(tmp_path):
    model = tiny.model(hidden_size=128, head_dim=32, intermediate_size=128)
    presets = {"W4A16_ASYM": ["Linear"], "FP8": ["re:.*self_attn"], "W8A8": [UP], "W8A16": ["Embedding"]}
    groups = {name: preset_name_to_scheme(name, targets) for name, targets in presets.items()}
    cache = {"num_bits": 8, "type": "float"}
    config = QuantizationConfig(config_groups=groups, ignore=["lm_head"], kv_cache_scheme=cache)
    apply_quantization_config(model, config)
    for name, parameter in model.named_parameters():
        if name.endswith("scale"):
            parameter.data.uniform_(0.02, 0.04)
        elif name.endswith("weight_zero_point") and parameter.dtype == torch.int8 and "down_proj" in name:
            parameter.data.random_(-3, 3)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    tiny.save(model, tmp_path)
    compressor.update_config(tmp_path)
    assert {"input_scale", "k_scale"} < {name.split(".")[-1] for name in load_file(tmp_path / "model.safetensors")}

    compressor.decompress_model(model)
    tensors = Checkpoint(str(tmp_path)).tensors(torch.float32)
    for name, weight in model.named_parameters():
        if name.endswith(".weight"):
            assert torch.equal(tensors.read(name.removeprefix("model."), *weight.shape), weight), name
    assert not tensors.unread
    chosen = ["model.embed_tokens", "model.layers.0.self_attn.o_proj", "model.layers.0.mlp.down_proj", UP]
    assert [tensors.peek(f"{path}.weight").read().codebook for path in chosen] == [INT8, E4M3, Codebook(4), INT8]


def test_gptq_may_give_some_modules_other_settings(tmp_path):
    dynamic = {r"-:.*\.0\.": {}, r"+:.*\.mlp\.": {"bits": 8, "group_size": 64}}

    def writer_of(path):
        return None if ".1." not in path else gptq(8, 64) if "mlp" in path else gptq(4, 32)

    model = save_mixed(gptq(4, 32).config | {"dynamic": dynamic}, writer_of, tmp_path)
    assert isinstance(
        next(op for op in program_of(tmp_path).operations if isinstance(op, Linear)).matrices[0], FloatMatrix
    )
    assert_same_logits(tmp_path, model)


def test_modelopt_may_give_each_module_its_own_algorithm(tmp_path):
    writers = {UP: WRITERS["modelopt-nvfp4"], "lm_head": WRITERS["modelopt-fp8"]}
    layers = {path: {"quant_algo": writer.config["quant_algo"]} for path, writer in writers.items()}
    config = {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION", "quantized_layers": layers}
    assert_same_logits(tmp_path, save_mixed(config, writers.get, tmp_path))


def test_a_modules_tensors_may_lie_in_several_files(tmp_path):
    model = quantized_checkpoints.save("awq", tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    files = {name: f"model-{int(name.endswith('scales'))}.safetensors" for name in tensors}
    for file in set(files.values()):
        save_file({name: tensors[name] for name in files if files[name] == file}, tmp_path / file)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    (tmp_path / "model.safetensors").unlink()
    assert_same_logits(tmp_path, model)


@pytest.mark.parametrize("name", WRITERS)
def test_any_tensor_that_is_missing_or_of_another_shape_or_type_is_named(name):
    parts, config = written(WRITERS[name])[0], WRITERS[name].config
    parts = {leaf: part for leaf, part in parts.items() if leaf not in ("input_scale", "k_scale")}
    for leaf, part in parts.items():
        damaged = [parts | {leaf: torch.stack([part, part, part])}, parts | {leaf: part.to(torch.float64)}]
        if leaf != "g_idx" or config["desc_act"]:
            damaged.append({other: parts[other] for other in parts if other != leaf})
        for each in damaged:
            with pytest.raises(StartupError, match=rf"up\.{leaf.removesuffix('_inv')}(_inv)?\b"):
                read(each, config)


@pytest.mark.parametrize(
    ("name", "leaf", "tensor", "told"),
    [
        ("fp8-block", "weight_scale_inv", None, "lacks {}.weight_scale, "),
        ("fp8-block", "weight_scale_inv", torch.ones(2, 12), "{}.weight_scale_inv of .* is .2, 12., .* needs .12, 2."),
        ("fp8-block", "weight", torch.ones(192, 64).to(torch.float8_e5m2), "{}.weight of .* is float8_e5m2, "),
        ("fp8-block", "weight_scale", torch.ones(12, 2), "has {}.weight_scale, which is no part"),
        ("modelopt-fp8", "input_quantizer._pre_quant_scale", torch.ones(64), "has {}.input_quantizer._pre_quant_scale"),
        ("fp8-block", "weight_scale_inv", torch.full((12, 2), torch.inf), "{} has a scale that is not a finite"),
        ("nvfp4", "weight_global_scale", torch.tensor([torch.nan]), "{} has a scale that is not a finite"),
        ("awq", "weight", torch.ones(192, 64), "has {}.weight, which is no part"),
        ("gptq-ordered", "g_idx", torch.arange(64) // 33, "{}.g_idx of .* does not put 32 inputs in each group"),
    ],
)
def test_a_damaged_module_ends_the_start_with_one_line(tmp_path, name, leaf, tensor, told):
    quantized_checkpoints.save(name, tmp_path)
    tensors = load_file(tmp_path / "model.safetensors") | {f"{UP}.{leaf}": tensor}
    save_file({key: value.clone() for key, value in tensors.items() if value is not None}, tmp_path / "changed")
    (tmp_path / "changed").replace(tmp_path / "model.safetensors")
    with pytest.raises(StartupError, match=told.format(re.escape(UP))) as refusal:
        load_target(str(tmp_path))
    assert "\n" not in str(refusal.value)


@pytest.mark.parametrize("name", ["fp8-block", "w8a8", "nvfp4", "gptq"])
def test_codes_that_the_config_does_not_speak_of_are_refused(name):
    parts = written(WRITERS[name])[0]
    with pytest.raises(StartupError, match=r"^up\.q?weight\w* of tiny holds .* no quantization_config"):
        read(parts, None)
    with pytest.raises(StartupError, match=r"has up\.\w+, but its quantization_config does not quantise"):
        read(parts, {"quant_method": "compressed-tensors", "format": "dense", "kv_cache_scheme": {"num_bits": 8}})
