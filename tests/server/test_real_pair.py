"""SmolLM2-135M drafting for SmolLM2-360M, while their actors are killed and stalled."""

import json
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from foredraft.client import load_receipt
from support.server import Server

TOPICS = ["tides", "recursion", "bread", "the violin", "volcanoes", "chess", "inflation", "bees"]
TOKENS = 48


@pytest.fixture(scope="module")
def timeline(tmp_path_factory):
    return tmp_path_factory.mktemp("timeline") / "timeline.json"


@pytest.fixture(scope="module")
def pair(timeline):
    models = ("--target", "HuggingFaceTB/SmolLM2-360M-Instruct", "--drafter", "HuggingFaceTB/SmolLM2-135M-Instruct")
    with Server(*models, "--stall-seconds", 8, "--timeline", timeline) as running:
        yield running


class Streams:
    """Eight seeded streams, read in the background."""

    def __init__(self, server, mode):
        self.ids = [[] for _ in TOPICS]
        self._pool = ThreadPoolExecutor(len(TOPICS))
        self._calls = [self._pool.submit(self._read, server, mode, number) for number in range(len(TOPICS))]

    def _read(self, server, mode, number):
        chat = [{"role": "user", "content": f"Explain {TOPICS[number]}."}]
        options = {"temperature": (0, 0.7, 1)[number % 3], "seed": number, "max_tokens": TOKENS, "ignore_eos": True}
        for reply in server.client.stream(chat, mode=mode, **options):
            self.ids[number] += reply.token_ids
        return reply.speculation

    def finish(self):
        with self._pool:
            self.stats = [call.result() for call in self._calls]
        return self.ids


@pytest.fixture(scope="module")
def undisturbed(pair):
    return Streams(pair, "off").finish()


def health(server):
    with grpc.insecure_channel(server.grpc_address) as channel:
        status = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest()).status
    return health_pb2.HealthCheckResponse.ServingStatus.Name(status)


@pytest.mark.parametrize("mode", ["serial", "pipelined"])
def test_the_modes_give_the_same_tokens(pair, undisturbed, mode):
    streams = Streams(pair, mode)
    assert streams.finish() == undisturbed
    assert all(stats.accepted_tokens > TOKENS / 4 for stats in streams.stats)
    assert (sum(stats.ready_windows for stats in streams.stats) > 0) == (mode == "pipelined")


def test_the_receipts_of_every_release_pass(pair):
    stored = list(Path(__file__).parents[1].glob("compatibility/*/receipt.json"))
    assert {pair.client.audit(load_receipt(path), tolerance=0).verdict for path in stored} == {"consistent"}


def test_killing_the_drafter_and_then_the_target_changes_no_token(pair, undisturbed):
    streams = Streams(pair, "pipelined")
    pair.wait_for(lambda: all(streams.ids), "all streams run")
    pair.actor("DrafterActor").kill()
    before = sum(map(len, streams.ids))
    pair.wait_for(lambda: sum(map(len, streams.ids)) > before + 40, "they go on without the drafter")
    pair.actor("TargetActor").kill()
    pair.wait_for(lambda: health(pair) == "NOT_SERVING", "the loss is noticed")
    assert sum(len(ids) < TOKENS for ids in streams.ids) >= 6
    assert streams.finish() == undisturbed

    pair.wait_for_load(target_restarts=1, drafter_restarts=1, drafter_ready=True, target_pages_used=0)
    assert health(pair) == "SERVING"
    assert pair.client.generate("One, two, three,", max_tokens=12, mode="serial").speculation.accepted_tokens > 0


def test_stalled_actors_are_replaced(pair, undisturbed):
    restarts = pair.client.info().load.target_restarts
    streams = Streams(pair, "serial")
    pair.wait_for(lambda: all(streams.ids), "all streams run")
    with pair.paused("DrafterActor"):
        before = sum(map(len, streams.ids))
        pair.wait_for(lambda: sum(map(len, streams.ids)) > before + 60, "they go on without the drafter")
        with pair.paused("TargetActor"):
            pair.wait_for(lambda: health(pair) == "NOT_SERVING", "the stall is noticed")
            assert streams.finish() == undisturbed
            pair.wait_for_load(target_restarts=restarts + 1, drafter_restarts=restarts + 1, drafter_ready=True)


def test_the_timeline_shows_draft_steps_inside_target_passes(pair, timeline):
    """Last, because the timeline is written when the server stops."""
    pair.client.generate("The history of the bicycle", max_tokens=40, mode="pipelined")
    pair.process.send_signal(signal.SIGTERM)
    assert pair.wait() == 0
    spans = [event for event in json.loads(timeline.read_text())["traceEvents"] if event["ph"] == "X"]
    passes, steps = ([(s["ts"], s["ts"] + s["dur"]) for s in spans if s["name"] == n] for n in ("verify", "run ahead"))
    assert sum(any(start < a and b < end for start, end in passes) for a, b in steps) > 5
    assert not pair.leftovers()
