"""Compiles the functions of a layout, when a model first has it. That takes a fraction of a second."""

import inspect
from functools import cache
from typing import Any, NamedTuple

from llvmlite import binding, ir

from foredraft.models.backends.cpu import machine
from foredraft.models.backends.cpu.quantized.dots import Dots, best_dots
from foredraft.models.backends.cpu.quantized.layout import Layout
from foredraft.models.backends.cpu.quantized.tile import Emitter
from foredraft.models.backends.cpu.quantized.vectors import I64, VectorBuilder

_FUNCTIONS = (Emitter.round_row, Emitter.multiply, Emitter.read_row)


class Functions(NamedTuple):
    """The addresses of the machine code that `Emitter` describes."""

    round_row: int
    multiply: int
    read_row: int
    owner: Any  # The code lives as long as this does.


@cache
def functions_for(layout: Layout) -> Functions:
    return load(emit(layout, best_dots(machine.FEATURES)))


def emit(layout: Layout, dots: type[Dots]) -> ir.Module:
    module = ir.Module()
    for method in _FUNCTIONS:
        arguments = [I64] * (len(inspect.signature(method).parameters) - 1)
        function = ir.Function(module, ir.FunctionType(ir.VoidType(), arguments), method.__name__)
        builder = VectorBuilder(function.append_basic_block())
        method(Emitter(builder, layout, dots(layout.codebook)), *function.args)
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
    return Functions._make([*(engine.get_function_address(method.__name__) for method in _FUNCTIONS), engine])
