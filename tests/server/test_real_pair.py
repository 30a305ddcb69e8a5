"""One server from its start to its drain: SmolLM2-135M drafting for SmolLM2-360M, on another address and with a key.

The tests run in order, and the last one stops the server. Each restart of a real actor costs seconds, so there is one
death and one stall here. tests/service/test_supervisor.py has every combination, with fake actors.
"""

import json
import signal
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle
from pathlib import Path

import grpc
import openai
import pytest
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub

from foredraft.client import AuthenticationError, Client, OverloadedError, UnavailableError, load_receipt
from foredraft.client.request import generate_request
from foredraft.protos.decoder_pb2_grpc import DecoderStub
from support.server import Server, scrape

HOST, KEY = "127.0.0.2", "open-sesame"
TOPICS = ["tides", "recursion", "bread", "the violin", "volcanoes", "chess", "inflation", "bees"]
TOKENS = 32
MAX_RUNNING, MAX_QUEUED = len(TOPICS), 2


@pytest.fixture(scope="module")
def timeline(tmp_path_factory):
    return tmp_path_factory.mktemp("timeline") / "timeline.json"


@pytest.fixture(scope="module")
def pair(timeline):
    models = ("--target", "HuggingFaceTB/SmolLM2-360M-Instruct", "--drafter", "HuggingFaceTB/SmolLM2-135M-Instruct")
    flags = ("--max-running", MAX_RUNNING, "--max-queued", MAX_QUEUED, "--stall-seconds", 12, "--timeline", timeline)
    with Server(*models, *flags, host=HOST, api_key=KEY, metrics=True) as running:
        yield running


class Streams:
    """Eight seeded streams, read in the background. They take the modes in turn."""

    def __init__(self, server, *modes):
        self.ids = [[] for _ in TOPICS]
        self._pool = ThreadPoolExecutor(len(TOPICS))
        numbered = zip(cycle(modes), range(len(TOPICS)))
        self._calls = [self._pool.submit(self._read, server, mode, number) for mode, number in numbered]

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
        status = HealthStub(channel).Check(HealthCheckRequest()).status
    return HealthCheckResponse.ServingStatus.Name(status)


def test_only_the_three_ports_are_on_its_host(pair):
    public = {(host, port) for host, port in pair.listening() if host != "127.0.0.1"}
    assert public == {(HOST, port) for port in (pair.grpc_port, pair.http_port, pair.metrics_port)}


def test_the_key_guards_every_port(pair):
    with Client(pair.grpc_address, api_key="wrong") as stranger, pytest.raises(AuthenticationError):
        stranger.info()
    with openai.OpenAI(base_url=f"{pair.http_url}/v1", api_key=KEY) as http:
        assert http.models.list().data
        with pytest.raises(openai.AuthenticationError):
            http.with_options(api_key="wrong").models.list()
    assert "# TYPE" in pair.scrape()
    with pytest.raises(AssertionError, match="status 401"):
        scrape(pair.host, pair.metrics_port, "wrong")


@pytest.mark.parametrize("mode", ["serial", "pipelined"])
def test_the_modes_give_the_same_tokens(pair, undisturbed, mode):
    streams = Streams(pair, mode)
    assert streams.finish() == undisturbed
    assert all(stats.accepted_tokens > TOKENS / 4 for stats in streams.stats)
    assert (sum(stats.ready_windows for stats in streams.stats) > 0) == (mode == "pipelined")


def test_the_receipts_of_every_release_pass(pair):
    stored = list(Path(__file__).parents[1].glob("compatibility/*/receipt.json"))
    assert {pair.client.audit(load_receipt(path), tolerance=0).verdict for path in stored} == {"consistent"}


def test_a_stalled_drafter_and_then_a_killed_target_are_replaced_and_change_no_token(pair, undisturbed):
    streams = Streams(pair, "serial", "pipelined")
    pair.wait_for(lambda: all(streams.ids), "all streams run")
    with pair.paused("DrafterActor"):
        before = sum(map(len, streams.ids))
        pair.wait_for(lambda: sum(map(len, streams.ids)) > before + 60, "they go on without the drafter")
        pair.actor("TargetActor").kill()
        pair.wait_for(lambda: health(pair) == "NOT_SERVING", "the loss is noticed")
        assert sum(len(ids) < TOKENS for ids in streams.ids) >= 6
        assert streams.finish() == undisturbed
        pair.wait_for_load(target_restarts=1, drafter_restarts=1, drafter_ready=True, target_pages_used=0)
    assert health(pair) == "SERVING"
    assert pair.client.generate("One, two, three,", max_tokens=12, mode="serial").speculation.accepted_tokens > 0


def test_sigterm_drains_a_full_server_and_leaves_only_its_timeline(pair, timeline):
    pair.client.generate("The history of the bicycle", max_tokens=40, mode="pipelined")
    check_that_sigterm_drains(pair)
    assert pair.wait() == 0
    assert not pair.leftovers()
    assert KEY not in pair.output and "Traceback" not in pair.output

    spans = [event for event in json.loads(timeline.read_text())["traceEvents"] if event["ph"] == "X"]
    passes, steps = ([(s["ts"], s["ts"] + s["dur"]) for s in spans if s["name"] == n] for n in ("verify", "run ahead"))
    draft_steps_inside_target_passes = sum(any(start < a and b < end for start, end in passes) for a, b in steps)
    assert draft_steps_inside_target_passes > 5


def check_that_sigterm_drains(server):
    calls = [{"seed": seed, "max_tokens": 6, "ignore_eos": True} for seed in range(MAX_RUNNING + MAX_QUEUED)]
    with ThreadPoolExecutor(MAX_RUNNING) as pool:
        expected = list(pool.map(lambda options: server.client.generate("x", mode="off", **options).token_ids, calls))
    with grpc.insecure_channel(server.grpc_address) as channel:
        with server.paused("TargetActor"):
            stub, key = DecoderStub(channel), [("authorization", f"Bearer {KEY}")]
            streams = [stub.GenerateStream(generate_request("x", options), metadata=key) for options in calls]
            server.wait_for_load(open_requests=len(calls))
            with pytest.raises(OverloadedError):
                server.client.generate("x")
            watch = HealthStub(channel).Watch(HealthCheckRequest())
            assert next(watch).status == HealthCheckResponse.SERVING

            server.signal_group(signal.SIGTERM)
            assert next(watch).status == HealthCheckResponse.NOT_SERVING
            with pytest.raises(UnavailableError):
                server.client.generate("x")
        assert [[token for reply in stream for token in reply.token_ids] for stream in streams] == expected
        assert list(watch) == []
