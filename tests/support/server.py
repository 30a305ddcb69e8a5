"""`foredraft serve`, or any other command, as a subprocess that is watched from the outside."""

import contextlib
import http.client
import ipaddress
import itertools
import os
import signal
import subprocess
import sys
import tempfile
import time
from functools import cached_property
from pathlib import Path

import psutil

from foredraft.client import Client
from foredraft.cluster.addresses import free_ports


def wait_until(condition, what, seconds=180):
    """The limit only turns a hang into a message."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting until {what}"
        time.sleep(0.05)
    return value


def scrape(host, port, key):
    with contextlib.closing(http.client.HTTPConnection(host, port, timeout=120)) as connection:
        connection.request("GET", "/metrics", headers={"Authorization": f"Bearer {key}"} if key else {})
        response = connection.getresponse()
        assert response.status == 200, f"the scrape got status {response.status}"
        time.sleep(0.3)  # A scrape is dear, and tests call this in a loop.
        return response.read().decode()


class Command:
    """`foredraft *arguments`, in a process group and with a temporary folder of its own."""

    def __init__(self, *arguments, environment=None):
        self._files = contextlib.ExitStack()
        # Short, or the server would not use it.
        self.temp_dir = Path(self._files.enter_context(tempfile.TemporaryDirectory(dir="/tmp", prefix="fd")))
        self._log = self._files.enter_context(tempfile.NamedTemporaryFile("a"))  # noqa: SIM115
        self._seen = set()
        inherited = {name: value for name, value in os.environ.items() if name != "FOREDRAFT_API_KEY"}
        self.process = subprocess.Popen(
            [sys.executable, "-m", "foredraft.cli", *map(str, arguments)],
            env=inherited | {"TMPDIR": str(self.temp_dir)} | (environment or {}),
            stdin=subprocess.DEVNULL,
            stdout=self._log,
            stderr=self._log,
            start_new_session=True,
            # A shell's background job ignores SIGINT, and its children would inherit that.
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )
        self._root = psutil.Process(self.process.pid)

    @property
    def output(self):
        """Standard output and standard error so far."""
        return Path(self._log.name).read_text()

    def processes(self):
        """The command and its descendants that run, those that were seen earlier and orphaned since included."""
        with contextlib.suppress(psutil.NoSuchProcess):
            self._seen |= {self._root, *self._root.children(recursive=True)}
        return [process for process in self._seen if _runs(process)]

    def actor(self, class_name):
        """The process of a Ray actor, such as "TargetActor", or None."""
        for process in self.processes():
            with contextlib.suppress(psutil.NoSuchProcess):
                if " ".join(process.cmdline()).startswith(f"ray::{class_name}"):
                    return process
        return None

    def socket_hosts(self):
        """The addresses at both ends of every socket of its processes."""
        return {_host(end) for each in self._sockets() for end in (each.laddr, each.raddr) if end}

    def listening(self):
        """Each (host, port) that one of its processes listens on."""
        return {(_host(each.laddr), each.laddr.port) for each in self._sockets() if each.status == psutil.CONN_LISTEN}

    def _sockets(self):
        return [each for process in self.processes() for each in process.net_connections("inet")]

    @contextlib.contextmanager
    def paused(self, class_name):
        """Holds an actor still, so that requests stay open for as long as a test needs."""
        actor = self.actor(class_name)
        actor.suspend()
        try:
            yield actor
        finally:
            with contextlib.suppress(psutil.NoSuchProcess):
                actor.resume()

    def wait_for(self, condition, what):
        """Fails as soon as the command has exited without `condition` having come true."""

        polls = itertools.count()

        def holds():
            exited = self.process.poll() is not None
            if next(polls) % 5 == 0:  # To notice descendants before they are orphaned. It reads all of /proc.
                self.processes()
            value = condition()
            assert value or not exited, f"the command exited before {what}:\n{self.output}"
            return value

        return wait_until(holds, what)

    def wait(self):
        """Returns the exit status."""
        self.wait_for(lambda: self.process.poll() is not None, "it exits")
        return self.process.returncode

    def signal_group(self, number):
        """As a terminal does on Ctrl-C."""
        self.processes()
        os.killpg(self.process.pid, number)

    def leftovers(self):
        return [*self.processes(), *self.temp_dir.glob("foredraft-*"), *self.temp_dir.glob("ray*")]

    def close(self):
        if self.process.poll() is None:
            self.signal_group(signal.SIGINT)
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.process.wait(30)
        for process in self.processes():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        self.process.wait()
        self._files.close()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.close()


class Server(Command):
    """`foredraft serve *flags` on free ports. As a context manager, it is ready once entered."""

    def __init__(self, *flags, host="127.0.0.1", api_key=None, environment=None, metrics=False, certificate=None):
        self.host, self.api_key = host, api_key
        self.grpc_port, self.http_port, self.metrics_port = free_ports(3)
        self.grpc_address = f"{'tls://' if certificate else ''}{host}:{self.grpc_port}"
        self.http_url = f"{'https' if certificate else 'http'}://{host}:{self.http_port}"
        self._ca_file = certificate and certificate.chain_file
        flags += (
            ("--tls-cert-file", certificate.chain_file, "--tls-key-file", certificate.key_file) if certificate else ()
        )
        addresses = ("--host", host, "--grpc-port", self.grpc_port, "--http-port", self.http_port)
        addresses += ("--metrics-port", self.metrics_port) if metrics else ()
        key = {"FOREDRAFT_API_KEY": api_key} if api_key else {}
        super().__init__("serve", *addresses, *flags, environment=key | (environment or {}))

    @cached_property
    def client(self):
        """It never calls twice, which would hide a failure of the server's."""
        client = Client(
            self.grpc_address, api_key=self.api_key or "", timeout=120, retry_seconds=0, ca_file=self._ca_file
        )
        return self._files.enter_context(client)

    def scrape(self):
        """What Prometheus would read. It lags by some seconds, so wait for what you expect."""
        return scrape(self.host, self.metrics_port, self.api_key)

    def wait_for_load(self, **expected):
        """For instance `open_requests=0, target_pages_used=0`."""

        def matches():
            load = self.client.info().load
            return all(getattr(load, name) == value for name, value in expected.items())

        self.wait_for(matches, f"the load is {expected}")

    def __enter__(self):
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(self.close)
            self.wait_for(lambda: "\nready" in f"\n{self.output}", "it is ready")
            on_failure.pop_all()
        return self


def _host(address):
    ip = ipaddress.ip_address(address.ip)
    return str(getattr(ip, "ipv4_mapped", None) or ip)


def _runs(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
