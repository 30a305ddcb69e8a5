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
        """Whether the nodes have these GPUs, free or not."""
        if one_node:
            return any(self.fits([node]) for node in nodes)
        have = _count(nodes)
        of_named_types = Counter(kind for kind in self.gpus if kind)
        return len(self.gpus) <= have.total() and of_named_types <= have


def layouts(config: Config, nodes: Sequence[Node]) -> list[Layout]:
    """The layouts to ask for, best first. An empty list means the CPU."""
    needs_gpus = config.device == "cuda" or config.target_gpu_type or config.drafter_gpu_type
    if config.device == "cpu" or not (needs_gpus or any(node.gpus for node in nodes)):
        return []
    target = (config.target_gpu_type,) * config.tensor_parallel
    if not config.draft_model:
        return [Layout(target)]
    apart, together = Layout((*target, config.drafter_gpu_type)), Layout(target, shared=True)
    if config.drafter_gpu_type:
        return [apart]
    # Where neither fits, an autoscaler is about to add nodes, and should add enough for the better one.
    only_together_fits = together.fits(nodes, config.one_node) and not apart.fits(nodes, config.one_node)
    if config.share_gpu or only_together_fits:
        return [together]
    return [apart, together]


def shortage(config: Config, layout: Layout, nodes: Sequence[Node]) -> str:
    """Why a replica did not get `layout`."""
    needed = _describe(Counter(layout.gpus))
    if config.one_node and len(layout.gpus) > 1:
        needed += " on one node"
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
    """Such as "2 GPUs of type H100 and 1 GPU"."""
    parts = []
    for kind, count in gpus.items():
        counted = f"{count} GPUs" if count > 1 else f"{count} GPU"
        parts.append(f"{counted} of type {kind}" if kind else counted)
    return " and ".join(parts) or "no GPU"
