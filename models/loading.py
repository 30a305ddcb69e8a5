"""From a model's name to a runner that is ready to serve."""

import ctypes
import gc
import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
import transformers

from foredraft.decoding.errors import StartupError, first_line
from foredraft.models import selfcheck
from foredraft.models.advice import faster_settings
from foredraft.models.backends.choice import Backend, drafter_backends, target_backends
from foredraft.models.families.blocks import Config
from foredraft.models.families.registry import build_program, is_of_first_release, read_config
from foredraft.models.fingerprint import Identity, table_digests
from foredraft.models.generic.loading import load_generic, read_generic_config
from foredraft.models.group import Group
from foredraft.models.program.program import Program
from foredraft.models.program.sharding import shard
from foredraft.models.program.taps import Taps, tap
from foredraft.models.reference import Reference, load_transformers_model
from foredraft.models.runner import BackendRunner, Runner
from foredraft.models.trial import first_that_passes, try_checked, try_unchecked
from foredraft.models.weights.checkpoint import Checkpoint
from foredraft.models.weights.names import type_name
from foredraft.models.weights.tensors import Tensors
from foredraft.text.configs import generic, mtp, supported

QUANTIZED_VERSION = 1  # Of the arithmetic in docs/quantization.md.
_GENERIC = "has no family in Foredraft, and runs on transformers' layers"

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Target:
    runner: Runner
    dtype: str
    invariant: bool  # Whether a row's logits are independent of the batch, bit for bit.
    fingerprint: str
    warning: str | None  # Why the tuned kernels, or their graphs, are not in use, and what that means.
    advice: str | None = None  # Which setting would be faster.
    feature_width: int = 0  # If it was tapped.
    has_mtp_head: bool = False
    former_fingerprints: tuple[str, ...] = ()  # What earlier releases called the same bits.


def resolve_device(wanted: str) -> str:
    """The device for a command that loads a model itself. In a server, placement decides."""
    if wanted != "cpu" and torch.cuda.is_available():
        return "cuda"
    if wanted == "cuda":
        raise StartupError("the device is cuda, but torch sees no GPU")
    return "cpu"


def load_target(
    name: str,
    device: str = "cpu",
    dtype: str = "auto",
    threads: int = 1,
    kernels: str = "invariant",
    context_length: int | None = None,
    group: Group | None = None,
    taps: Taps | None = None,
    allow_fallback: bool = True,
    quantization: str = "none",
    kv_cache_dtype: str = "auto",
) -> Target:
    """Loads a model on the best back end that passes the checks, or without `allow_fallback` on the very best.

    With a `group`, every rank makes this call at once, and gets a runner for its own shard.
    """
    with loading(name, threads):
        checkpoint = Checkpoint(name)
        if not supported.has_family(checkpoint.settings):
            options = {"kernels": kernels, "quantization": quantization, "kv_cache_dtype": kv_cache_dtype}
            ranks = group.size if group else 1
            generic.check_server_options(name, {**options, "allow_fallback": allow_fallback, "tensor_parallel": ranks})
            return _generic_target(checkpoint, device, dtype, context_length)
        config = read_config(checkpoint)
        tensors = checkpoint.tensors(None if dtype == "auto" else getattr(torch, dtype))
        if checkpoint.adapter:
            tensors.adapt(checkpoint.adapter, config.tie_word_embeddings)
        if quantization != "none":
            tensors.quantize(quantization)
        program = build_program(config, tensors, context_length)
        tables = table_digests(program, config.get_text_config().max_position_embeddings)
        is_first_release = is_of_first_release(config, tensors) and not checkpoint.adapter
        if group:
            program = shard(name, program, group.rank, group.size)
        if taps:
            program = tap(program, taps)
        backends = target_backends(device, kernels, program.dtype, threads, tensors.is_quantized, kv_cache_dtype)
        transformers_can_read = not (tensors.is_quantized or checkpoint.is_gguf or checkpoint.adapter)
        folder = checkpoint.folder if transformers_can_read else None
        attempt = _checker(folder, config, tensors, program, device, group)
        runner, backend, problem = first_that_passes(name, backends, attempt, allow_fallback)
        dtype, precision = _describe_types(tensors, quantization, is_adapted=bool(checkpoint.adapter))
        can_advise = device == "cpu" and not tensors.is_quantized and not problem
        advice = faster_settings(program, kernels) if can_advise else None
        feature_width = program.features.width if program.features else 0
        has_head = mtp.has_head(checkpoint.settings, checkpoint.tensor_names())
        del program, tensors, attempt  # They keep the files mapped.
        identity = Identity.of(checkpoint, config, runner, precision, device, group)
        fingerprint = identity.fingerprint(*tables)
        former = identity.former_fingerprints() if is_first_release else ()
    warning = f"{problem}: decoding is slower and not repeatable" if problem else runner.warning
    return Target(runner, dtype, backend.invariant, fingerprint, warning, advice, feature_width, has_head, former)


def load_drafter(name: str, device: str = "cpu", threads: int = 1) -> Runner:
    """Loads a small model to draft with."""
    with loading(name, threads):
        checkpoint = Checkpoint(name)
        if not supported.has_family(checkpoint.settings):
            logger.warning("the drafter %s %s: it drafts more slowly, and changes no guarantee", name, _GENERIC)
            return load_generic(checkpoint, read_generic_config(checkpoint), checkpoint.tensors().dtype, device)
        program = build_program(read_config(checkpoint), checkpoint.tensors())
        runner = choose_unchecked(name, program, drafter_backends(device, threads))
        del program
    return runner


def choose_unchecked(name: str, program: Program, backends: Sequence[Backend]) -> Runner:
    """A drafter's runner, from the first back end that runs at all."""
    runner, _, problem = first_that_passes(name, backends, lambda backend: try_unchecked(backend, program))
    if problem:
        logger.warning("for the drafter, %s", problem)
    return runner


def _describe_types(tensors: Tensors, quantization: str, is_adapted: bool) -> tuple[str, str]:
    """The type that a target reports, and its `Identity.precision`, whose every letter goes into the fingerprint."""
    dtype, precision = type_name(tensors.dtype), type_name(tensors.precision)
    if tensors.is_quantized:
        dtype = "quantized" if quantization == "none" else quantization
        precision += f", {dtype} in version {QUANTIZED_VERSION}"
    if is_adapted:
        precision += f", merged in {tensors.dtype}"
    return dtype, precision


def _generic_target(checkpoint: Checkpoint, device: str, dtype: str, context_length: int | None) -> Target:
    """A target on transformers' layers. Their code and torch's decide its bits, so the fingerprint names both."""
    config = read_generic_config(checkpoint)
    served = checkpoint.tensors().dtype if dtype == "auto" else getattr(torch, dtype)
    runner, dtype = load_generic(checkpoint, config, served, device, context_length), type_name(served)
    precision = f"{dtype} in transformers {transformers.__version__} and torch {torch.__version__}"
    fingerprint = Identity.of(checkpoint, config, runner, precision, device, None).fingerprint()
    meaning = "decoding is slower, and replies promise SAME_DISTRIBUTION, so a seed may not repeat its text"
    return Target(runner, dtype, False, fingerprint, f"{checkpoint.name} {_GENERIC}: {meaning}")


def _checker(
    folder: Path | None, config: Config, tensors: Tensors, program: Program, device: str, group: Group | None
) -> Callable[[Backend], BackendRunner | str]:
    """What tries a back end for a target. transformers' model is let go before the back end takes memory."""
    shape = program.shape
    probe = selfcheck.probe_tokens(shape.vocab_size, selfcheck.probe_length(shape, device))
    narrowing = selfcheck.window_narrowing(getattr(config.get_text_config(), "sliding_window", None), shape, device)
    load_stock = partial(load_transformers_model, folder, config, tensors, shape.context_length, narrowing)

    def attempt(backend: Backend) -> BackendRunner | str:
        reference = None
        if not group or group.rank == 0:
            roundings = (backend.rounds_activations, backend.int8_inputs, backend.float16_cache)
            reference = Reference.of(load_stock(), probe, program.dtype, device, *roundings)
        return try_checked(backend, program, len(probe), reference, group, narrowing)

    return attempt


@contextmanager
def loading(name: str, threads: int) -> Iterator[None]:
    """Turns any failure into one line that names the model, and afterwards gives back the memory that was needed."""
    torch.set_num_threads(threads)
    try:
        yield
    except StartupError:
        raise
    except Exception as error:  # Whatever transformers, safetensors or torch make of a damaged file or a full device.
        raise StartupError(f"cannot load {name}: {first_line(error)}") from error
    gc.collect()  # The checkpoint stays mapped until the last tensor of it is gone.
    with suppress(AttributeError):  # Only glibc has it, and only glibc needs it.
        ctypes.CDLL(None).malloc_trim(0)
