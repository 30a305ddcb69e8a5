"""LLVM code that reads one row of a packed matrix, as an embedding does."""

from llvmlite import ir

from foredraft.models.backends.cpu.quantized.dots import Dots
from foredraft.models.backends.cpu.quantized.layout import QUADS, Layout
from foredraft.models.backends.cpu.quantized.unpack import E4M3_AS_FLOAT16, Step
from foredraft.models.backends.cpu.vectors import F32, I8, I32, I64, VectorBuilder, each
from foredraft.models.weights.quantized import GROUP

_QUAD = ir.VectorType(F32, 4)


def read_row(
    b: VectorBuilder, layout: Layout, dots: Dots, panel: ir.Value, output: ir.Value, blocks: ir.Value, out: ir.Value
) -> None:
    """Writes the float32 weights of one of a panel's outputs."""
    lane = b.urem(output, I64(dots.lanes))
    with b.repeat(blocks) as block, b.repeat(layout.block // GROUP) as index:
        step = Step(b, layout, b.at(panel, (block, layout.block_bytes)), index, b.sub(output, lane), dots.lanes)
        for quad in range(QUADS):
            group = 4 * quad // layout.group
            levels = _floats(b, step, quad, lane) if layout.codebook.is_e4m3 else _integers(b, dots, step, quad, lane)
            weights = b.fmul(levels, b.splat(b.extract_element(step.scales(group), lane), 4))
            if offsets := step.offsets(group):
                weights = b.fsub(weights, b.splat(b.extract_element(offsets, lane), 4))
            b.write(b.at(out, (block, 4 * layout.block), (index, 4 * GROUP), 16 * quad), weights)


def _integers(b: VectorBuilder, dots: Dots, step: Step, quad: int, lane: ir.Value) -> ir.Value:
    word = b.extract_element(b.reinterpret(dots.weights(step.codes(quad)), I32), lane)
    biased = (b.sitofp if dots.signed else b.uitofp)(b.bitcast(word, ir.VectorType(I8, 4)), _QUAD)
    return b.fsub(biased, each(biased, float(dots.bias)))


def _floats(b: VectorBuilder, step: Step, quad: int, lane: ir.Value) -> ir.Value:
    levels = _QUAD(None)
    for index in range(4):
        half = b.extract_element(step.halves(4 * quad + index), lane)
        levels = b.insert_element(levels, b.fpext(half, F32), I32(index))
    return b.fdiv(levels, each(levels, E4M3_AS_FLOAT16))
