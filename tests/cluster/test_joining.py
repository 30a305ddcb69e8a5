"""`foredraft serve --address`."""

import signal
import time

import pytest

from foredraft.client import AuthenticationError
from foredraft.cluster import app
from foredraft.cluster.config import Config
from foredraft.cluster.launch.joined import check_applications, listeners
from foredraft.decoding.errors import StartupError
from support.server import Command
from support.streams import LONG, hold

RUNNING = {
    "proxy_location": "EveryNode",
    "http_options": {"host": "0.0.0.0", "port": 8001},
    "grpc_options": {"port": 9001, "grpc_servicer_functions": [app.GRPC_SERVICES]},
}


@pytest.mark.timeout(900)
def test_joining_with_a_key_and_leaving_with_a_drain(cluster, server, tiny_target):
    flags = ("--address", cluster.address, "--target", tiny_target, "--drafter", "none")
    patience = ("--stall-seconds", 900, "--drain-seconds", 900)
    environment = cluster.environment | {"FOREDRAFT_API_KEY": "only-here"}
    try:
        node = cluster.add_node()
        cluster.deploy({"applications": []})  # Starts Serve on loopback. The command would take every interface.
        with (
            Command("serve", *flags, *patience, environment=environment) as command,
            cluster.client(api_key="only-here", retry_seconds=0) as client,
        ):
            command.wait_for(lambda: "ready" in command.output, "it is ready")
            assert f"ready: gRPC on {cluster.grpc_address}, HTTP on {cluster.http_url}/v1\n" in command.output
            with cluster.client() as stranger, pytest.raises(AuthenticationError):
                stranger.info()

            (target,) = node.processes("ray::TargetActor")
            (stream,) = hold(target, client, [LONG])
            command.signal_group(signal.SIGTERM)
            command.wait_for(lambda: cluster.status()["status"] == "DELETING", "it drains")
            time.sleep(4)  # Serve would stop an idle replica after 2 s.
            assert stream.midway and command.process.poll() is None
            target.resume()
            stream.check_against(server.client)
            assert command.wait() == 0
            assert cluster.status() is None
            assert "Traceback" not in command.output
    finally:
        cluster.clear()


def test_the_ports_are_a_running_serves_or_else_the_settings():
    assert listeners(Config(), RUNNING) == listeners(Config(grpc_port=9001), RUNNING) == ("0.0.0.0", 9001, 8001)
    assert listeners(Config(http_port=8002), None) == ("0.0.0.0", 9000, 8002)


@pytest.mark.parametrize(
    ("settings", "running", "cause"),
    [
        ({"grpc_port": 9000}, RUNNING, "grpc_port is 9000, but Serve already runs on this cluster with 9001"),
        ({"host": "127.0.0.1"}, RUNNING, "host is '127.0.0.1', but Serve already runs"),
        ({"host": "127.0.0.1"}, None, "gRPC listens on every interface"),
        ({}, RUNNING | {"grpc_options": {"port": 9000}}, "without Foredraft's gRPC service"),
    ],
)
def test_listeners_that_cannot_be_had(settings, running, cause):
    with pytest.raises(StartupError, match=cause):
        listeners(Config(**settings), running)


@pytest.mark.parametrize(
    ("applications", "cause"),
    [
        ({"shop": {"source": "imperative", "status": "RUNNING"}}, "already serves the application 'shop'"),
        ({"foredraft": {"source": "declarative", "status": "RUNNING"}}, "from a Serve config"),
        ({"foredraft": {"source": "imperative", "status": "DELETING"}}, "still draining"),
    ],
)
def test_applications_that_are_left_alone(applications, cause):
    with pytest.raises(StartupError, match=cause):
        check_applications(applications)
