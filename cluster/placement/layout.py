"""Which GPUs a replica asks for, given those that the cluster has. Nothing here calls Ray."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from foredraft.cluster.config import Config


@dataclass(frozen=True)
class Node:
    id: str
    gpus: int  # Whether in use or not.
    gpu_type: str | None = None


@dataclass(frozen=True)
class Layout:
    """A GPU for each rank of the target, and then one for the drafter if it has its own. None is any type."""

    gpus: tuple[str | None, ...]
    shared: bool = False  # Whether the drafter is on the first rank's.

    def fits(self, nodes: Sequence[Node], one_node: bool = False) -> bool:
        if one_node:
            return any(self.fits([node]) for node in nodes)
        have = _count(nodes)
        return len(self.gpus) <= have.total() and Counter(filter(None, self.gpus)) <= have


def layouts(config: Config, nodes: Sequence[Node]) -> list[Layout]:
    """What to ask for, best first. None at all means the CPU."""
    required = config.device == "cuda" or config.target_gpu_type or config.drafter_gpu_type
    if config.device == "cpu" or not (required or any(node.gpus for node in nodes)):
        return []
    target = (config.target_gpu_type,) * config.tensor_parallel
    if not config.draft_model:
        return [Layout(target)]
    apart, together = Layout((*target, config.drafter_gpu_type)), Layout(target, shared=True)
    if config.drafter_gpu_type:
        return [apart]
    # Where neither fits, an autoscaler is about to add nodes, and should add enough for the better one.
    if config.share_gpu or (together.fits(nodes, config.one_node) and not apart.fits(nodes, config.one_node)):
        return [together]
    return [apart, together]


def shortage(config: Config, layout: Layout, nodes: Sequence[Node]) -> str:
    """Why a replica did not get `layout`."""
    needed = _describe(Counter(layout.gpus)) + " on one node" * (config.one_node and len(layout.gpus) > 1)
    have = _describe(_count(nodes))
    if layout.fits(nodes, config.one_node):
        problem = f"too few of the cluster's {have} are free"
    elif layout.fits(nodes):
        problem = f"no one node has that, among the cluster's {have}"
    else:
        problem = f"the cluster has {have}"
    return f"a replica needs {needed}, but {problem}"


def _count(nodes: Sequence[Node]) -> Counter[str | None]:
    return Counter(node.gpu_type for node in nodes for _ in range(node.gpus))


def _describe(gpus: Counter[str | None]) -> str:
    kinds = [f"{count} GPU{'s' * (count > 1)}" + f" of type {kind}" * bool(kind) for kind, count in gpus.items()]
    return " and ".join(kinds) or "no GPU"
