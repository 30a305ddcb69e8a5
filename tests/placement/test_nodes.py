"""Placement on a real cluster of several nodes. Its GPUs are logical, so the models fall back to the CPU."""

import re
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch

from support import ray_node, reserving, tiny
from support.server import wait_until

pytestmark = pytest.mark.timeout(900)
TOKENS = 400
ASK = {"seed": 5, "max_tokens": TOKENS, "ignore_eos": True}


@pytest.fixture
def large(cluster):
    """A node with two GPUs, and the one CPU that a replica can take."""
    yield add_node(cluster, "H100", cpus=1, gpus=2)
    cluster.clear()


def add_node(cluster, gpu_type, **resources):
    return cluster.add_node(labels={"ray.io/accelerator-type": gpu_type}, **resources)


def test_a_replica_gets_the_gpus_that_are_there_or_is_told_what_is_missing(cluster, large):
    def reserve(*replicas):
        return cluster.call(reserving.reserve, *({"placement_seconds": 1} | settings for settings in replicas))

    apart, missing = reserve({"one_node": True}, {"target_gpu_type": "B200"})
    assert sorted(apart) == [(large.id, "0"), (large.id, "1")]
    assert "needs 1 GPU of type B200, but the cluster has 2 GPUs of type H100" in missing
    shared, squeezed = reserve({"share_gpu": True}, {})
    assert sorted([shared, squeezed]) == [[(large.id, "0")] * 2, [(large.id, "1")] * 2]
    assert reserve({"device": "cpu"}, {"device": "cpu"}) == [[(cluster.head.id,)] * 2] * 2  # Beside their maker.
    assert "2 replicas each use all the cores of node" in (cluster.home / "nodes.log").read_text()
    wait_until(lambda: not cluster.call(ray_node.placement_groups), "no group is left")


def test_ranks_stay_on_one_node_while_any_has_room(cluster, large):
    small = {add_node(cluster, "H100", cpus=0, gpus=1).id for _ in range(2)}
    divided = {"tensor_parallel": 2, "share_gpu": True, "placement_seconds": 1}
    (first, second, drafter), split = cluster.call(reserving.reserve, divided, divided)
    assert {first, second} == {(large.id, "0"), (large.id, "1")} and drafter == first
    assert {node for node, _ in split} == small
    assert "no node had 2 GPUs free" in (cluster.home / "nodes.log").read_text()


def test_a_divided_target_and_a_drafter_on_another_node(cluster, large, tiny_target, tiny_drafter):
    types = {"target_gpu_type": "H100", "drafter_gpu_type": "L4", "placement_seconds": 600}
    cluster.deploy_args(target=tiny_target, drafter=tiny_drafter, tensor_parallel=2, **types)
    wait_until(lambda: cluster.call(ray_node.placement_groups), "the replica asks for its GPUs", 300)
    small = add_node(cluster, "L4", cpus=0, gpus=1)  # As an autoscaler would.
    cluster.wait_until_running()

    log = "".join(path.read_text() for path in cluster.home.glob("ray/session_latest/logs/worker-*.err"))
    landed = {
        role: set(re.findall(r"GPU (\d) of node (\w+)", rest)) for role, rest in re.findall(r"(\w+) is on (.+)", log)
    }
    assert landed == {"target": {("0", large.id[:8]), ("1", large.id[:8])}, "drafter": {("0", small.id[:8])}}
    assert small.processes("ray::DrafterActor") and large.processes("ray::TargetActor")

    with cluster.client() as client:
        check_the_text(client)
        check_that_the_ranks_stay_on_loopback(large)
        small = check_that_streams_outlive_a_follower_and_the_drafters_node(cluster, client, large, small)
        assert small.processes("ray::DrafterActor")
        assert client.generate("x", max_tokens=20, ignore_eos=True, mode="serial").speculation.accepted_tokens

    (group,) = cluster.call(ray_node.placement_groups)
    large.processes("ray::ServeReplica")[0].kill()
    wait_until(
        lambda: group["name"] not in [each["name"] for each in cluster.call(ray_node.placement_groups)],
        "the dead replica's group is released",
    )


def check_the_text(client):
    prompt = client.tokenize("the small model")
    with torch.no_grad():
        stock = tiny.model().generate(torch.tensor([prompt]), max_new_tokens=30, eos_token_id=None)[0, len(prompt) :]
    for mode in ("off", "serial", "pipelined"):
        reply = client.generate(prompt, temperature=0, max_tokens=30, ignore_eos=True, mode=mode)
        assert (reply.token_ids, reply.guarantee) == (stock.tolist(), "SAME_TOKENS")
        assert mode != "serial" or reply.speculation.accepted_tokens


def check_that_the_ranks_stay_on_loopback(node):
    ranks = node.processes("ray::TargetActor") + node.processes("ray::FollowerActor")
    ends = [end for rank in ranks for each in rank.net_connections("inet") for end in (each.laddr, each.raddr) if end]
    assert len(ranks) == 2
    assert {end.ip.removeprefix("::ffff:") for end in ends} == {"127.0.0.1"}


def check_that_streams_outlive_a_follower_and_the_drafters_node(cluster, client, large, small):
    """Returns the drafter's new node."""
    expected = client.generate("x", mode="off", **ASK).token_ids
    (leader,), (follower,) = large.processes("ray::TargetActor"), large.processes("ray::FollowerActor")
    stream = client.stream("x", mode="off", **ASK)
    first = next(stream).token_ids
    follower.suspend()
    assert client.info().load.open_requests == 1
    cluster.kill_node(small)
    follower.kill()
    with ThreadPoolExecutor(1) as pool:
        rest = pool.submit(lambda: [token for reply in stream for token in reply.token_ids])
        assert first + rest.result() == expected
    assert not leader.is_running() or leader.status() == psutil.STATUS_ZOMBIE
    load = client.info().load
    assert (load.target_restarts, load.drafter_ready) == (1, False)

    small = add_node(cluster, "L4", cpus=0, gpus=1)
    wait_until(lambda: client.info().load.drafter_ready, "the drafter is back", 300)
    return small
