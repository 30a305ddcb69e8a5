"""The process that drives an embedded server's Ray. `embedded.py` starts it and sends it commands."""

import asyncio
import contextlib
import logging
import os
import queue
import shutil
import sys
import threading
import time
from enum import Enum
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import psutil

from foredraft.cluster.config import Config
from foredraft.cluster.launch import watchdog
from foredraft.cluster.telemetry import scrapes
from foredraft.decoding.errors import ForedraftError, UnavailableError

LOG_PIPE = "log.fifo"  # In the private home.
CAUSE_FILE = "cause.txt"  # There too, if the head has given up.
_OBJECT_STORE_BYTES = 128 << 20  # Only large requests, and features for a block drafter, pass through it.
_ANSWER_SECONDS = 10.0
_PARENT_POLL_SECONDS = 1.0

logger = logging.getLogger(__name__)


class Command(Enum):
    """Each value names a method of `_Head`."""

    START_RAY = "start_ray"
    DEPLOY = "deploy"
    DRAIN = "drain"
    TIMELINE = "timeline"


def start_ray(metrics: bool = False) -> None:
    """Start a Ray of one node. Do so only in `loopback.private_environment`, or it would reach out to the network."""
    import ray

    from foredraft.cluster import ray_internals

    ray_internals.skip_cluster_services(metrics)
    ray.init(
        address="local",
        include_dashboard=False,
        log_to_driver=False,
        num_cpus=1,  # The replica's. The actors size their own thread pools.
        object_store_memory=_OBJECT_STORE_BYTES,
        runtime_env={"worker_process_setup_hook": f"{__name__}.{log_to_parent.__name__}"},
    )


class _Head:
    """Carries out the parent's commands.

    Ray is imported late, since it reads its settings on import and the parent imports this module too.
    """

    def __init__(self) -> None:
        self._loop = asyncio.Runner()  # A handle stays bound to the loop that first used it.
        self._draining = False

    def start_ray(self, config: Config) -> None:
        import ray

        from foredraft.cluster import app

        self._config = config
        start_ray(metrics=config.metrics_port is not None)
        if config.metrics_port is not None:
            (node,) = ray.nodes()
            scrapes.serve(config, config.metrics_port, node["MetricsExportPort"])
        app.start_serve(config.host, config.grpc_port, config.http_port, config.certificate)

    def deploy(self) -> None:
        from foredraft.cluster import app

        self._replica = app.deploy(app.application(self._config, embedded=True))
        threading.Thread(target=self._end_when_past_mending, daemon=True).start()

    def drain(self) -> None:
        from foredraft.cluster import ray_internals

        self._draining = True
        deadline = time.monotonic() + self._config.drain_seconds
        self._call_replica("drain", self._config.drain_seconds + _ANSWER_SECONDS)
        ray_internals.flush_proxy(max(deadline - time.monotonic(), 1.0))

    def timeline(self) -> dict[str, Any]:
        return self._call_replica("timeline", _ANSWER_SECONDS)

    def _end_when_past_mending(self) -> None:
        from foredraft.cluster import ray_internals

        cause = watchdog.keep_watch(ray_internals.serve_details)
        if not self._draining:  # Then the proxy is meant to go, and the drain has a deadline of its own.
            kill_session(os.getpid())
            Path(os.environ["RAY_TMPDIR"], CAUSE_FILE).write_text(cause)
            os._exit(1)

    def _call_replica(self, method: str, seconds: float) -> Any:
        async def call() -> Any:
            return await self._replica.options(method_name=method).remote()

        try:
            return self._loop.run(asyncio.wait_for(call(), seconds))
        except TimeoutError:
            raise UnavailableError(f"the server did not finish its {method} within {seconds:g} s") from None


def main(descriptor: int, parent: int) -> None:
    """Answer the commands that come over the pipe with this file descriptor, until the process `parent` goes."""
    connection = Connection(descriptor)
    commands: queue.SimpleQueue[tuple[Command, tuple[object, ...]]] = queue.SimpleQueue()
    threading.Thread(target=_follow_parent, args=(connection, parent, commands), daemon=True).start()
    log_to_parent()
    head = _Head()
    while True:  # On the main thread, because Ray's processes die with the thread that started them.
        command, arguments = commands.get()
        try:
            answer = getattr(head, command.value)(*arguments)
        except ForedraftError as error:
            answer = error
        except Exception:
            logger.exception("%s failed", command.value)
            answer = UnavailableError(f"the server failed in {command.value}; the traceback is above")
        with contextlib.suppress(OSError):  # The parent has gone, and `_follow_parent` is cleaning up.
            connection.send((command, answer))


def _follow_parent(connection: Connection, parent: int, commands: queue.SimpleQueue) -> None:
    """Pass commands on until the parent hangs up or is killed, and then leave nothing behind."""
    with contextlib.suppress(EOFError, OSError):
        while os.getppid() == parent:  # A process that the parent forked holds the pipe open after its death.
            if connection.poll(_PARENT_POLL_SECONDS):
                commands.put(connection.recv())
    # Ray's threads end this process soon after its raylet dies, so a new program takes its place to clean up.
    os.execv(sys.executable, [sys.executable, "-P", "-c", f"from {__name__} import clean_up; clean_up()"])


def clean_up() -> None:
    """Kill the rest of this process's session, and remove its private home."""
    kill_session(os.getpid())
    shutil.rmtree(os.environ["RAY_TMPDIR"], ignore_errors=True)


def log_to_parent() -> None:
    """Send Foredraft's warnings to the process that started the server. Ray calls this in each worker."""
    descriptor = os.open(Path(os.environ["RAY_TMPDIR"], LOG_PIPE), os.O_RDWR)  # Unlike O_WRONLY, it never blocks.
    logging.getLogger("foredraft").addHandler(logging.StreamHandler(os.fdopen(descriptor, "w")))


def kill_session(leader: int) -> None:
    """Kill every other process in the Unix session of `leader`, orphans too. They hold nothing worth saving."""
    while members := [pid for pid in psutil.pids() if pid != os.getpid() and _runs_in_session(pid, leader)]:
        for pid in members:
            with contextlib.suppress(psutil.NoSuchProcess):
                psutil.Process(pid).kill()
        time.sleep(0.02)


def _runs_in_session(pid: int, leader: int) -> bool:
    try:
        return os.getsid(pid) == leader and psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except (OSError, psutil.Error):
        return False
