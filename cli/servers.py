"""Starting a server for a command, or reaching one that runs."""

import argparse
import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from foredraft.cli import settings
from foredraft.cli.flags import host_and_port
from foredraft.client import Client
from foredraft.cluster import addresses
from foredraft.cluster.api.auth import API_KEY_VARIABLE, ApiKey
from foredraft.cluster.config import Config
from foredraft.tools.files import check_outputs, writing
from foredraft.tools.terminal import note
from foredraft.tools.usage import UsageError, flag

if TYPE_CHECKING:
    from foredraft.cluster.launch.embedded import EmbeddedServer

# All that matters to a server with one caller. A config file can set the rest.
MODEL_SETTINGS = (
    *("target", "drafter", "revision", "drafter_revision", "lora", "chat_template", "served_model_name"),
    *("device", "kernels", "dtype", "quantization", "kv_cache_dtype", "tensor_parallel", "share_gpu"),
    *("target_threads", "drafter_threads", "context_length", "kv_cache_tokens"),
)


def add_timeline_argument(group: argparse._ActionsContainer) -> None:
    group.add_argument(
        "--timeline", type=Path, metavar="FILE", help="at exit, write both models' recent steps as a Perfetto trace"
    )


def add_connection_arguments(parser: argparse.ArgumentParser) -> None:
    """For a command that calls `connect`."""
    group = parser.add_argument_group("server", "Without --server, one is started for as long as the command runs.")
    group.add_argument("--server", type=host_and_port, metavar="HOST:PORT", help="the gRPC address of a running server")
    settings.add_arguments(group, MODEL_SETTINGS)
    add_timeline_argument(group)


@contextlib.contextmanager
def connect(arguments: argparse.Namespace) -> Iterator[Client]:
    with contextlib.ExitStack() as stack:
        if arguments.server is None:
            address = stack.enter_context(start(private_config(arguments), arguments.timeline)).grpc_address
        else:
            refuse_settings(arguments)
            address = arguments.server
        yield stack.enter_context(Client(address))


def private_config(arguments: argparse.Namespace) -> Config:
    """The settings of a server for one command, on free ports. On loopback it needs no certificate."""
    grpc_port, http_port = addresses.free_ports(2)
    config = settings.read(arguments, {"grpc_port": grpc_port, "http_port": http_port})
    return (
        config.model_copy(update={"tls_cert_file": None, "tls_key_file": None})
        if addresses.is_loopback(config.host)
        else config
    )


@contextlib.contextmanager
def start(config: Config, timeline: Path | None) -> Iterator["EmbeddedServer"]:
    from foredraft.cluster.launch.embedded import EmbeddedServer

    has_keys = ApiKey.from_environment().required or config.api_keys_file
    if not has_keys and not addresses.is_loopback(config.host):
        note(
            f"warning: anyone who can reach {config.host} can use this server; set {API_KEY_VARIABLE} to require a key"
        )
    check_outputs({"timeline": timeline})
    with EmbeddedServer(config, progress=note) as server:
        try:
            yield server
        finally:
            if timeline is not None:
                with writing(timeline):
                    timeline.write_text(json.dumps(server.timeline()))


def refuse_settings(arguments: argparse.Namespace) -> None:
    for name in (*settings.given(arguments), "config", "timeline"):
        if getattr(arguments, name) is not None:
            raise UsageError(f"{flag(name)} cannot go with --server: that server has its own settings")
