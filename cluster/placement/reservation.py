"""A replica's placement group.

The replica makes it, rather than Serve, so that it can fit the GPUs that the cluster has at that moment, and say what
is missing where Serve would wait for ever. Ray removes a group when its maker dies, however that happens.
"""

import asyncio
import logging
import uuid
from typing import Any

import ray
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from foredraft.cluster.config import Config
from foredraft.cluster.loopback import is_embedded
from foredraft.cluster.placement.layout import Layout, Node, layouts, shortage, worth_waiting_for
from foredraft.decoding.errors import StartupError

logger = logging.getLogger(__name__)

_GPU_TYPE_LABEL = "ray.io/accelerator-type"
_NODE_LABEL = "ray.io/node-id"
_GRANT_SECONDS = 10.0  # How long Ray may take to grant what is there and free.
_CPU_GROUP, _GPU_GROUP = "foredraft-cpu-", "foredraft-gpu-"

ActorOptions = dict[str, Any]  # Ray's options that place one actor.


class ReservedHardware:
    """The hardware of one replica. Once it is acquired, these options put each actor on its share."""

    target_options: list[ActorOptions]  # By rank.
    drafter_options: ActorOptions

    def __init__(self, config: Config) -> None:
        self._config = config
        self._here = ray.get_runtime_context().get_node_id()  # The replica's own node.
        self._group: PlacementGroup | None = None

    async def acquire(self) -> None:
        """Wait until Ray grants the best layout that it can, or raise `StartupError` with what is missing."""
        try:
            if choices := layouts(self._config, _nodes()):
                await self._acquire_gpus(choices)
            else:
                await self._acquire_cpu()
        except BaseException:
            self.release()
            raise

    def release(self) -> None:
        if self._group is not None:
            ray.util.remove_placement_group(self._group)
        self._group = None

    async def _acquire_cpu(self) -> None:
        """Put the actors on the replica's own node. Serve has claimed their cores, so the group only marks it."""
        await self._request(_CPU_GROUP, [{"memory": 1}], [{_NODE_LABEL: self._here}]).ready()
        beside_replica = self._options(bundle=0, gpus=0)
        self.target_options = [beside_replica] * self._config.tensor_parallel
        self.drafter_options = beside_replica
        if not self._config.target_threads and (replicas := _cpu_replicas_on(self._here)) > 1:
            advice = "set target_threads and drafter_threads, or device to cpu for one replica a node"
            logger.warning("%d replicas each use all the cores of node %s: %s", replicas, self._here[:8], advice)

    async def _acquire_gpus(self, choices: list[Layout]) -> None:
        """Take the first of these layouts that Ray grants in time."""
        config, best = self._config, choices[0]
        can_grow = not is_embedded() or len(_nodes()) > 1  # An embedded Ray is one node, for good.
        awaited = worth_waiting_for(choices, _nodes()) if can_grow else []
        for layout in choices:
            # Only a pending group makes an autoscaler add nodes, so these are asked for even if they do not fit.
            seconds_to_grow = config.placement_seconds if layout in awaited else 0
            seconds_to_grant = _GRANT_SECONDS if layout.fits(_nodes(), config.one_node) else 0
            seconds = max(seconds_to_grow, seconds_to_grant)
            if seconds and await self._granted(layout, seconds):
                break
        else:
            waited = f" after {config.placement_seconds:g} s (placement_seconds)" if can_grow else ""
            raise StartupError(shortage(config, layout, _nodes()) + waited)
        if layout.adjacent < config.tensor_parallel:
            logger.warning(
                "no node had %d GPUs free, so the target's ranks exchange their sums over the network",
                config.tensor_parallel,
            )
        if layout.shared and not best.shared:
            logger.warning("the drafter got no GPU of its own, and shares the target's")
        self._assign_gpus(layout)

    def _assign_gpus(self, layout: Layout) -> None:
        """Give each rank a GPU, and the drafter the one after those, or half of the first."""
        ranks = self._config.tensor_parallel
        bundle_by_gpu = [bundle for bundle, (_, gpus) in enumerate(layout.bundles) for _ in range(gpus)]
        self.target_options = [self._options(bundle, gpus=1) for bundle in bundle_by_gpu[:ranks]]
        if layout.shared:  # Ray fills up a GPU that is partly taken before it breaks into another.
            self.target_options[0] = self.drafter_options = self._options(bundle=0, gpus=0.5)
        elif len(layout.gpus) > ranks:
            self.drafter_options = self._options(bundle_by_gpu[ranks], gpus=1)
        else:  # A drafter with no model needs no GPU.
            self.drafter_options = self._options(bundle=0, gpus=0)

    async def _granted(self, layout: Layout, seconds: float) -> bool:
        """Ask for a layout, and return whether Ray granted it in time. If not, the request is withdrawn."""
        selectors = [{_GPU_TYPE_LABEL: kind} if kind else {} for kind, _ in layout.bundles]
        fits_here = layout.fits([node for node in _nodes() if node.id == self._here])
        if self._config.one_node and fits_here:
            # Beside the replica, whose node has a proxy. KubeRay counts no pod without one as ready.
            selectors = [selector | {_NODE_LABEL: self._here} for selector in selectors]
        group = self._request(_GPU_GROUP, [{"GPU": gpus} for _, gpus in layout.bundles], selectors)
        try:
            async with asyncio.timeout(seconds):
                await group.ready()
        except TimeoutError:
            self.release()
        return self._group is not None

    def _request(self, prefix: str, bundles: list[dict[str, float]], selectors: list[dict[str, str]]) -> PlacementGroup:
        strategy = "STRICT_PACK" if self._config.one_node else "PACK"
        name = prefix + uuid.uuid4().hex
        self._group = group = ray.util.placement_group(bundles, strategy, name, bundle_label_selector=selectors)
        return group

    def _options(self, bundle: int, gpus: float) -> ActorOptions:
        assert self._group is not None
        strategy = PlacementGroupSchedulingStrategy(self._group, bundle)
        return {"num_cpus": 0, "num_gpus": gpus, "scheduling_strategy": strategy}


def _nodes() -> list[Node]:
    return [
        Node(node["NodeID"], int(node["Resources"].get("GPU", 0)), node["Labels"].get(_GPU_TYPE_LABEL) or None)
        for node in ray.nodes()
        if node["Alive"]
    ]


def _cpu_replicas_on(node: str) -> int:
    groups = [group for group in ray.util.placement_group_table().values() if group["state"] == "CREATED"]
    return sum(
        group["name"].startswith(_CPU_GROUP) and node in group["bundles_to_node_id"].values() for group in groups
    )
