"""Run a step's stages on fake CUDA tensors, and compile each kernel that they launch. It needs no card.

    python tests/gpu/compile_ahead.py llama-8b llama-70b/8 gemma3-12b gpt2:float32 llama-8b@Q4_K_M [--sm 80 89 90]
    python tests/gpu/compile_ahead.py qwen3.8-27b --dflash2

Fake tensors raise on mixed devices and on any value that is read on the host, which a graph could not record. Triton's
own binder specialises each launch, so what is compiled is what a card would run. A spill, more shared memory than the
smallest card has, or an instruction that most cards run at the rate of float64, is a failure.
"""

import argparse
import contextlib
import io
import itertools
import re
import sys
import warnings
from pathlib import Path
from unittest.mock import patch

import torch
import triton
from torch._subclasses.fake_tensor import FakeTensorMode
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import JITFunction, MockTensor, create_function_from_signature

from foredraft.decoding.batch import StateSizes
from foredraft.models.backends.gpu import placement
from foredraft.models.backends.gpu.layout import BUCKETS
from foredraft.models.backends.gpu.linear import linear_parts
from foredraft.models.backends.gpu.sampler import FusedSampler
from foredraft.models.backends.gpu.stages import Stages
from foredraft.models.group import Group
from foredraft.models.program.operations import Embed, Experts, Linear
from foredraft.models.program.sharding import shard
from foredraft.models.program.taps import tap
from foredraft.models.weights.matrix import FloatMatrix

sys.path.append(str(Path(__file__).parents[2] / "benchmarks"))
from gpu_formats import quantized_program
from gpu_shapes import EXCERPTS, program_of, random_model

SHARED_BYTES = 99 * 1024
# Anything on float64, and conversions between floats and 64-bit integers.
FLOAT64_RATE = re.compile(r"^\s*(?:@\S+\s+)?(\w[\w.]*\.f64\b|cvt[\w.]*\.(?:f32\.[su]64|[su]64\.f32)\b)", re.MULTILINE)
CARD = torch.device("cuda", 0)


class Silent(Group):
    rank = 0

    def __init__(self, size):
        self.size = size

    def gather(self, part):
        return part.new_empty((self.size, *part.shape))

    def join(self, part):
        return part.new_empty((len(part), self.size * part.shape[1]))


def programs(name, ranks, dtype, mix, with_dflash2):
    """The first rank's program of a model with one layer of each kind, and its drafter's if that is wanted."""
    layers = {} if name in EXCERPTS else {"num_hidden_layers": 1}
    model = random_model(name, "meta", dtype, **layers, max_position_embeddings=64, tie_word_embeddings=False)
    small = {key: torch.full_like(x, 0.5, device="cpu") for key, x in model.state_dict().items() if x.ndim == 1}
    model.load_state_dict(small, strict=False, assign=True)  # A family may look at their values.
    program = quantized_program(model, mix) if mix else program_of(model)
    if ranks > 1:
        program = shard(name, program, 0, ranks)
    if not with_dflash2:
        return [program]
    from block_shapes import dflash2_of  # Only this needs the dflash package.

    drafter, taps = dflash2_of(name, model)
    return [tap(program, taps), drafter]


def launches(program, ranks, capability, buckets):
    """(kernel, arguments, options) of every launch in `buckets`."""
    seen = []

    def record(kernel, *arguments, grid, warmup, **options):
        assert min(grid) > 0 and max(grid[1:], default=0) < 2**16, kernel
        seen.append((kernel, mocked(arguments, kernel), options))

    with (
        without_reading(program),
        FakeTensorMode(allow_non_fake_inputs=True),
        patch.object(JITFunction, "run", record),
        patch("torch.cuda.get_device_capability", return_value=divmod(capability, 10)),
        without_device_guards(),
    ):
        stages = Stages(program, CARD, linear_parts, Silent(ranks))
        stages.reserve(9, StateSizes(3, 5))
        ingest = [stages.run_ingest] if program.ingest else []
        sampler = FusedSampler(stages.output).stages if program.gives_logits else []
        for rows in buckets:
            for stage in (stages.run_layers, stages.run_head, *ingest, *sampler):
                stage(rows)
    return seen


@contextlib.contextmanager
def without_reading(program):
    """Fake tensors cannot be packed, so the matrices' formats are found beforehand, and their rows are left empty."""
    matrices = [op.table for op in program.operations if isinstance(op, Embed)]
    matrices += [matrix for op in program.operations if isinstance(op, Linear) for matrix in op.matrices]
    experts = [expert for op in program.operations if isinstance(op, Experts) for expert in op.experts]
    matrices += [matrix for expert in experts for matrix in (*expert.up, expert.down)]
    storages = {matrix: placement.Placement(CARD)._storage(matrix) for matrix in matrices}

    def storage(_placement, matrix):
        return placement._Storage() if isinstance(matrix, FloatMatrix) else storages[matrix]

    with patch.object(placement.Placement, "_storage", storage), patch.object(placement, "_fill"):
        yield


def mocked(argument, kernel):
    """`argument` with only the type of each tensor in it, once that is found fit for a kernel."""
    if isinstance(argument, tuple):
        return tuple(mocked(item, kernel) for item in argument)
    if not torch.is_tensor(argument):
        return argument
    *outer, inner = argument.stride()  # Parts may be some columns of a contiguous tensor.
    is_parts = len(outer) == 2 and inner == 1 and (len(argument) == 1 or outer[0] == argument.shape[1] * outer[1])
    assert argument.device == CARD and (argument.is_contiguous() or is_parts), kernel
    mock, offset = MockTensor(argument.dtype), argument.storage_offset() * argument.element_size()
    assert is_parts or offset % 16 == 0, kernel
    mock.data_ptr = lambda: offset
    return mock


@contextlib.contextmanager
def without_device_guards():
    """These methods select the device before they dispatch, which torch's CPU build cannot do for CUDA."""
    aten = torch.ops.aten

    def index(tensor, key):
        for axis, item in enumerate(key if isinstance(key, tuple) else (key,)):
            if isinstance(item, slice):
                tensor = aten.slice(tensor, axis, item.start, item.stop)
            else:
                tensor = aten.unsqueeze(tensor, axis) if item is None else aten.select(tensor, axis, item)
        return tensor

    def to(tensor, *where, **_):
        dtype = next((item for item in where if isinstance(item, torch.dtype)), tensor.dtype)
        return torch.empty(tensor.shape, dtype=dtype, device=CARD if CARD in where else tensor.device)

    with patch.multiple(torch.Tensor, __getitem__=index, to=to, copy_=lambda *pair: aten.copy_(*pair)):
        yield


def compile_launches(seen, capability, done):
    """Yields a line about each variant that is not `done` yet, and whether it is fit."""
    target = GPUTarget("cuda", capability, 32)
    backend, binders = make_backend(target), {}
    for kernel, arguments, given in seen:
        if kernel not in binders:
            binders[kernel] = create_function_from_signature(kernel.signature, kernel.params, backend)
        bound, specialization, options = binders[kernel](*arguments, **given)
        if (key := repr((kernel, capability, specialization, options))) in done:
            continue
        done.add(key)
        options, signature, constants, attributes = kernel._pack_args(backend, given, bound, specialization, options)
        with contextlib.redirect_stdout(io.StringIO()) as log:
            made = triton.compile(ASTSource(kernel, signature, constants, attributes), target, options.__dict__)
        registers = re.search(r"Used (\d+) registers", log.getvalue())[1]
        spilled, shared = int(re.search(r"(\d+) bytes spill stores", log.getvalue())[1]), made.metadata.shared
        unit = next((word for word in ("wgmma", "mma.sync") if word in made.asm["ptx"]), "")
        line = f"sm_{capability} {made.name:16}{registers:>4} registers {spilled:4} spilled {shared:6} shared {unit}"
        slow = sorted(set(FLOAT64_RATE.findall(made.asm["ptx"])))
        fits = not spilled and shared <= (SHARED_BYTES if capability < 90 else 227 * 1024)
        yield " ".join([line, *slow]), fits and not slow


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shapes", nargs="+", help="each may be followed by /ranks, :type and @format")
    parser.add_argument("--sm", nargs="+", type=int, default=[80, 89, 90], help="the compute capabilities")
    parser.add_argument("--rows", nargs="+", type=int, choices=BUCKETS, default=BUCKETS, help="only these buckets")
    parser.add_argument("--kernels", default="", help="only those whose names match this pattern")
    parser.add_argument("--dflash2", action="store_true", help="with each shape's DFlash2 drafter, and its taps")
    options = parser.parse_args()

    warnings.simplefilter("ignore")
    triton.knobs.nvidia.dump_ptxas_log = triton.knobs.compilation.always_compile = True
    compiled, unfit = set(), 0
    for shape in options.shapes:
        name, _, mix = shape.partition("@")
        name, _, dtype = name.partition(":")
        name, _, ranks = name.partition("/")
        ranks = int(ranks or 1)
        made = programs(name, ranks, getattr(torch, dtype or "bfloat16"), mix, options.dflash2)
        for capability, program in itertools.product(options.sm, made):
            step = launches(program, ranks, capability, options.rows)
            step = [launch for launch in step if re.search(options.kernels, launch[0].__name__)]
            for line, fit in compile_launches(step, capability, compiled):
                print(shape, line, "" if fit else "UNFIT", flush=True)
                unfit += not fit
    print(f"{len(compiled)} variants compiled by Triton {triton.__version__}, {unfit} unfit")
    sys.exit(bool(unfit))


if __name__ == "__main__":
    main()
