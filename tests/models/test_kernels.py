"""The kernels' pieces, and their code for CPUs other than this one."""

import ctypes
import re
import subprocess
import sys
from itertools import product

import numba
import numpy as np
import pytest
import torch
from llvmlite import binding, ir

from foredraft.models.backends.cpu import rowwise, tile
from foredraft.models.backends.cpu.linear import multiply
from foredraft.models.backends.cpu.machine import INSTRUCTION_SET, REGISTERS
from foredraft.models.backends.cpu.packing import Arithmetic, FloatPanels
from foredraft.models.backends.cpu.vectors import VectorBuilder
from foredraft.models.weights.matrix import FloatMatrix
from support.emulating import Emulating

ARGUMENTS = 3 + len(tile.Operands._fields)


def test_exp_is_accurate():
    points = np.linspace(-59, 59, 4001, dtype=np.float32)
    np.testing.assert_allclose([rowwise.exp(x) for x in points], np.exp(points.astype(float)), rtol=2.4e-7)


@pytest.mark.parametrize("row", [np.ones(8192), np.r_[1e6, np.ones(99)], np.zeros(16)], ids=["flat", "outlier", "zero"])
def test_a_quantised_row_cannot_overflow_a_sum(row):
    out = np.zeros(len(row) // 2 + 1, np.float32)
    rowwise.quantize(out, row.astype(np.float32))
    levels = out[1:].view(np.int16).astype(np.int64)
    assert 127 * np.abs(levels).sum() < 2**31
    np.testing.assert_allclose(levels * out[0], row, atol=out[0])


def test_narrowing_rounds_as_torch_does():
    ties = np.array([0x3F808000, 0x3F818000, 0xBF808001, 0x7F7FFFFF, 0xFFFFFFFF, 0x7F800000], np.uint32).view(
        np.float32
    )
    row = np.r_[ties, np.random.default_rng(0).normal(size=90).astype(np.float32)]
    out = np.zeros(len(row) // 2 + 1, np.float32)
    rowwise.round_to_bfloat16(out, row)
    ours = torch.from_numpy(out[1:]).view(torch.bfloat16)
    torch.testing.assert_close(ours, torch.from_numpy(row).bfloat16(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("inputs", "weights", "expected"),
    [
        # With the even input first, 2**24 would swallow each 1.
        ([0, 1, 2**24, 1], [0, 1, 1, 1], 2**24 + 2),
        ([2**-130, 0], [2**100, 0], 0),
        ([2**100, 0], [2**-130, 0], 0),
        ([2**-63, 2**-64], [2**-63, 2**-63], 2**-126),  # The odd product is subnormal, and is lost.
    ],
    ids=["odd first", "subnormal input", "subnormal weight", "subnormal sum"],
)
def test_pairs_of_bfloat16_are_multiplied_as_vdpbf16ps_does_it(inputs, weights, expected):
    row, matrix = torch.zeros(2, 1, 16, dtype=torch.bfloat16)
    row[0, : len(inputs)], matrix[0, : len(weights)] = (torch.tensor(x, dtype=float) for x in (inputs, weights))
    panels = FloatPanels(1, 16, torch.bfloat16, Arithmetic.BFLOAT16)
    panels.place(np.zeros(panels.size, np.uint8))
    panels.pack([FloatMatrix(matrix, torch.bfloat16)], range(16))
    out, packed = np.ones(16, np.float32), panels.record
    sources = (row.data_ptr(), 0, packed.panels, packed.panel_stride, packed.strand_stride, 16)
    multiply(tile.tile_function(), int(tile.Format.DOTS), 1, 1, tile.Operands(*sources, out.ctypes.data, 0, 0, 0, 0))
    assert out[0] == expected
    assert np.float32(2**-126) / np.float32(2) > 0, "the CPU still flushes subnormal numbers"


def compile_tiles(registers, triple, cpu):
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    module = ir.Module()
    function = ir.Function(module, ir.FunctionType(ir.VoidType(), [tile.I64] * ARGUMENTS), "tiles")
    builder = VectorBuilder(function.append_basic_block())
    tile.emit_tiles(builder, registers, function.args[:3], tile.Operands(*function.args[3:]))
    builder.ret_void()

    machine = binding.Target.from_triple(triple).create_target_machine(cpu=cpu)
    compiled = binding.parse_assembly(str(module))
    compiled.triple = triple
    passes = binding.create_pass_builder(machine, binding.create_pipeline_tuning_options(speed_level=2))
    passes.getModulePassManager().run(compiled, passes)
    return compiled, machine


@pytest.mark.emulated
@pytest.mark.parametrize("instruction_set", ["avx512", "neon"])
def test_tiles_shaped_for_other_registers_give_the_same_bits_here(instruction_set, monkeypatch):
    monkeypatch.setattr(VectorBuilder, "pin", Emulating.pin)
    registers = REGISTERS[instruction_set]._replace(is_arm=INSTRUCTION_SET == "neon")
    engine = binding.create_mcjit_compiler(
        *compile_tiles(registers, binding.get_process_triple(), binding.get_host_cpu_name())
    )
    engine.finalize_object()
    run = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * ARGUMENTS)(engine.get_function_address("tiles"))
    rng = np.random.default_rng(0)
    rows, weights = (rng.normal(size=size).astype(np.float32) for size in [(8, 32), (2, 4, 512)])
    weights.view(np.uint32)[:] &= 0xBFFFBFFF  # Finite in every format.
    for format, (height, width) in product(tile.Format, enumerate(registers.tile_widths, 1)):
        ours, theirs = np.zeros((2, 8, 32), np.float32)
        sources = (rows.ctypes.data, rows.strides[0], weights.ctypes.data, *weights.strides[:2], 32)
        multiply(
            tile.tile_function(), int(format), height, width, tile.Operands(*sources, ours.ctypes.data, 128, 64, 0, 0)
        )
        run(format, height, width, *sources, theirs.ctypes.data, 128, 64, 0, 0)
        assert ours[:height, : 16 * width].all()
        np.testing.assert_array_equal(ours, theirs)


@pytest.mark.emulated
@pytest.mark.parametrize(
    ("instruction_set", "triple", "cpu", "expected"),
    [
        ("avx2", "x86_64-linux-gnu", "haswell", [r"vfmadd\w+ps.*ymm", r"vpmaddwd.*ymm", "vcvtph2ps"]),
        ("avx512", "x86_64-linux-gnu", "skylake-avx512", [r"vfmadd\w+ps.*zmm", r"vpmaddwd.*zmm"]),
        ("neon", "aarch64-linux-gnu", "generic", [r"fmla\s+v\d+\.4s", "fcvtl", "prfm"]),
    ],
)
def test_the_tiles_compile_to_vector_code(instruction_set, triple, cpu, expected):
    module, machine = compile_tiles(REGISTERS[instruction_set], triple, cpu)
    assembly = machine.emit_assembly(module)
    assert all(re.search(pattern, assembly) for pattern in expected)
    assert not re.search(r"^\s+(callq?|bl)\s", assembly, re.MULTILINE), "something fell back to a library call"


def test_a_second_process_compiles_nothing():
    script = (
        "from foredraft.models.backends.cpu import rowwise; import numpy as np; rowwise.exp(np.float32(1));"
        "print(sum(rowwise.exp.stats.cache_hits.values()), sum(rowwise.exp.stats.cache_misses.values()))"
    )
    rowwise.exp(np.float32(1))
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == ["1", "0"]


def test_a_kernel_that_multiplies_has_no_copy_of_the_tiles():
    """A copy in each caller doubles the time that a first start spends compiling."""
    caller = numba.njit(lambda function, operands: multiply(function, 0, 1, 0, operands))
    caller(tile.tile_function(), tile.Operands(*[0] * 11))
    assert "llvm.fma" not in caller.inspect_llvm(caller.signatures[0])
