"""Starting and stopping. Each start takes many seconds, so each test checks all that its start can show.

test_real_pair.py has the drain, and tests/service the failures of a start that need no Ray.
"""

import json
import signal
from contextlib import closing

import httpx2
import pytest
from ray._private.ray_constants import DEFAULT_DASHBOARD_AGENT_LISTEN_PORT

from support.server import Command, Server, wait_until


def test_every_socket_is_on_loopback(server):
    assert {("127.0.0.1", server.grpc_port), ("127.0.0.1", server.http_port)} < server.listening()
    assert server.socket_hosts() == {"127.0.0.1"}


def test_a_server_with_metrics_leaves_the_agents_fixed_port_to_the_next_one(server):
    assert DEFAULT_DASHBOARD_AGENT_LISTEN_PORT not in {port for _, port in server.listening()}


def test_only_the_actors_load_torch(server):
    loaded = {each for each in server.processes() if any("libtorch" in part.path for part in each.memory_maps())}
    assert loaded == {server.actor(name) for name in ("TargetActor", "DrafterActor")}


@pytest.mark.ends_server
def test_a_lost_replica_is_reported_to_everyone_and_a_lost_raylet_ends_the_server(server):
    def health():
        return {httpx2.get(server.http_url + path, timeout=120).status_code for path in ("/health", "/-/healthz")}

    assert health() == {200}
    body = {"prompt": "x", "stream": True}
    with server.paused("TargetActor"), httpx2.stream("POST", f"{server.http_url}/v1/completions", json=body) as stream:
        server.actor("ServeReplica").kill()
        error, done = (line.removeprefix("data: ") for line in stream.iter_lines() if line)
    assert (json.loads(error)["error"]["code"], done) == ("unavailable", "[DONE]")
    assert health() == {503}
    server.wait_for(lambda: "the replica was lost" in server.output, "it warns")

    (raylet,) = (process for process in server.processes() if process.name() == "raylet")
    raylet.kill()
    assert server.wait() == 1
    assert server.output.splitlines()[-1] == "error: the server's Ray stopped unexpectedly: its raylet has died"
    assert not server.leftovers()


def test_generate_starts_a_server_of_its_own_beside_another(server, tiny_target, tmp_path):
    timeline = tmp_path / "timeline.json"
    flags = ("--raw", "--seed", 3, "--regex", "[a-z]{12}", "--target", tiny_target, "--drafter", "none")
    with Command("generate", "the small", *flags, "--timeline", timeline) as command:
        assert command.wait() == 0, command.output
        assert server.client.generate("the small", seed=3, regex="[a-z]{12}").text in command.output.splitlines()
        assert "seed 3, guarantee SAME_TOKENS" in command.output
        assert not command.leftovers()
    assert json.loads(timeline.read_text())["traceEvents"]


@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGKILL, -9)], ids=["ctrl-c", "kill"])
def test_a_signal_during_start_up_leaves_nothing(tiny_target, number, status):
    with closing(Server("--target", tiny_target, "--drafter", "none")) as starting:
        starting.wait_for(lambda: starting.actor("ServeController"), "Ray is up")
        assert list(starting.temp_dir.glob("foredraft-*"))
        starting.signal_group(number)
        assert starting.wait() == status
        wait_until(lambda: not starting.leftovers(), "nothing is left")
        assert "Traceback" not in starting.output
