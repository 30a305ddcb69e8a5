"""What the replica and its actors exchange. The replica imports this, and so stays clear of the models."""

from dataclasses import dataclass
from typing import NamedTuple

from foredraft.decoding.batch import CacheSize
from foredraft.decoding.output import Delta


@dataclass(frozen=True)
class Site:
    """Where an actor runs."""

    node: str  # Ray's id for it.
    address: str
    gpu: str | None  # Ray's id for the one that the actor was given on that node.
    gpu_problem: str | None  # Why torch cannot use it.


@dataclass(frozen=True)
class ModelChoice:
    """What each rank of the target loads."""

    name: str
    device: str
    dtype: str
    threads: int
    kernels: str
    context_length: int | None
    allow_fallback: bool
    quantization: str = "none"
    kv_cache_dtype: str = "auto"


@dataclass(frozen=True)
class Meeting:
    """How the ranks of a divided target find each other."""

    venue: str | tuple[str, int]  # A file, or a host and a port.
    addresses: tuple[str, ...]  # By rank.


@dataclass(frozen=True)
class TargetInfo:
    """What a target that has started tells the replica about itself."""

    vocab_size: int
    context_length: int  # The most tokens that one request can have, prompt included.
    cache: CacheSize
    fingerprint: str
    sampler_version: int
    invariant: bool
    device: str
    dtype: str
    kernels: str
    warning: str | None
    advice: str | None = None
    former_fingerprints: tuple[str, ...] = ()  # What earlier releases called the same bits.

    @property
    def pages(self) -> int:
        return self.cache.pages


class Door(NamedTuple):
    """Where the drafter listens for the target."""

    host: str
    port: int
    secret: bytes


@dataclass(frozen=True)
class DrafterInfo:
    """What a drafter that has started tells the replica, which hands it to the target."""

    context_length: int
    door: Door


@dataclass(frozen=True)
class Report:
    """An actor's answer to the replica's poll."""

    stuck_seconds: float = 0.0
    pages_used: int = 0
    running: int = 0
    deltas: tuple[Delta, ...] = ()
    # Totals since this incarnation began:
    busy_seconds: float = 0.0  # Spent running the model.
    judged: tuple[int, ...] = ()  # Proposals that the target judged, by their position in the window,
    kept: tuple[int, ...] = ()  # and those of them that it kept.
