"""The CPU overlay's Serve config on a real cluster. A replica's start is dear, so one story shows it all with four.

The reference is the embedded server's target alone. Until a node is lost, the client never calls twice, so a stream
that survives was drained and not resumed.
"""

import contextlib
import re
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import openai
import psutil
import pytest
import yaml
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub

from foredraft.protos import decoder_pb2 as pb
from foredraft.protos.decoder_pb2_grpc import DecoderStub
from support import manifests
from support.callers import narrow_channel, wordy_request
from support.server import wait_until
from support.streams import LONG, hold, inch

PATIENCE = 900
SETTINGS = {
    "scale_at_requests": 5,
    "scale_up_seconds": 1,
    "scale_down_seconds": 3,
    # A suspended target keeps its streams open, and a drain that waited for its limit would fail the test.
    "stall_seconds": 2 * PATIENCE,
    "drain_seconds": 2 * PATIENCE,
}


@pytest.mark.timeout(2 * PATIENCE)
def test_streams_outlive_scaling_an_update_and_a_lost_node(cluster, server, tiny_target, tiny_drafter, caplog):
    try:
        with cluster.client(retry_seconds=0, timeout=None) as client, grpc.insecure_channel(client.address) as channel:
            story = Story(cluster, client, channel, server.client)
            story.deploy(target=tiny_target, drafter=tiny_drafter)
            story.check_the_metrics()
            story.scale_up()
            story.check_that_every_socket_is_on_loopback()
            story.check_that_sessions_stick()
            story.check_health_with_a_target_down()
            story.check_that_a_reader_that_is_behind_can_cancel()
            story.scale_down()
            story.update(target=tiny_target, drafter="none")
            story.lose_the_node(caplog)
    finally:
        cluster.clear()


def overlay_with(**models):
    config = yaml.safe_load(manifests.serve_config("cpu"))
    config["applications"][0]["args"] |= models | SETTINGS | {"revision": None, "drafter_revision": None}
    return config


def target_on(node):
    (process,) = node.processes("ray::TargetActor")
    return process


def is_suspended(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_STOPPED


class Story:
    next_breath = 0

    def __init__(self, cluster, client, channel, reference):
        self.cluster, self.client, self.reference = cluster, client, reference
        self.decoder, self.health = DecoderStub(channel), HealthStub(channel)

    def deploy(self, **models):
        self.first = self.cluster.add_node(metrics=True)
        self.cluster.deploy(overlay_with(**models))
        self.cluster.wait_until_running()
        options = {"seed": 1, "max_tokens": 40, "ignore_eos": True}
        reply = self.client.generate("the small", mode="pipelined", **options)
        assert reply.token_ids == self.reference.generate("the small", mode="off", **options).token_ids
        assert reply.speculation.accepted_tokens > 0

    def check_the_metrics(self):
        missing = manifests.metrics_used()
        assert len(missing) > 10
        deadline = time.monotonic() + 120
        while missing and time.monotonic() < deadline:
            missing -= set(re.findall(r"^\w+", self.cluster.scrape(), re.MULTILINE))
            time.sleep(1)
        assert not missing

    def scale_up(self):
        self.second = self.cluster.add_node()
        assert self.states() == {self.first: "RUNNING"}
        self.long, *self.short = hold(target_on(self.first), self.client, [LONG, *[160] * 6])
        self.wait(lambda: self.states() == {self.first: "RUNNING", self.second: "RUNNING"}, "there are two replicas")
        self.wait(lambda: self.open_requests() == 0, "the proxy knows of the second")
        assert all(stream.midway for stream in (self.long, *self.short))

    def check_that_every_socket_is_on_loopback(self):
        pids = {process.pid for process in self.cluster.processes()}
        ends = [end for each in psutil.net_connections() if each.pid in pids for end in (each.laddr, each.raddr) if end]
        assert {end.ip.removeprefix("::ffff:") for end in ends} == {"127.0.0.1"}

    def check_that_sessions_stick(self):
        """The replicas are told apart by their load: the first has seven requests open, and the second none."""
        assert {self.open_requests() for _ in range(10)} == {0}  # With no session, the less busy one.
        found = {f"talk-{number}": {self.open_requests(f"talk-{number}") for _ in range(3)} for number in range(24)}
        assert {frozenset(loads) for loads in found.values()} == {frozenset({7}), frozenset({0})}
        self.sessions = {self.first if loads == {7} else self.second: session for session, loads in found.items()}

        turn = self.client.generate("the small model guesses " * 9, max_tokens=8, session_id=self.sessions[self.second])
        again = self.client.generate(
            "the small model guesses " * 10, max_tokens=1, session_id=self.sessions[self.second]
        )
        assert turn.usage.cached_tokens == 0 < again.usage.cached_tokens

        busy = self.sessions[self.first]
        with (
            openai.OpenAI(base_url=f"{self.cluster.http_url}/v1", api_key="none", max_retries=0) as http,
            ThreadPoolExecutor(2) as pool,
        ):
            headers = {"X-Session-Id": busy}
            model = self.client.info().target
            calls = [
                pool.submit(self.client.generate, "x", max_tokens=1, session_id=busy),
                pool.submit(http.completions.create, model=model, prompt="x", max_tokens=1, extra_headers=headers),
            ]
            self.wait(lambda: self.open_requests(busy) == 9 or any(call.done() for call in calls), "both have arrived")
            assert self.open_requests(busy) == 9
            self.run_until_done(self.first, lambda: all(call.done() for call in calls))
            assert all(call.result() for call in calls)

    def check_health_with_a_target_down(self):
        session_id, lost = self.sessions[self.second], target_on(self.second)
        watch = self.watch()
        lost.kill()
        (reloading,) = self.wait(lambda: set(self.second.processes("ray::TargetActor")) - {lost}, "it is replaced")
        reloading.suspend()
        self.wait(lambda: self.open_requests(session_id) > 0, "the session has moved to the first replica")
        assert {self.health.Check(HealthCheckRequest()).status for _ in range(10)} == {HealthCheckResponse.SERVING}
        reloading.resume()
        self.wait(lambda: self.open_requests(session_id) == 0, "the session is back")
        heard = []
        with ThreadPoolExecutor(1) as pool:
            pool.submit(heard.extend, watch)
            time.sleep(0.5)
            watch.cancel()
        assert heard == []  # It never said that the service was down.

    def check_that_a_reader_that_is_behind_can_cancel(self):
        session_id, target = self.sessions[self.second], target_on(self.second)
        with narrow_channel(self.cluster.grpc_address) as channel:
            call = DecoderStub(channel).GenerateStream(wordy_request(n=1), metadata=[("session_id", session_id)])
            self.client.generate("x", max_tokens=40, ignore_eos=True, session_id=session_id)  # The window fills.
            target.suspend()
            assert self.open_requests(session_id) == 1
            call.cancel()
            self.wait(lambda: self.open_requests(session_id) == 0, "the replica has dropped it")
            target.resume()

    def scale_down(self):
        (other,) = hold(target_on(self.second), self.client, [LONG], self.sessions[self.second])
        streams = {self.first: self.long, self.second: other}
        watch = self.watch()  # It must not hold a replica up.
        self.run_until_done(self.first, lambda: all(stream.done for stream in self.short))
        leaving = self.wait_for_a_drain()
        assert all(stream.midway for stream in streams.values())
        self.finish([*streams.values(), *self.short], *streams)
        (self.survivor,) = set(streams) - {leaving}
        self.spare = leaving
        self.wait(lambda: self.states() == {self.survivor: "RUNNING"}, "one replica is left")
        self.wait(lambda: not any(map(leaving.processes, ("ray::Target", "ray::Drafter"))), "its actors have gone")
        watch.cancel()

    def update(self, **models):
        streams = hold(target_on(self.survivor), self.client, [LONG] * 3)
        self.cluster.deploy(overlay_with(**models))
        (unlucky,) = self.wait(lambda: self.spare.processes("ray::ServeReplica"), "a new replica starts")
        unlucky.kill()  # One failed start must not end the update.
        assert self.client.info().drafter != "none"  # The old replica takes calls until a new one can.
        assert self.wait_for_a_drain() == self.survivor
        assert self.states()[self.spare] == "RUNNING"
        assert self.client.info().drafter == "none"
        assert all(stream.midway for stream in streams)
        self.finish(streams, self.survivor)
        self.cluster.wait_until_running()
        self.survivor, self.spare = self.spare, self.survivor

    def lose_the_node(self, caplog):
        with self.cluster.client(retry_seconds=PATIENCE, timeout=None) as client:
            # For a moment they count twice, on the lost replica and in the proxy, and three would add a replica.
            streams = hold(target_on(self.survivor), client, [LONG] * 2)
            self.cluster.kill_node(self.survivor)
            assert all(stream.midway for stream in streams)
            self.finish(streams)
        assert caplog.text.count("trying again") >= len(streams)
        self.wait(lambda: self.states() == {self.spare: "RUNNING"}, "the replica is on the other node")

    def wait(self, condition, what):
        return wait_until(lambda: self.breathe() or condition(), what, PATIENCE)

    def run_until_done(self, node, is_done):
        inch(target_on(node), lambda: self.breathe() or is_done(), "the calls are answered")

    def breathe(self):
        """gRPC gives up on a process that answers no ping for a minute, so suspended targets get a moment at times."""
        if time.monotonic() > self.next_breath:
            self.next_breath = time.monotonic() + 8
            for target in filter(is_suspended, self.cluster.processes("ray::TargetActor")):
                inch(target, lambda: True, "it has had a moment")

    def states(self):
        """The state of the replica on each node."""
        status = self.cluster.status()
        assert status["status"] != "DEPLOY_FAILED", status
        nodes = {node.id: node for node in self.cluster.workers}
        replicas = status["deployments"]["Decoder"]["replicas"]
        return {nodes.get(each.get("node_id")): each["state"] for each in replicas}  # None until it is placed.

    def open_requests(self, session_id=None):
        """Of the replica that this call reaches."""
        metadata = [("session_id", session_id)] if session_id else []
        return self.decoder.GetModelInfo(pb.GetModelInfoRequest(), metadata=metadata).load.open_requests

    def watch(self):
        watch = self.health.Watch(HealthCheckRequest(), timeout=PATIENCE)
        assert next(watch).status == HealthCheckResponse.SERVING
        return watch

    def wait_for_a_drain(self):
        def draining():
            return [node for node, state in self.states().items() if state == "STOPPING" and self.holds_streams(node)]

        (node,) = self.wait(draining, "a replica drains")
        time.sleep(3)  # Serve would stop an idle replica after 2 s.
        assert self.states()[node] == "STOPPING"
        return node

    @staticmethod
    def holds_streams(node):
        return node is not None and any(map(is_suspended, node.processes("ray::TargetActor")))

    def finish(self, streams, *nodes):
        for node in nodes:
            target_on(node).resume()
        for stream in streams:
            stream.check_against(self.reference)
