"""The kernels' pieces, and their code for CPUs other than this one."""

import re
import subprocess
import sys

import numpy as np
import pytest
from llvmlite import binding, ir

from foredraft.models.cpu import rowwise, tile
from foredraft.models.cpu.machine import REGISTERS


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


@pytest.mark.parametrize(
    ("instruction_set", "triple", "cpu", "expected"),
    [
        ("avx2", "x86_64-linux-gnu", "haswell", [r"vfmadd\w+ps.*ymm", r"vpmaddwd.*ymm", "vcvtph2ps"]),
        ("avx512", "x86_64-linux-gnu", "skylake-avx512", [r"vfmadd\w+ps.*zmm", r"vpmaddwd.*zmm"]),
        ("neon", "aarch64-linux-gnu", "generic", [r"fmla\s+v\d+\.4s", "fcvtl", "prfm"]),
    ],
)
def test_the_tiles_compile_to_vector_code(instruction_set, triple, cpu, expected):
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    module = ir.Module()
    function = ir.Function(
        module, ir.FunctionType(ir.VoidType(), [tile.I64] * (3 + len(tile.Operands._fields))), "tiles"
    )
    builder = ir.IRBuilder(function.append_basic_block())
    tile.emit_tiles(builder, REGISTERS[instruction_set], function.args[:3], tile.Operands(*function.args[3:]))
    builder.ret_void()

    machine = binding.Target.from_triple(triple).create_target_machine(cpu=cpu)
    compiled = binding.parse_assembly(str(module))
    compiled.triple = triple
    passes = binding.create_pass_builder(machine, binding.create_pipeline_tuning_options(speed_level=2))
    passes.getModulePassManager().run(compiled, passes)
    assembly = machine.emit_assembly(compiled)
    assert all(re.search(pattern, assembly) for pattern in expected)
    assert not re.search(r"^\s+(callq?|bl)\s", assembly, re.MULTILINE), "something fell back to a library call"


def test_a_second_process_compiles_nothing():
    script = (
        "from foredraft.models.cpu import rowwise; import numpy as np; rowwise.exp(np.float32(1));"
        "print(sum(rowwise.exp.stats.cache_hits.values()), sum(rowwise.exp.stats.cache_misses.values()))"
    )
    rowwise.exp(np.float32(1))
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == ["1", "0"]
