"""The embedded server's metrics port.

Ray's own exporter listens on 127.0.0.1 and wants the private Ray's token. This passes its page on to the server's
host, under any API key if there are some.
"""

import contextlib
import http.client
import os
import socket
import threading
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingTCPServer

from foredraft.cluster.api.auth import ApiKey
from foredraft.cluster.api.callers import Callers
from foredraft.cluster.config import Config

PATH = "/metrics"
_SECONDS = 30


def serve(config: Config, port: int, exporter_port: int) -> None:
    """Answer scrapes on a thread, for as long as this process runs."""
    threading.Thread(target=_MetricsPort(config, port, exporter_port).serve_forever, daemon=True).start()


class _MetricsPort(ThreadingTCPServer):
    allow_reuse_address = allow_reuse_port = daemon_threads = True  # `addresses.reserve_port` holds the port.

    def __init__(self, config: Config, port: int, exporter_port: int) -> None:
        self.address_family = socket.AF_INET6 if ":" in config.host else socket.AF_INET
        self.exporter_port = exporter_port
        self.callers = Callers(ApiKey.from_environment(), config.api_keys_file)
        super().__init__((config.host, port), _Scrape)
        if certificate := config.certificate:  # Each handshake is left to its own thread, where it has a timeout.
            self.socket = certificate.context().wrap_socket(
                self.socket, server_side=True, do_handshake_on_connect=False
            )


class _Scrape(BaseHTTPRequestHandler):
    server: _MetricsPort
    timeout = _SECONDS

    def do_GET(self) -> None:
        if not self.server.callers.identify(self.headers["Authorization"]):
            self.send_error(HTTPStatus.UNAUTHORIZED, "the API key is missing or wrong")
        elif self.path.partition("?")[0] != PATH:
            self.send_error(HTTPStatus.NOT_FOUND, f"the only page here is {PATH}")
        else:
            self._pass_on()

    def log_message(self, *arguments: object) -> None:
        pass

    def _pass_on(self) -> None:
        exporter = http.client.HTTPConnection("127.0.0.1", self.server.exporter_port, timeout=_SECONDS)
        try:
            with contextlib.closing(exporter):
                exporter.request("GET", PATH, headers={"Authorization": f"Bearer {os.environ['RAY_AUTH_TOKEN']}"})
                response = exporter.getresponse()
                page = response.read()
        except (OSError, http.client.HTTPException):
            self.send_error(HTTPStatus.BAD_GATEWAY, "Ray's exporter does not answer")
            return
        self.send_response(response.status)
        self.send_header("Content-Type", response.getheader("Content-Type", "text/plain"))
        self.send_header("Content-Length", str(len(page)))
        self.end_headers()
        self.wfile.write(page)
