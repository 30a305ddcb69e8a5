"""Faults of the network and a lost head, under open streams. Each check prints what it measured.

They share one replica, whose start is dear. The first needs proxies that have had no call, and the last loses a host.
"""

import time

import pytest

from support import ray_node
from support.hosts import Hosts
from support.server import wait_until
from support.streams import Stream

pytestmark = pytest.mark.timeout(900)
CUT_SECONDS, LOSS_SECONDS = 30, 60
HEADLESS_SECONDS = 70  # By default, Ray's workers give up after 60.
VERDICT_SECONDS = 35  # After the cut, Ray's health checks go on failing until TCP next tries to send them.
LONGEST_PAUSE = 10  # Far over what a fault should cost, and under how long it lasts.
SETTINGS = {"target_gpu_type": "H100", "drafter_gpu_type": "L4", "placement_seconds": 300}
THRIFT = {"target_threads": 1, "drafter_threads": 1, "kv_cache_tokens": 16384}


@pytest.fixture(scope="module")
def hosts(pair):
    with Hosts(shared=[pair.folder], redis=True) as hosts:
        hosts.add_node("target", cpus=1, gpu_type="H100")
        hosts.add_node("drafter", gpu_type="L4", round_trip_ms=2)
        hosts.deploy_args("support.slow_target:build", target=pair.target, drafter=pair.drafter, **SETTINGS, **THRIFT)
        hosts.wait_until_running()
        for name in ("head", "target"):
            wait_until(lambda name=name: hosts.has_route(name), f"the proxy on {name} knows the application")
        yield hosts


def begin(client, tokens, seed=0):
    stream = Stream(client, seed, tokens)
    wait_until(lambda: stream.drafted_after(0) or stream.done, "drafts are accepted")
    assert stream.midway
    return stream


def test_the_head_is_killed_and_restarted(hosts, pair):
    target, drafter = hosts.node("target"), hosts.node("drafter")
    (replica,) = target.processes("ray::ServeReplica")
    with hosts.client("head", "target") as roaming, hosts.client("target", retry_seconds=0) as direct:
        moved = begin(roaming, 1000)
        hosts.head.kill()
        killed = time.monotonic()
        assert moved.midway
        steady = begin(direct, 3000, seed=1)
        drafter.processes("ray::DrafterActor")[0].kill()  # Only a head can start another.

        calls = []
        while time.monotonic() < killed + HEADLESS_SECONDS:
            began = time.monotonic()
            Stream(direct, seed=len(calls), max_tokens=4).check_against(pair.reference)
            calls.append(time.monotonic() - began)
            time.sleep(2)
        assert steady.midway

        hosts.start_head()
        restarted = time.monotonic()
        wait_until(lambda: hosts.has_route("head"), "the new head's proxy knows the application")
        with hosts.client("head") as client:
            Stream(client, seed=0, max_tokens=4).check_against(pair.reference)
        served = time.monotonic() - restarted
        wait_until(lambda: direct.info().load.drafter_ready, "there is a new drafter")
        for stream in (moved, steady):
            stream.check_against(pair.reference)
    print(
        f"\nno head for {restarted - killed:.0f} s: {len(calls)} new calls, the slowest in {max(calls):.2f} s; longest "
        f"pause {steady.longest_pause:.2f} s, or {moved.longest_pause:.2f} s for a stream from the head's proxy; "
        f"the new head served after {served:.0f} s"
    )
    assert max(*calls, steady.longest_pause, moved.longest_pause) < LONGEST_PAUSE
    assert target.processes("ray::ServeReplica") == [replica]


def test_the_drafters_host_is_cut_off_and_comes_back(hosts, pair):
    node = hosts.node("drafter")
    with hosts.client("head", retry_seconds=0) as client:
        stream = begin(client, 1500)
        with hosts.network.cut_off(node.host):
            cut = time.monotonic()
            time.sleep(CUT_SECONDS)
            assert stream.midway and not stream.drafted_after(cut + LONGEST_PAUSE)
        healed = time.monotonic()
        stream.check_against(pair.reference)
    assert stream.drafted_after(healed), "drafting did not come back"
    back = stream.drafted_after(healed) - healed
    print(f"\ndrafter cut off: longest pause {stream.longest_pause:.2f} s; drafting again after {back:.1f} s")
    assert stream.longest_pause < LONGEST_PAUSE
    time.sleep(max(healed + VERDICT_SECONDS - time.monotonic(), 0))
    assert node.id in hosts.call(ray_node.live_nodes)


def test_one_packet_in_a_hundred_is_lost(hosts, pair):
    with hosts.client("head", retry_seconds=0) as client:
        with hosts.network.losing(percent=1):
            streams, ends = [], time.monotonic() + LOSS_SECONDS
            while time.monotonic() < ends:
                streams.append(Stream(client, len(streams), 600))
                wait_until(lambda: streams[-1].done, "the stream has ended")
            dropped = hosts.network.dropped_packets()
        for stream in streams:
            stream.check_against(pair.reference)
    pause = max(stream.longest_pause for stream in streams)
    print(f"\n1% loss: {dropped} packets dropped under {len(streams)} streams; longest pause {pause:.2f} s")
    assert dropped and pause < LONGEST_PAUSE
    assert all(stream.drafted_after(0) for stream in streams)


def test_the_targets_host_is_cut_off(hosts, pair):
    """One stream loses only its replica. The other's proxy is on that host too, so nobody can tell it."""
    spare = hosts.add_node("spare", cpus=1, gpu_type="H100")
    with hosts.client("head") as relayed, hosts.client("target", "head") as direct:
        streams = [begin(relayed, 600), begin(direct, 600, seed=1)]
        with hosts.network.cut_off(hosts.node("target").host):
            assert all(stream.midway for stream in streams)
            for stream in streams:
                stream.check_against(pair.reference)
    pauses = [stream.longest_pause for stream in streams]
    print(
        "\ntarget cut off: a pause of {:.0f} s through the head's proxy, and {:.0f} s through its own".format(*pauses)
    )
    assert spare.processes("ray::TargetActor")
    assert max(pauses) < 300  # gRPC's own keepalive would take longer.
