"""A name for everything that decides the bits of a target's logits. tests/compatibility pins how it is made."""

import hashlib
from dataclasses import dataclass
from importlib.metadata import distributions

import numpy as np
import torch

from foredraft.models import selfcheck
from foredraft.models.backends.cpu import machine
from foredraft.models.families.blocks import Config
from foredraft.models.families.rope import takes_long_factors
from foredraft.models.group import Group
from foredraft.models.program.operations import Scan
from foredraft.models.program.program import Program
from foredraft.models.runner import Runner
from foredraft.models.sampling.noise import SAMPLER_VERSION
from foredraft.models.weights.checkpoint import Checkpoint

# Each goes up with any change to the bits that the kernels of that device compute. Those of a CPU never change.
KERNELS_VERSIONS = {"cpu": 1, "cuda": 4}
# What release 0.1.0 called a CPU's kernels, by their name now. It left RoPE to torch, whose math library on Arm is
# not that on x86, so neither takes the other's names.
_X86_NAMES = {"": ("avx2", "avx512"), "-bfloat16": ("avx512-bfloat16",)}
_FORMER_NAMES = {
    "torch": ("torch",),
    "neon": ("neon",),
    **{name + ending: former for name in ("avx2", "avx512") for ending, former in _X86_NAMES.items()},
}


@dataclass(frozen=True)
class Identity:
    """What a fingerprint is a hash of."""

    checkpoint: str  # Its digest.
    precision: str  # Of the weights. The matrices' type changes no bit on a CPU, if it holds them.
    device: str
    kernels: str
    variant: tuple[object, ...]  # The number of ranks, and 'longrope''s factors, where they are not the usual ones.
    probe: bytes  # A few logits, which catch what no version number does.

    @classmethod
    def of(
        cls, checkpoint: Checkpoint, config: Config, runner: Runner, precision: str, device: str, group: Group | None
    ) -> "Identity":
        """The identity of a model that `runner` serves. With a `group`, every rank makes this call at once."""
        variant: list[object] = [group.size] if group else []
        if takes_long_factors(config.get_text_config(), runner.shape.context_length):
            variant.append("long factors")
        digest, probe = checkpoint.digest(group), np.ascontiguousarray(selfcheck.probe_logits(runner, length=3))
        return cls(digest, precision, device, runner.kernels, tuple(variant), probe.tobytes())

    def fingerprint(self, *tables: str) -> str:
        """The hash of this identity and of the `tables`, which are those of `table_digests`.

        It leaves out a CPU's instruction set, since all give the same bits.
        """
        instruction_set, dash, arithmetic = self.kernels.partition("-")
        return self._hash(f"cpu{dash}{arithmetic}" if instruction_set in machine.REGISTERS else self.kernels, *tables)

    def former_fingerprints(self) -> tuple[str, ...]:
        """What release 0.1.0 called the same bits, given that it served this model."""
        return tuple(map(self._hash, _FORMER_NAMES.get(self.kernels, ()))) if self.device == "cpu" else ()

    def _hash(self, kernels: str, *tables: str) -> str:
        versions = (KERNELS_VERSIONS[self.device], SAMPLER_VERSION)
        parts = [self.checkpoint, self.precision, _device_kind(self.device), kernels, *versions, *self.variant, *tables]
        return f"fd{SAMPLER_VERSION}-{hashlib.sha256(repr(parts).encode() + self.probe).hexdigest()[:24]}"


def table_digests(program: Program, positions: int) -> list[str]:
    """A hash of each table that was computed at load: those of RoPE, and the rates of each scan.

    `positions` is all that the model has, so that serving fewer changes no fingerprint.
    """
    tables = [rotations.pieces(positions) for rotations in program.rotations]
    tables += [iter([operation.rates]) for operation in program.operations if isinstance(operation, Scan)]
    digests = []
    for pieces in tables:
        digest = hashlib.sha256()
        for piece in pieces:
            digest.update(piece.contiguous().numpy().data)
        digests.append(digest.hexdigest())
    return sorted(digests)  # A family may make its tables in any order.


def _device_kind(device: str) -> str:
    """The card and its compiler, since another may round otherwise in a place that a short probe does not reach."""
    if device == "cpu":
        return device
    compilers = [found.version for found in distributions(name="triton")]
    return f"{torch.cuda.get_device_name(device)}, CUDA {torch.version.cuda}, Triton {compilers}"
