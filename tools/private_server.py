"""A server for one Python program, which `foredraft.serve` starts."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from foredraft.client import Client
from foredraft.cluster import addresses
from foredraft.cluster.config import Config
from foredraft.cluster.launch.embedded import EmbeddedServer
from foredraft.cluster.setting_errors import SettingError


class PrivateClient(Client):
    """A `Client` that also knows where its server's HTTP API is."""

    def __init__(self, server: EmbeddedServer) -> None:
        super().__init__(server.grpc_address)
        self.base_url = f"{server.http_url}/v1"


@contextmanager
def private_server(settings: Mapping[str, Any]) -> Iterator[PrivateClient]:
    if name := next((each for each in ("host", "tls_cert_file") if each in settings), None):
        raise SettingError(name, "cannot be set: a private server is on loopback, and `foredraft serve` is for others")
    grpc_port, http_port = addresses.free_ports(2)
    given = {name: os.fspath(value) if isinstance(value, os.PathLike) else value for name, value in settings.items()}
    config = Config.model_validate({"grpc_port": grpc_port, "http_port": http_port} | given)
    with EmbeddedServer(config) as server, PrivateClient(server) as client:
        yield client
