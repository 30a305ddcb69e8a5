"""Which GPUs a replica asks for, given those that the cluster has. Nothing here calls Ray."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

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
    adjacent: int = 1  # How many of the first GPUs must be on one node: those of all ranks, or 1 if they may be split.

    @property
    def bundles(self) -> list[tuple[str | None, int]]:
        """The type and the number of GPUs in each of Ray's bundles. Ray never splits one between nodes."""
        return [(self.gpus[0], self.adjacent), *((kind, 1) for kind in self.gpus[self.adjacent :])]

    def fits(self, nodes: Sequence[Node], one_node: bool = False) -> bool:
        """Whether the nodes have these GPUs, free or not."""
        if one_node:
            return any(self.fits([node]) for node in nodes)
        have = _count(nodes)
        of_named_types = Counter(kind for kind in self.gpus if kind)
        has_large_node = any(node.gpus >= self.adjacent and self.gpus[0] in (None, node.gpu_type) for node in nodes)
        return len(self.gpus) <= have.total() and of_named_types <= have and has_large_node


def layouts(config: Config, nodes: Sequence[Node]) -> list[Layout]:
    """The layouts to ask for, best first. An empty list means the CPU."""
    needs_gpus = config.device == "cuda" or config.target_gpu_type or config.drafter_gpu_type
    if config.device == "cpu" or not (needs_gpus or any(node.gpus for node in nodes)):
        return []
    ranks = config.tensor_parallel
    target = (config.target_gpu_type,) * ranks
    unsplit = _with_drafter(Layout(target, adjacent=ranks), config, nodes)
    if ranks == 1 or config.one_node:
        return unsplit
    # Ranks exchange sums twice a layer, so the network between them costs more than a drafter on their GPU does.
    split = _with_drafter(Layout(target), config, nodes)
    only_split_fits = split[-1].fits(nodes) and not unsplit[-1].fits(nodes)
    return split if only_split_fits else unsplit + split


def worth_waiting_for(choices: Sequence[Layout], nodes: Sequence[Node]) -> list[Layout]:
    """The layouts for which an autoscaler is given time to add nodes.

    That is the best one. If nothing fits yet, it is also the best with split ranks, as all its nodes may be too small.
    """
    split = [layout for layout in choices if layout.adjacent < choices[0].adjacent]
    nothing_fits = not any(layout.fits(nodes) for layout in choices)
    return [choices[0], *split[:1]] if nothing_fits else [choices[0]]


def _with_drafter(target: Layout, config: Config, nodes: Sequence[Node]) -> list[Layout]:
    """The ways to add the drafter to the target's layout, best first."""
    if not config.draft_model:
        return [target]
    apart, together = replace(target, gpus=(*target.gpus, config.drafter_gpu_type)), replace(target, shared=True)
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
    elif replace(layout, adjacent=1).fits(nodes):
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
