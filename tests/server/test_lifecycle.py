"""Starting and stopping. Each start takes many seconds, so each test checks all that its start can show."""

import ipaddress
import json
import signal
from contextlib import closing

import grpc
import openai
import psutil
import pytest
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub

from foredraft.client import AuthenticationError, Client, OverloadedError, UnavailableError
from foredraft.protos import decoder_pb2 as pb
from foredraft.protos.decoder_pb2_grpc import DecoderStub
from support import tiny
from support.server import Command, Server, scrape, wait_until

KEY = "open-sesame"


def sockets(command):
    return [each for process in command.processes() for each in process.net_connections("inet")]


def plain(address):
    ip = ipaddress.ip_address(address.ip)
    return str(getattr(ip, "ipv4_mapped", None) or ip)


def listening(command):
    return {(plain(each.laddr), each.laddr.port) for each in sockets(command) if each.status == psutil.CONN_LISTEN}


def test_every_socket_is_on_loopback(server):
    assert {("127.0.0.1", server.grpc_port), ("127.0.0.1", server.http_port)} < listening(server)
    assert {plain(end) for each in sockets(server) for end in (each.laddr, each.raddr) if end} == {"127.0.0.1"}


def test_only_the_actors_load_torch(server):
    loaded = {each for each in server.processes() if any("libtorch" in part.path for part in each.memory_maps())}
    assert loaded == {server.actor(name) for name in ("TargetActor", "DrafterActor")}


def test_a_second_server_from_start_to_drain(server, tiny_target, tmp_path):
    timeline = tmp_path / "timeline.json"
    flags = ("--target", tiny_target, "--drafter", "none", "--max-running", 2, "--max-queued", 6)
    with Server(*flags, "--timeline", timeline, host="127.0.0.2", api_key=KEY, metrics=True) as second:
        public = {(host, port) for host, port in listening(second) if host != "127.0.0.1"}
        assert public == {("127.0.0.2", port) for port in (second.grpc_port, second.http_port, second.metrics_port)}
        check_the_key_guards_every_port(second)
        check_sigterm_drains_a_full_server(second, server.client)

        assert second.wait() == 0
        assert not second.leftovers()
        assert KEY not in second.output and "Traceback" not in second.output
    assert json.loads(timeline.read_text())["traceEvents"]
    assert server.client.generate("x", max_tokens=1).token_ids


def check_the_key_guards_every_port(server):
    with Client(server.grpc_address, api_key="wrong") as stranger, pytest.raises(AuthenticationError):
        stranger.info()
    with openai.OpenAI(base_url=f"{server.http_url}/v1", api_key=KEY) as http:
        assert http.models.list().data
        with pytest.raises(openai.AuthenticationError):
            http.with_options(api_key="wrong").models.list()
    assert "# TYPE" in server.scrape()
    with pytest.raises(AssertionError, match="status 401"):
        scrape(server.host, server.metrics_port, "wrong")


def check_sigterm_drains_a_full_server(server, reference):
    seeds = range(8)
    expected = [reference.generate("x", seed=seed, max_tokens=40, ignore_eos=True).token_ids for seed in seeds]
    with grpc.insecure_channel(server.grpc_address) as channel:
        with server.paused("TargetActor"):
            streams = [
                DecoderStub(channel).GenerateStream(
                    pb.GenerateRequest(
                        prompt="x", sampling={"seed": seed}, stopping={"max_tokens": 40, "ignore_eos": True}
                    ),
                    metadata=[("authorization", f"Bearer {KEY}")],
                )
                for seed in seeds
            ]
            server.wait_for_load(open_requests=len(seeds))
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


def test_generate_starts_a_server_of_its_own(server, tiny_target):
    flags = ("--raw", "--seed", 3, "--regex", "[a-z]{12}", "--target", tiny_target, "--drafter", "none")
    with Command("generate", "the small", *flags) as command:
        assert command.wait() == 0, command.output
        assert server.client.generate("the small", seed=3, regex="[a-z]{12}").text in command.output.splitlines()
        assert "seed 3, guarantee SAME_TOKENS" in command.output
        assert not command.leftovers()


@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGKILL, -9)], ids=["ctrl-c", "kill"])
def test_a_signal_during_start_up_leaves_nothing(tiny_target, number, status):
    with closing(Server("--target", tiny_target, "--drafter", "none")) as starting:
        starting.wait_for(lambda: starting.actor("ServeController"), "Ray is up")
        assert list(starting.temp_dir.glob("foredraft-*"))
        starting.signal_group(number)
        assert starting.wait() == status
        wait_until(lambda: not starting.leftovers(), "nothing is left")
        assert "Traceback" not in starting.output


def test_another_tokenizer_is_refused_in_one_line(tiny_target, tmp_path):
    drafter = tiny.save(tiny.model(), tmp_path, corpus="quite other words make quite other merges " * 9)
    with closing(Server("--target", tiny_target, "--drafter", drafter)) as refused:
        assert refused.wait() == 1
        *progress, error = refused.output.splitlines()
        assert len(progress) == 2
        assert error.startswith(f"error: the drafter {drafter!r} has another tokenizer")
        assert not refused.leftovers()
