"""The CPU's quantised products, against the arithmetic that docs/quantization.md defines."""

import re
from functools import cache

import numpy as np
import pytest
import torch
from llvmlite import binding

from foredraft.models.backends.cpu import machine
from foredraft.models.backends.cpu.quantized import dots, native, panels
from foredraft.models.backends.cpu.quantized.layout import Layout
from foredraft.models.backends.cpu.runner import CpuRunner
from foredraft.models.program.builder import Builder
from foredraft.models.runner import Shape
from foredraft.models.weights.matrix import FloatMatrix
from foredraft.models.weights.quantized import INT8, Factor, Quantized
from support import operations
from support.emulating import Emulating
from support.operations import at_once, noise
from support.quantized import FORMATS, matrix_of

f32 = np.float32
# One format for each way through the instructions: narrow and wide, with and without a table, a bias and offsets.
KINDS = ["Q4_K", "Q5_0", "Q5_K", "Q6_K", "Q8_0", "IQ4_XS", "NVFP4", "INT8_OFFSETS", "FP8_BLOCK"]


def fma(a, b, c):
    """The product is exact in a long double, and the sum has 40 bits to spare."""
    return (a.astype(np.longdouble) * b + c).astype(f32)


def specified(x, weights):
    """x · weightsᵀ, step by step as the docs say."""
    if weights.sources is not None:
        x = np.where(weights.sources >= 0, x[:, weights.sources], f32(0))
    levels, scales, offsets = weights.codebook.levels(weights.codes), weights.group_scales(), weights.group_offsets()
    x, levels = (np.pad(values, [(0, 0), (0, -x.shape[1] % 32)]) for values in (x, levels.numpy()))
    total = np.zeros((len(x), len(levels)), f32)
    for group, scale in enumerate(scales.numpy().T):
        first = group * weights.group
        columns = slice(first, first + weights.group)
        if weights.codebook.is_e4m3:
            partial = np.zeros_like(total)
            for value, level in zip(x[:, columns].T, levels[:, columns].T, strict=True):
                partial = fma(value[:, None], level, partial)
            total = fma(partial, scale, total)
            continue
        peak = np.abs(x[:, first - first % 32 :][:, :32]).max(1, keepdims=True)
        unit, usable = peak / f32(127), peak >= 2.0**-100
        codes = np.rint(x[:, columns] * (f32(127) / np.where(usable, peak, f32(np.inf)))).astype(np.int64)
        total = fma((codes @ levels[:, columns].astype(np.int64).T).astype(f32), scale * unit, total)
        if offsets is not None:
            total = fma(codes.sum(1, keepdims=True).astype(f32) * unit, -offsets[:, group].numpy(), total)
    return total


def activations(rows, inputs):
    """With outliers, a step of zeros, a step too small to count, and ties."""
    x = (noise(rows, inputs) * noise(1, inputs).exp() ** 2).numpy()
    x[0, :32], x[-1, 32:64] = 0, 1e-35
    x[rows // 2, :32] = [127, *np.arange(31) - 14.5]
    return x


def run(table, record, threads=2):
    """What `record` makes of each row of `table`, on the CPU's kernels."""
    b = Builder(Shape(table.outputs, 80), torch.float32)
    operations.attention(heads=(1, 1, 2))(b, b.embed(operations.matrix(table.outputs, 2)))  # A runner needs one.
    record(b, b.wanted(b.embed(table)))
    return at_once(CpuRunner(b.finish(), threads), range(table.outputs))


def multiply(x, *matrices, bias=None, threads=2):
    table = FloatMatrix(torch.from_numpy(x), torch.float32)
    return run(table, lambda b, rows: b.multiply(rows, *matrices, bias=bias), threads)


@pytest.mark.parametrize("name", FORMATS)
def test_a_product_has_the_specified_bits_at_any_number_of_rows(name):
    matrix, x = FORMATS[name](150, 512), activations(70, 512)
    expected = specified(x, matrix.read())
    exact = x @ matrix.dense().numpy().T
    assert np.abs(expected - exact).mean() < 0.02 * np.abs(exact).mean()
    for rows, threads in [(1, 1), (5, 3), (70, 2)]:
        np.testing.assert_array_equal(multiply(x[:rows], matrix, threads=threads), expected[:rows])


@pytest.mark.parametrize("name", FORMATS)
def test_a_table_gives_its_dense_rows(name):
    table = FORMATS[name](37, 512)
    np.testing.assert_array_equal(run(table, lambda b, rows: None), table.dense())


@pytest.mark.parametrize("name", ["Q4_K", "GPTQ_ORDERED", "W8A8", "FP8_BLOCK"])
@pytest.mark.parametrize("kept", [range(100), range(64, 256), range(50, 300)], ids=str)
def test_any_columns_can_be_cut_out(name, kept):
    matrix, x = FORMATS[name](20, 512).columns(kept), activations(3, len(kept))
    np.testing.assert_array_equal(multiply(x, matrix), specified(x, matrix.read()))


def test_joined_matrices_keep_their_own_formats_and_scales():
    names = ["Q4_K", "Q4_K", "Q6_K", "GPTQ_ORDERED", "GPTQ_ORDERED"]
    matrices = [FORMATS[name](7 + 5 * seed, 512, seed) for seed, name in enumerate(names)]
    matrices.insert(3, operations.matrix(9, 512))
    x, bias = activations(4, 512), noise(sum(matrix.outputs for matrix in matrices))
    apart = np.hstack([multiply(x, matrix) for matrix in matrices])
    np.testing.assert_array_equal(multiply(x, *matrices, bias=bias), apart + bias.numpy())


def extreme(name):
    """Every code at one end of its range, by inputs at either end of theirs: the largest sums that there are."""
    weights = FORMATS[name](16, 512).read()
    levels = weights.codebook.levels(torch.arange(2**weights.codebook.bits).byte()).nan_to_num()
    weights.codes[:8], weights.codes[8:] = levels.argmin(), levels.argmax()
    return matrix_of(weights), np.repeat(f32([[1], [-1]]), 512, 1)


@pytest.mark.parametrize("name", KINDS)
def test_no_sum_overflows(name):
    matrix, x = extreme(name)
    np.testing.assert_array_equal(multiply(x, matrix), specified(x, matrix.read()))


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_row_that_is_not_finite_spoils_only_its_own_result(value):
    matrix, x = FORMATS["Q8_0"](16, 512), activations(3, 512)
    clean = multiply(x, matrix)
    x[1, 40] = value
    spoiled = multiply(x, matrix)
    assert np.isnan(spoiled[1]).all()
    np.testing.assert_array_equal(spoiled[::2], clean[::2])


def test_the_arithmetic_of_version_1():
    """The worked example of the docs."""
    codes = torch.full((1, 32), 128, dtype=torch.uint8)
    codes[0, :3] = torch.tensor([228, 78, 131])
    x = np.zeros((1, 32), f32)
    x[0, :3] = 0.5, -2.0, 0.25
    weights = matrix_of(Quantized(INT8, codes, (Factor(torch.tensor([[0.125]]).half(), 32),)))
    assert multiply(x, weights).item() == f32(9598) * (f32(0.125) * (f32(2) / f32(127)))


@pytest.mark.emulated
@pytest.mark.parametrize("kind", [dots.Avx2, dots.Avx512Vnni, dots.Neon, dots.NeonDot], ids=lambda kind: kind.__name__)
@pytest.mark.parametrize("name", ["Q4_0", "IQ4_NL", "INT8_OFFSETS"])
def test_the_code_for_other_cpus_gives_the_same_bits_in_emulation(name, kind, monkeypatch):
    if kind is dots.Avx2 and "+avx2" not in machine.FEATURES:
        pytest.skip("AVX2 is not emulated")
    monkeypatch.setattr(kind, "height", 2, raising=False)  # The stand-ins are slow to compile for every height.
    monkeypatch.setattr(native, "VectorBuilder", Emulating)
    monkeypatch.setattr(panels, "functions_for", cache(lambda layout: native.load(native.emit(layout, kind))))
    matrix = FORMATS[name](20, 96)
    for rows in (3, 11):  # One tile, which unpacks into registers, and several, which share a stored step.
        x = activations(rows, 96)
        np.testing.assert_array_equal(multiply(x, matrix), specified(x, matrix.read()))
    np.testing.assert_array_equal(run(matrix, lambda b, rows: None), matrix.dense())


@pytest.mark.emulated
@pytest.mark.parametrize(
    ("kind", "triple", "cpu", "expected"),
    [
        (dots.Avx2, "x86_64-linux-gnu", "haswell", r"vpmaddubsw.*ymm"),
        (dots.AvxVnni, "x86_64-linux-gnu", "alderlake", r"vpdpbusd.*ymm"),
        (dots.Avx512Vnni, "x86_64-linux-gnu", "cascadelake", r"vpdpbusd.*zmm"),
        (dots.Neon, "aarch64-linux-gnu", "cortex-a72", "smull"),
        (dots.NeonDot, "aarch64-linux-gnu", "neoverse-n1", "sdot"),
    ],
)
def test_each_kind_compiles_to_its_own_instructions(kind, triple, cpu, expected):
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    target = binding.Target.from_triple(triple).create_target_machine(cpu=cpu, codemodel="small")
    for name in ("Q4_K", "NVFP4"):
        module = native.emit(Layout.of(FORMATS[name](16, 256).read()), kind)
        assembly = target.emit_assembly(native.optimize(module, target))
        assert re.search(expected, assembly)
        calls = re.findall(r"^\s+(?:callq?|bl)\s+(\S+)", assembly, re.MULTILINE)
        assert all("memset" in call for call in calls), "something fell back to a library call"
