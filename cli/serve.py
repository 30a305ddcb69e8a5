"""serve a model over gRPC and OpenAI-compatible HTTP"""

import argparse
import contextlib
import signal
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, NoReturn

from foredraft.cli import servers, settings
from foredraft.cluster.config import Config
from foredraft.tools.terminal import note
from foredraft.tools.usage import UsageError

if TYPE_CHECKING:
    from foredraft.cluster.launch.embedded import EmbeddedServer
    from foredraft.cluster.launch.joined import JoinedServer


class _Terminated(BaseException):
    """SIGTERM arrived. Like `KeyboardInterrupt`, it must pass through every `except Exception`."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--address", metavar="HOST:PORT|auto", help="deploy on the Ray cluster with this head, rather than start a Ray"
    )
    settings.add_arguments(parser)
    servers.add_timeline_argument(parser)


def run(arguments: argparse.Namespace) -> None:
    config = settings.read(arguments)
    signal.signal(signal.SIGTERM, _terminate)
    # During start-up, there is nothing to drain.
    with contextlib.suppress(_Terminated), settings.named_as_given(arguments), _server(config, arguments) as server:
        try:
            metrics = f", metrics on {server.metrics_url}" if server.metrics_url else ""
            print(f"ready: gRPC on {server.grpc_address}, HTTP on {server.http_url}/v1{metrics}", flush=True)
            server.wait()
        except _Terminated:
            note(f"draining for up to {config.drain_seconds:g} s")
            server.drain()


def _server(config: Config, arguments: argparse.Namespace) -> AbstractContextManager["EmbeddedServer | JoinedServer"]:
    if arguments.address is None:
        return servers.start(config, arguments.timeline)
    if arguments.timeline is not None:
        raise UsageError("--timeline cannot go with --address: a timeline is of one replica")

    from foredraft.cluster.launch.joined import JoinedServer

    return JoinedServer(config, arguments.address, progress=note)


def _terminate(number: int, frame: object) -> NoReturn:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # A second one does not cut the drain short; Ctrl-C does.
    raise _Terminated
