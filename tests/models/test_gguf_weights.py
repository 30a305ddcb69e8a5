import gguf
import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from foredraft.decoding.errors import StartupError
from foredraft.models import selfcheck
from foredraft.models.backends.torch.runner import TorchRunner
from foredraft.models.families.registry import build_program, read_config
from foredraft.models.weights.checkpoint import Checkpoint
from support import gguf_files, tiny
from support.gguf_cases import DENSE_CASES
from support.gguf_converter import converted
from support.gguf_files import Type, random_blocks, write

LENGTH = 40
TOKENS = selfcheck.probe_tokens(tiny.VOCAB_SIZE, LENGTH)


def logits(name):
    checkpoint = Checkpoint(name)
    program = build_program(read_config(checkpoint), checkpoint.tensors(torch.float32))
    return selfcheck.probe_logits(TorchRunner(program), LENGTH)


@pytest.mark.parametrize("kind", gguf_files.FLOAT16_FIELDS)
def test_each_type_equals_the_formats_own_library(tmp_path, kind):
    blocks = random_blocks(kind, 7, 768)
    name = write(tmp_path / "m.gguf", tensors={"blk.0.ffn_down.weight": blocks})
    matrix = Checkpoint(name).tensors(torch.float32).matrix("layers.0.mlp.down_proj.weight", 7, 768)
    expected = gguf.quants.dequantize(*blocks)
    assert np.array_equal(matrix.dense(), expected)
    assert np.array_equal(matrix.rows(range(2, 5)).columns(range(288, 600)).dense(), expected[2:5, 288:600])
    assert np.array_equal(matrix.dense(), expected), "a read has written to the mapped file"
    small = [(torch.int8, 16 if kind == "Q6_K" else 32)]
    factors = [(torch.float16, 256), *small] if kind.endswith(("_K", "_XS")) else [(torch.float16, 32)]
    assert [(factor.values.dtype, factor.span) for factor in matrix.read().scales] == factors


def test_mxfp4_equals_the_formats_own_library_and_a_nan_is_refused(tmp_path):
    def read(blocks):
        name = write(tmp_path / "m.gguf", tensors={"output.weight": (blocks, Type.MXFP4)})
        return Checkpoint(name).tensors(torch.float32).matrix("lm_head.weight", len(blocks), 32).dense()

    blocks = np.random.default_rng(0).integers(0, 256, (256, 17), dtype=np.uint8)
    blocks[:, 0] = range(256)
    assert np.array_equal(read(blocks[:253]), gguf.quants.dequantize(blocks[:253], Type.MXFP4))  # The next overflow.
    with pytest.raises(StartupError, match="has a scale that is not a finite number"):
        read(blocks)


@pytest.mark.parametrize(("kind", "dtype"), [(Type.F16, torch.float16), (Type.BF16, torch.bfloat16)])
def test_sixteen_bit_matrices_are_served_as_they_are(tmp_path, kind, dtype):
    made = tiny.model().to(dtype).float()
    matrices = {name: each for name, each in converted(made, "llama").items() if each.ndim == 2}
    stored = {name: (gguf.quants.quantize(each, kind), kind) for name, each in matrices.items()}
    tensors = Checkpoint(write(tmp_path / "m.gguf", made, tensors=stored)).tensors()
    assert (tensors.dtype, tensors.is_quantized) == (dtype, False)
    for name, parameter in made.named_parameters():
        assert torch.equal(tensors.peek(name).float(), parameter), name


@pytest.mark.parametrize("variant", DENSE_CASES)
def test_a_converted_model_gives_the_originals_logits(tmp_path, variant):
    architecture, family, settings, keys, factors = DENSE_CASES[variant]
    made = tiny.model(family, **settings)
    if variant == "llama 3":
        factors = {"rope_freqs.weight": (5e4 ** -(torch.arange(8) / 8) / made.model.rotary_emb.inv_freq).numpy()}
    name, expected = write(tmp_path / "m.gguf", made, architecture, keys, factors), tiny.logits(made, TOKENS)
    np.testing.assert_allclose(logits(name), expected, atol=1e-4)

    checkpoint = Checkpoint(name)
    rebuilt, tensors = AutoModelForCausalLM.from_config(read_config(checkpoint)).eval(), checkpoint.tensors()
    for full_name, parameter in rebuilt.named_parameters():
        parameter.data = tensors.peek(full_name)
    np.testing.assert_allclose(tiny.logits(rebuilt, TOKENS), expected, atol=1e-4)


@pytest.mark.parametrize("architecture", ["llama", "gpt2"])
def test_mixed_types_are_their_dequantised_weights_in_the_originals_order(tmp_path, architecture):
    made = tiny.model(architecture, intermediate_size=128)
    matrices = {name: each for name, each in converted(made, architecture).items() if each.ndim == 2}
    kinds = [Type.Q8_0, Type.Q4_0, Type.Q5_1] * len(matrices)
    packed = {
        name: (gguf.quants.quantize(matrices[name], kind), kind) for name, kind in zip(matrices, kinds, strict=False)
    }
    dense = {name: gguf.quants.dequantize(*pair) for name, pair in packed.items()}
    floats = write(tmp_path / "floats.gguf", made, architecture, tensors=dense)
    mixed = write(tmp_path / "mixed.gguf", made, architecture, tensors=packed)
    expected, tensors = Checkpoint(floats).tensors(), Checkpoint(mixed).tensors()
    for name, parameter in made.named_parameters():
        if parameter.ndim == 2:
            stored = expected.peek(name).T if ".c_" in name else expected.peek(name)
            assert torch.equal(tensors.peek(name).dense(), stored), name
    np.testing.assert_allclose(logits(mixed), logits(floats), atol=0.2)  # Activations are rounded to 8 bits.


def test_a_split_model_is_the_same_by_any_part_and_its_digest_covers_each(tmp_path):
    whole = write(tmp_path / "whole.gguf")
    write(tmp_path / "m.gguf", split_max_tensors=8, small_first_shard=True)
    first, *_, last = sorted(tmp_path.glob("m-*"))
    assert np.array_equal(logits(str(last)), logits(whole))
    digest = Checkpoint(str(first)).digest()
    assert Checkpoint(str(last)).digest() == digest
    last.write_bytes(last.read_bytes()[:-1] + b"\x01")
    assert Checkpoint(str(first)).digest() != digest


@pytest.mark.parametrize("extra", ["blk.0.ffn_gate_inp.weight", "blk.0.attn_q_norm.weight", "blk.2.attn_v.weight"])
def test_an_unread_tensor_ends_the_start_even_for_a_llama(tmp_path, extra):
    with pytest.raises(StartupError, match="has 1 weights that are not supported"):
        logits(write(tmp_path / "m.gguf", tensors={extra: np.ones(16, np.float32)}))


def test_a_scale_that_is_no_number_is_one_line(tmp_path):
    blocks, kind = random_blocks("Q4_1", tiny.VOCAB_SIZE, 64)
    blocks[5, 2:4] = 0xFF
    with pytest.raises(StartupError, match=r"m\.gguf is damaged: output\.weight has a scale"):
        logits(write(tmp_path / "m.gguf", tensors={"output.weight": (blocks, kind)}))


def test_an_unfinished_download_of_the_full_size_is_not_served(tmp_path):
    name = write(file := tmp_path / "m.gguf")
    whole = file.read_bytes()
    file.write_bytes(whole[: len(whole) // 2].ljust(len(whole), b"\0"))
    with pytest.raises(StartupError, match=r"download has not finished: \S+norm\.weight is all zeros"):
        logits(name)
