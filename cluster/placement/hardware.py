"""Which share of the hardware each model gets. `layout.py` chooses the GPUs, and `reservation.py` holds them."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import loky
import psutil

from foredraft.actors.reports import Site
from foredraft.cluster.config import Config
from foredraft.cluster.loopback import is_embedded
from foredraft.decoding.errors import StartupError

logger = logging.getLogger(__name__)

# With fewer cores than this, each model is better off using all of them in turn than a few of them all the time.
CORES_TO_DIVIDE = 8
_MOST_DRAFTER_THREADS = 8


@dataclass(frozen=True)
class Threads:
    target: int  # Of each rank.
    drafter: int
    oversubscribed: bool  # Whether together they are more than the cores.


def divide_cores(config: Config, cores: int) -> Threads:
    """The threads of each model: as the settings give them, and else a share of `cores`."""
    ranks = config.tensor_parallel
    enough_to_divide = cores >= CORES_TO_DIVIDE
    drafter = config.drafter_threads or (min(cores // 4, _MOST_DRAFTER_THREADS) if enough_to_divide else cores)
    drafter_has_own_cores = config.draft_model and enough_to_divide and drafter < cores
    target_cores = cores - drafter if drafter_has_own_cores else cores
    target = config.target_threads or max(target_cores // ranks, 1)
    return Threads(target, drafter, oversubscribed=ranks * target + drafter > cores)


def replica_options(config: Config) -> dict[str, Any]:
    """The options of the deployment by which Serve places a replica."""
    options: dict[str, Any] = {}
    # An embedded Ray has one CPU, for its one replica.
    if config.target_threads and config.device != "cuda" and not is_embedded():
        options["ray_actor_options"] = {"num_cpus": config.target_threads * config.tensor_parallel}
    # Serve places a replica before the replica asks for anything. It must not choose a node whose cores another
    # replica takes whole, nor, where the actors are to be beside their replica, one whose GPUs another has taken.
    takes_all_cores = config.device == "cpu" and not config.target_threads
    takes_its_nodes_gpus = config.one_node and config.device != "cpu"
    if takes_all_cores or takes_its_nodes_gpus:
        options["max_replicas_per_node"] = 1
    return options


def choose_device(config: Config, role: str, sites: Sequence[Site]) -> str:
    """Return "cuda" or "cpu" for all the ranks of one model, given where they run, and log where that is."""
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
    shares_gpu = any(gpu is not None for _, gpu in common)
    return shares_gpu or (bool(common) and threads.oversubscribed)


def _devices(sites: Sequence[Site]) -> set[tuple[str, str | None]]:
    """Each node and GPU that a model computes on. None is that node's CPU."""
    on_cpu = any(site.gpu_problem for site in sites)
    return {(site.node, None if on_cpu else site.gpu) for site in sites}


def _name(site: Site) -> str:
    return f"{'the CPU' if site.gpu is None else f'GPU {site.gpu}'} of node {site.node[:8]} ({site.address})"


def usable_cores() -> int:
    """How many physical cores this process can use, given its affinity and its container's quota."""
    allowed = loky.cpu_count()
    # loky can count physical cores too, but needs "core id" in /proc/cpuinfo, and warns where there is none.
    return min(allowed, psutil.cpu_count(logical=False) or allowed)
