"""A replica's placement group.

The replica makes it, rather than Serve, so that it can fit the GPUs that the cluster has at that moment, and say what
is missing where Serve would wait for ever. Ray removes a group when its maker dies, however that happens.
"""

import asyncio
import logging
import os
import uuid
from typing import Any

import ray
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from foredraft.cluster.config import Config
from foredraft.cluster.loopback import HOST_VARIABLE
from foredraft.cluster.placement.layout import Layout, Node, layouts, shortage
from foredraft.decoding.errors import StartupError

logger = logging.getLogger(__name__)

_GPU_TYPE_LABEL = "ray.io/accelerator-type"
_NODE_LABEL = "ray.io/node-id"
_GRANT_SECONDS = 10.0  # How long Ray may take to grant what is there and free.
_CPU_GROUP, _GPU_GROUP = "foredraft-cpu-", "foredraft-gpu-"

Seat = dict[str, Any]  # Ray's options for one actor.


class Reservation:
    target_seats: list[Seat]  # By rank.
    drafter_seat: Seat

    def __init__(self, config: Config) -> None:
        self._config = config
        self._here = ray.get_runtime_context().get_node_id()
        self._group: PlacementGroup | None = None

    async def acquire(self) -> None:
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
        """The actors run on the cores that Serve claimed for the replica, so the group only marks its node."""
        await self._request(_CPU_GROUP, [{"memory": 1}], [{_NODE_LABEL: self._here}]).ready()
        self.target_seats, self.drafter_seat = [self._seat(0, 0)] * self._config.tensor_parallel, self._seat(0, 0)
        if not self._config.target_threads and (replicas := _cpu_replicas_on(self._here)) > 1:
            advice = "set target_threads and drafter_threads, or device to cpu for one replica a node"
            logger.warning("%d replicas each use all the cores of node %s: %s", replicas, self._here[:8], advice)

    async def _acquire_gpus(self, choices: list[Layout]) -> None:
        config, best = self._config, choices[0]
        can_grow = HOST_VARIABLE not in os.environ or len(_nodes()) > 1  # An embedded Ray is one node, for good.
        for layout in choices:
            # Only a pending group makes an autoscaler add nodes, so the best is asked for even if it does not fit.
            patience = config.placement_seconds if layout is best and can_grow else 0
            seconds = max(patience, _GRANT_SECONDS if layout.fits(_nodes(), config.one_node) else 0)
            if seconds and await self._granted(layout, seconds):
                break
        else:
            waited = f" after {config.placement_seconds:g} s (placement_seconds)" if can_grow else ""
            raise StartupError(shortage(config, layout, _nodes()) + waited)
        if layout is not best:
            logger.warning("the drafter got no GPU of its own, and shares the target's")

        ranks, half = config.tensor_parallel, 0.5 if layout.shared else 0
        self.target_seats = [self._seat(0, 1 - half), *(self._seat(rank, 1) for rank in range(1, ranks))]
        self.drafter_seat = self._seat(ranks, 1) if len(layout.gpus) > ranks else self._seat(0, half)

    async def _granted(self, layout: Layout, seconds: float) -> bool:
        selectors = [{_GPU_TYPE_LABEL: kind} if kind else {} for kind in layout.gpus]
        if self._config.one_node and layout.fits([node for node in _nodes() if node.id == self._here]):
            # Beside the replica, whose node has a proxy. KubeRay counts no pod without one as ready.
            selectors = [selector | {_NODE_LABEL: self._here} for selector in selectors]
        group = self._request(_GPU_GROUP, [{"GPU": 1} for _ in layout.gpus], selectors)
        try:
            async with asyncio.timeout(seconds):
                await group.ready()
        except TimeoutError:
            self.release()
        return self._group is not None

    def _request(self, prefix: str, bundles: list[dict[str, float]], selectors: list[dict[str, str]]) -> PlacementGroup:
        strategy, name = "STRICT_PACK" if self._config.one_node else "PACK", prefix + uuid.uuid4().hex
        self._group = group = ray.util.placement_group(bundles, strategy, name, bundle_label_selector=selectors)
        return group

    def _seat(self, bundle: int, gpus: float) -> Seat:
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
