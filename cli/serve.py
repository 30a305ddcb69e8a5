"""serve a model over gRPC and OpenAI-compatible HTTP"""

import argparse
import contextlib
import signal
from typing import NoReturn

from foredraft.cli import servers, settings
from foredraft.cli.terminal import note


class _Terminated(BaseException):
    """SIGTERM arrived. Like `KeyboardInterrupt`, it must pass through every `except Exception`."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    settings.add_arguments(parser)
    servers.add_timeline_argument(parser)


def run(arguments: argparse.Namespace) -> None:
    config = settings.read(arguments)
    signal.signal(signal.SIGTERM, _terminate)
    # During start-up, there is nothing to drain.
    with contextlib.suppress(_Terminated), servers.start(config, arguments.timeline) as server:
        try:
            metrics = f", metrics on {server.metrics_url}" if server.metrics_url else ""
            print(f"ready: gRPC on {server.grpc_address}, HTTP on {server.http_url}/v1{metrics}", flush=True)
            server.wait()
        except _Terminated:
            note(f"draining for up to {config.drain_seconds:g} s")
            server.drain()


def _terminate(number: int, frame: object) -> NoReturn:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # A second one does not cut the drain short; Ctrl-C does.
    raise _Terminated
