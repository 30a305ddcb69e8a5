"""Starting a server for a command, or reaching one that runs."""

import argparse
import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from foredraft.cli import settings
from foredraft.cli.files import writing
from foredraft.cli.terminal import note
from foredraft.client import Client
from foredraft.cluster import loopback
from foredraft.cluster.auth import API_KEY_VARIABLE, ApiKey
from foredraft.cluster.config import CLUSTER_SETTINGS, Config
from foredraft.decoding.errors import StartupError

if TYPE_CHECKING:
    from foredraft.cluster.embedded import EmbeddedServer


def add_timeline_argument(group: argparse._ActionsContainer) -> None:
    group.add_argument(
        "--timeline", type=Path, metavar="FILE", help="at exit, write both models' recent steps as a Perfetto trace"
    )


def add_connection_arguments(parser: argparse.ArgumentParser) -> None:
    """For a command that calls `connect`."""
    group = parser.add_argument_group("server", "Without --server, one is started for as long as the command runs.")
    group.add_argument("--server", metavar="HOST:PORT", help="the gRPC address of a running server")
    settings.add_arguments(group, without=("host", "grpc_port", "http_port", *CLUSTER_SETTINGS))
    settings.suggest_flags(parser)
    add_timeline_argument(group)


@contextlib.contextmanager
def connect(arguments: argparse.Namespace) -> Iterator[Client]:
    with contextlib.ExitStack() as stack:
        if arguments.server is None:
            grpc_port, http_port = loopback.free_ports(2)
            config = settings.read(arguments, {"grpc_port": grpc_port, "http_port": http_port})
            address = stack.enter_context(start(config, arguments.timeline)).grpc_address
        else:
            _check_remote(arguments)
            address = arguments.server
        yield stack.enter_context(Client(address))


@contextlib.contextmanager
def start(config: Config, timeline: Path | None) -> Iterator["EmbeddedServer"]:
    from foredraft.cluster.embedded import EmbeddedServer

    if not ApiKey.from_environment().required and not loopback.is_loopback(config.host):
        note(
            f"warning: anyone who can reach {config.host} can use this server; set {API_KEY_VARIABLE} to require a key"
        )
    if timeline is not None:
        _write(timeline, "", mode="a")  # Better to fail now than after the run.
    with EmbeddedServer(config, progress=note) as server:
        try:
            yield server
        finally:
            if timeline is not None:
                _write(timeline, json.dumps(server.timeline()))


def _check_remote(arguments: argparse.Namespace) -> None:
    host, _, port = arguments.server.rpartition(":")
    if not (host and port.isdecimal() and 0 < int(port) < 65536) or "/" in host:
        raise StartupError(f"--server must be HOST:PORT, such as 127.0.0.1:9000, not {arguments.server!r}")
    for name in (*settings.given(arguments), "config", "timeline"):
        if getattr(arguments, name) is not None:
            raise StartupError(f"{settings.flag(name)} cannot go with --server: that server has its own settings")


def _write(path: Path, text: str, mode: str = "w") -> None:
    with writing(path), path.open(mode) as file:
        file.write(text)
