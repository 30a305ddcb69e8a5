"""Notices when an embedded server loses a part of its Ray, and whether Serve can mend that."""

import logging
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import psutil

VITAL_PROCESSES = ("raylet", "gcs_server")  # Nothing restarts them.
GIVE_UP_SECONDS = 40.0
_POLL_SECONDS = 1.0
_CONTROLLER = "Serve's controller"

logger = logging.getLogger(__name__)


class Watchdog:
    """Judges what Serve reports. It has no I/O or clock: `keep_watch` gives it each report, and the time."""

    def __init__(self, now: float) -> None:
        self._seen: dict[str, str] = {}  # The id of each part, when it was last up.
        self._lost: set[str] = set()
        self._taking_stock = False  # A new controller has yet to hear from the others.
        self._last_in_order = now  # When Serve last reported a proxy, and a replica that runs or loads.

    def observe(self, details: Mapping[str, Any] | None, now: float) -> str | None:
        """Log each loss and return, and say why the server must end, if it must. `details` is None if none came."""
        if details is not None:
            deployments = [each for app in details["applications"].values() for each in app["deployments"].values()]
            replicas = {each["state"]: each["replica_id"] for found in deployments for each in found["replicas"]}
            proxies = {each["status"]: each["actor_id"] for each in details["proxies"].values()}
            self._note_parts(details["controller_info"]["worker_id"], proxies.get("HEALTHY"), replicas.get("RUNNING"))
            if failures := [each["message"] for each in deployments if "failed to start" in each["message"]]:
                return f"the replica was lost, and a new one failed to start: {failures[0].strip().splitlines()[-1]}"
            if "HEALTHY" in proxies and replicas:
                self._last_in_order = now
        if now - self._last_in_order > GIVE_UP_SECONDS:
            fault = "has not answered" if details is None else "has had no proxy or no replica"
            return f"Serve {fault} for {GIVE_UP_SECONDS:g} s"
        return None

    def _note_parts(self, controller: str, proxy: str | None, replica: str | None) -> None:
        """Log which parts were lost or are back. Each argument is the id of the one that is up, or None."""
        if controller != self._seen.get(_CONTROLLER, controller):
            self._taking_stock = True
        if proxy and replica:
            self._taking_stock = False
        self._note(_CONTROLLER, controller)
        if not self._taking_stock:
            self._note("Serve's proxy", proxy)
            self._note("the replica", replica)

    def _note(self, part: str, current_id: str | None) -> None:
        was_replaced = current_id != self._seen.get(part, current_id)
        if was_replaced and part not in self._lost:
            logger.warning("%s was lost, and is being replaced", part)
            self._lost.add(part)
        if current_id is not None:
            if part in self._lost:
                logger.warning("%s is back", part)
                self._lost.remove(part)
            self._seen[part] = current_id


def keep_watch(serve_details: Callable[[], Mapping[str, Any] | None]) -> str:
    """Block until the Ray that this process started is past mending, and return why."""
    vital = {each: name for each in psutil.Process().children() if (name := each.name()) in VITAL_PROCESSES}
    watchdog = Watchdog(time.monotonic())
    asker = ThreadPoolExecutor(1, "watchdog")  # A question to a broken Ray may never return.
    asking = asker.submit(serve_details)
    while True:
        time.sleep(_POLL_SECONDS)
        for process, name in vital.items():
            if not _is_alive(process):
                return f"its {name} has died"
        details = None
        if asking.done():
            details = None if asking.exception() else asking.result()
            asking = asker.submit(serve_details)
        if cause := watchdog.observe(details, time.monotonic()):
            return cause


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
