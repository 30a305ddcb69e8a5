"""A whole server on this machine, with a private Ray that lives and dies with it.

Ray's driver is a child process, `head.py`, in a Unix session of its own. So the caller imports no Ray, keeps its
environment and its signal handlers, and a Ctrl-C reaches it alone. Whichever of the two outlives the other
kills what is left of that session and removes the temporary folder.
"""

import contextlib
import ipaddress
import logging
import multiprocessing
import os
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn, Self

from foredraft.cluster import addresses, loopback, tls
from foredraft.cluster.config import CLUSTER_SETTINGS, Config
from foredraft.cluster.launch import head
from foredraft.cluster.launch.room import check_room, gigabytes
from foredraft.cluster.setting_errors import SettingError
from foredraft.cluster.telemetry import scrapes
from foredraft.decoding.errors import ForedraftError, UnavailableError
from foredraft.text.hub import fetch_pair

logger = logging.getLogger(__name__)

_LONGEST_TEMP_DIR = 20  # Ray puts Unix sockets some 80 characters deeper, and their paths end at 107.


class EmbeddedServer:
    """A server as a context manager: it answers once entered, and has left nothing behind once exited."""

    def __init__(self, config: Config, progress: Callable[[str], None] = logger.info) -> None:
        cluster_settings = list(CLUSTER_SETTINGS)
        if not config.autoscales:  # A max_replicas of 1 asks for nothing.
            cluster_settings.remove("max_replicas")
        if name := config.first_changed(cluster_settings):
            raise SettingError(name, "is for a Ray cluster, which --address joins: an embedded server is one replica")
        self._config = config.model_copy(update={"host": addresses.resolve(config.host)})
        if config.certificate:
            config.certificate.context()  # To refuse wrong files before anything is fetched.
        self._scheme = "https" if config.certificate else "http"
        self._progress = progress
        self._cleanup = contextlib.ExitStack()

    @property
    def grpc_address(self) -> str:
        return (addresses.TLS_PREFIX if self._config.certificate else "") + self._address(self._config.grpc_port)

    @property
    def http_url(self) -> str:
        return f"{self._scheme}://{self._address(self._config.http_port)}"

    @property
    def metrics_url(self) -> str | None:
        port = self._config.metrics_port
        return None if port is None else f"{self._scheme}://{self._address(port)}{scrapes.PATH}"

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as cleanup:
            self._reserve_ports(cleanup)
            named = self._config.with_full_names()
            for name, size in check_room(named).items():
                self._progress(f"{name}: {gigabytes(size)} to download")
            fetch_pair(named.target, named.draft_model, dict(named))
            self._progress("starting Ray")
            self._spawn_head(cleanup)
            self._ask(head.Command.START_RAY, self._config)
            models = " and ".join(filter(None, (named.target, named.draft_model)))
            self._progress(f"loading {models} (a first start also compiles kernels, for a minute or so)")
            self._ask(head.Command.DEPLOY)
            self._cleanup = cleanup.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        self._cleanup.close()

    def wait(self) -> NoReturn:
        """Block for as long as the server runs. A signal handler may end the wait by raising."""
        self._head.wait()
        raise self._lost()

    def check_running(self) -> None:
        """Raise if the server has stopped for good."""
        if self._head.poll() is not None:
            raise self._lost()

    def drain(self) -> None:
        """Refuse new requests, and give the open ones `drain_seconds` to reach their clients."""
        self._ask(head.Command.DRAIN)

    def timeline(self) -> dict[str, Any]:
        """Both actors' recent steps, in Chrome's trace format."""
        return self._ask(head.Command.TIMELINE)

    def _address(self, port: int) -> str:
        """Where a client on this machine reaches that port."""
        host = ipaddress.ip_address(self._config.host)
        if host.is_unspecified:
            return addresses.join_address("127.0.0.1" if host.version == 4 else "::1", port)
        return addresses.join_address(str(host), port)

    def _reserve_ports(self, cleanup: contextlib.ExitStack) -> None:
        config = self._config
        for port in filter(None, (config.grpc_port, config.http_port, config.metrics_port)):
            cleanup.enter_context(addresses.reserve_port(config.host, port))

    def _spawn_head(self, cleanup: contextlib.ExitStack) -> None:
        """Start the head's process in a private home. It does nothing until it is asked."""
        parent = None if len(tempfile.gettempdir()) <= _LONGEST_TEMP_DIR else "/tmp"
        home = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="foredraft-", dir=parent)))
        self._head_output = home / "head.log"
        self._relay_log(home / head.LOG_PIPE, cleanup)
        config, tls_variables = self._config, (tls.CERTIFICATE_VARIABLE, tls.KEY_VARIABLE)
        environment = loopback.private_environment(home, config.host, config.metrics_port is not None)
        self._connection, theirs = multiprocessing.Pipe()
        with theirs, self._head_output.open("w") as output:
            # With -m, Ray would put this folder on every worker's import path.
            command = f"from {head.__name__} import main; main({theirs.fileno()}, {os.getpid()})"
            self._head = subprocess.Popen(
                [sys.executable, "-P", "-c", command],
                env=environment | dict(zip(tls_variables, config.certificate or ("", ""), strict=True)),
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        cleanup.callback(self._stop_head)

    def _stop_head(self) -> None:
        self._connection.close()  # The head now cleans up too, in case this process is interrupted again.
        head.kill_session(self._head.pid)
        self._head.wait()

    def _relay_log(self, path: Path, cleanup: contextlib.ExitStack) -> None:
        """Log here what Foredraft logs in Ray's workers. Ray's own chatter stays in the temporary folder."""
        os.mkfifo(path)
        held_open = os.open(path, os.O_RDWR)  # The relay sees no end of file before this is closed.
        lines = path.open(errors="replace")

        def relay() -> None:
            with lines:
                for line in lines:
                    logger.warning("%s", line.rstrip())

        thread = threading.Thread(target=relay, daemon=True)
        thread.start()
        cleanup.callback(thread.join, timeout=1)
        cleanup.callback(os.close, held_open)

    def _ask(self, command: head.Command, *arguments: object) -> Any:
        """Have the head carry out a command, and return its answer or raise its error."""
        try:
            self._connection.send((command, arguments))
            answered = None
            while answered != command:  # An interrupted call leaves its answer behind.
                answered, answer = self._connection.recv()
        except (EOFError, OSError):
            raise self._lost() from None
        if isinstance(answer, ForedraftError):
            raise answer
        return answer

    def _lost(self) -> UnavailableError:
        """Wait for the head to end, and return the error that says how it did."""
        status = self._head.wait()
        cause_file = self._head_output.with_name(head.CAUSE_FILE)
        report = cause_file if cause_file.exists() else self._head_output
        last_line = report.read_text(errors="replace").strip().rpartition("\n")[2]
        cause = f"signal {-status}" if status < 0 else (last_line or f"exit status {status}")
        return UnavailableError(f"the server's Ray stopped unexpectedly: {cause}")
