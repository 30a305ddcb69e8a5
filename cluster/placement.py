"""Which share of the hardware each model gets."""

import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from foredraft.cluster.config import Config
from foredraft.decoding.errors import StartupError

# With fewer cores than this, each model is better off using all of them in turn than a few of them all the time.
CORES_TO_DIVIDE = 8


@dataclass(frozen=True)
class Placement:
    target_threads: int
    drafter_threads: int
    target_gpus: float
    drafter_gpus: float
    shares_device: bool


def place(config: Config, cores: int, gpus: float) -> Placement:
    drafter = config.drafter_threads or (cores if cores < CORES_TO_DIVIDE else min(cores // 4, 8))
    divided = config.draft_model and cores >= CORES_TO_DIVIDE and drafter < cores
    target = config.target_threads or (cores - drafter if divided else cores)
    if config.device == "cpu" or (config.device == "auto" and not gpus):
        return Placement(target, drafter, 0, 0, shares_device=target + drafter > cores)
    if gpus < 1:
        raise StartupError("the device is cuda, but Ray sees no GPU")
    if not config.draft_model:
        return Placement(target, drafter, 1, 0, shares_device=False)
    share = 0.5 if gpus < 2 else 1
    return Placement(target, drafter, share, share, shares_device=gpus < 2)


def replica_options(config: Config) -> dict[str, Any]:
    """What Serve has to know to place a replica: options of its deployment."""
    return {}


def usable_cores() -> int:
    """Physical cores, as far as this process's affinity and its container's quota reach."""
    cores = psutil.cpu_count(logical=False) or os.cpu_count() or 1
    if hasattr(os, "sched_getaffinity"):
        cores = min(cores, len(os.sched_getaffinity(0)))
    with suppress(OSError, ValueError):  # No container, or one without a quota.
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        cores = min(cores, max(int(quota) // int(period), 1))
    return cores
