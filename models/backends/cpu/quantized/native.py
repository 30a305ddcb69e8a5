"""Compiles the functions of a layout, when a model first has it. That takes a second or two."""

import inspect
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

from llvmlite import binding, ir

from foredraft.models.backends.cpu import machine
from foredraft.models.backends.cpu.quantized.dots import Dots, best_dots
from foredraft.models.backends.cpu.quantized.layout import Layout
from foredraft.models.backends.cpu.quantized.rows import round_row
from foredraft.models.backends.cpu.quantized.table import read_row
from foredraft.models.backends.cpu.quantized.tile import multiply
from foredraft.models.backends.cpu.vectors import I64, VectorBuilder

# Each emits a function's body, from the builder, the layout, the dots, and the function's own 64-bit arguments.
_EMITTERS: list[Callable[..., None]] = [round_row, multiply, read_row]


class Functions(NamedTuple):
    """The addresses of a layout's machine code."""

    round_row: int
    multiply: int
    read_row: int
    owner: Any  # The code lives as long as this does.


@cache
def functions_for(layout: Layout) -> Functions:
    return load(emit(layout, best_dots(machine.FEATURES)))


def emit(layout: Layout, dots: type[Dots]) -> ir.Module:
    module = ir.Module()
    for emitter in _EMITTERS:
        arguments = [I64] * (len(inspect.signature(emitter).parameters) - 3)
        function = ir.Function(module, ir.FunctionType(ir.VoidType(), arguments), emitter.__name__)
        builder = VectorBuilder(function.append_basic_block())
        emitter(builder, layout, dots(builder, layout), *function.args)
        builder.ret_void()
    return module


def optimize(module: ir.Module, target: binding.TargetMachine) -> binding.ModuleRef:
    parsed = binding.parse_assembly(str(module))
    parsed.triple = target.triple
    options = binding.create_pipeline_tuning_options(speed_level=2)
    options.loop_unrolling = False  # A loop's body already fills the registers.
    passes = binding.create_pass_builder(target, options)
    passes.getModulePassManager().run(parsed, passes)
    return parsed


def load(module: ir.Module) -> Functions:
    """Compiles `module` for this CPU."""
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    features = ",".join(sorted(machine.FEATURES))
    target = binding.Target.from_triple(binding.get_process_triple()).create_target_machine(machine.NAME, features)
    engine = binding.create_mcjit_compiler(optimize(module, target), target)
    engine.finalize_object()
    return Functions._make([*(engine.get_function_address(emitter.__name__) for emitter in _EMITTERS), engine])
