"""Which share of the hardware each model gets. `layout.py` chooses the GPUs, and `reservation.py` holds them."""

import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import loky
import psutil

from foredraft.actors.reports import Site
from foredraft.cluster.config import Config
from foredraft.cluster.loopback import HOST_VARIABLE
from foredraft.decoding.errors import StartupError

logger = logging.getLogger(__name__)

# With fewer cores than this, each model is better off using all of them in turn than a few of them all the time.
CORES_TO_DIVIDE = 8


@dataclass(frozen=True)
class Threads:
    target: int  # Of each rank.
    drafter: int
    overlap: bool  # Whether together they are more than the cores.


def divide_cores(config: Config, cores: int) -> Threads:
    ranks = config.tensor_parallel
    drafter = config.drafter_threads or (cores if cores < CORES_TO_DIVIDE else min(cores // 4, 8))
    divided = config.draft_model and cores >= CORES_TO_DIVIDE and drafter < cores
    target = config.target_threads or max((cores - drafter if divided else cores) // ranks, 1)
    return Threads(target, drafter, overlap=ranks * target + drafter > cores)


def replica_options(config: Config) -> dict[str, Any]:
    """What Serve has to know to place a replica: options of its deployment."""
    options: dict[str, Any] = {}
    embedded = HOST_VARIABLE in os.environ  # That Ray has one CPU, for its one replica.
    if config.target_threads and config.device != "cuda" and not embedded:
        options["ray_actor_options"] = {"num_cpus": config.target_threads * config.tensor_parallel}
    # Serve places a replica before the replica asks for anything. It must not choose a node whose cores another
    # replica takes whole, nor, where the actors are to be beside their replica, one whose GPUs another has taken.
    takes_all_cores = config.device == "cpu" and not config.target_threads
    if takes_all_cores or (config.one_node and config.device != "cpu"):
        options["max_replicas_per_node"] = 1
    return options


def choose_device(config: Config, role: str, sites: Sequence[Site]) -> str:
    """For the ranks of one model, once they have landed."""
    on_gpu = sites[0].gpu is not None
    # Serve shows nothing below a warning, and which cards were taken is what an operator looks for first.
    logger.log(logging.WARNING if on_gpu else logging.INFO, "the %s is on %s", role, ", ".join(map(_name, sites)))
    for site in sites:
        if site.gpu_problem:
            problem = f"the {role} was given {_name(site)}, but torch cannot use it: {site.gpu_problem}"
            if config.device == "cuda":
                raise StartupError(problem)
            logger.warning("%s; it runs on the CPU", problem)
            return "cpu"
    return "cuda" if on_gpu else "cpu"


def shares_device(target: Sequence[Site], drafter: Sequence[Site], threads: Threads) -> bool:
    """Whether the drafter's work takes time from the target's."""
    common = _devices(target) & _devices(drafter)
    return any(gpu is not None or threads.overlap for _, gpu in common)


def _devices(sites: Sequence[Site]) -> set[tuple[str, str | None]]:
    on_cpu = any(site.gpu_problem for site in sites)
    return {(site.node, None if on_cpu else site.gpu) for site in sites}


def _name(site: Site) -> str:
    return f"{'the CPU' if site.gpu is None else f'GPU {site.gpu}'} of node {site.node[:8]} ({site.address})"


def usable_cores() -> int:
    """How many physical cores this process can use, given its affinity and its container's quota."""
    allowed = loky.cpu_count()
    # loky can count physical cores too, but needs "core id" in /proc/cpuinfo, and warns where there is none.
    return min(allowed, psutil.cpu_count(logical=False) or allowed)
