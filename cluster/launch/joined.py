"""A server on a Ray cluster that already runs. This process is only its driver: it deploys, watches and removes."""

import logging
import os
import signal
import socket
import time
from collections.abc import Callable
from typing import Any, Self

import ray
from ray import serve
from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException

from foredraft.cluster import addresses, app, ray_internals
from foredraft.cluster.api.auth import API_KEY_VARIABLE, ApiKey
from foredraft.cluster.config import Config
from foredraft.cluster.setting_errors import SettingError
from foredraft.decoding.errors import StartupError, UnavailableError, first_line
from foredraft.text.configs.drafters import MTP_DRAFTER
from foredraft.text.repositories.names import absolute

logger = logging.getLogger(__name__)

_EVERY_INTERFACE = "0.0.0.0"
_CONNECT_SECONDS = 10
_POLL_SECONDS = 1.0


class JoinedServer:
    """A server as a context manager: it answers once entered, and exiting asks Serve to drain and remove it.

    If another such server is deployed over it, that is a rolling update, and the application is the newcomer's.
    """

    metrics_url = None  # Each node of a cluster has its own.

    def __init__(self, config: Config, address: str, progress: Callable[[str], None] = logger.info) -> None:
        if config.metrics_port is not None:
            raise SettingError("metrics_port", f"cannot be set on a cluster: {app.METRICS_ADVICE}")
        if config.certificate:
            raise SettingError("tls_cert_file", f"cannot be set on a cluster: {app.TLS_ADVICE}")
        # The replicas do not share this process's working folder.
        drafter = None if config.drafter == MTP_DRAFTER else config.draft_model
        models = {"target": config.target, "drafter": drafter, "lora": config.lora}
        self._config = config.model_copy(update={name: absolute(model) for name, model in models.items() if model})
        self._address = address
        self._progress = progress
        self._version: str | None = None

    def __enter__(self) -> Self:
        api_key = ApiKey.from_environment()
        application = app.application(self._config, api_key=api_key)
        _connect(self._address)
        running = ray_internals.serve_details()
        updating = check_applications(running["applications"] if running else {})
        host, grpc_port, http_port = listeners(self._config, running)
        if not api_key.required and not self._config.api_keys_file:
            logger.warning("warning: %s is not set, so a key is required only if the nodes set it", API_KEY_VARIABLE)
        if not running:
            _start_serve(host, grpc_port, http_port)
        self._progress("updating the replicas" if updating else "starting the replicas")
        try:
            app.deploy(application)
        except BaseException:
            if updating:
                self._progress("the update is unfinished; old replicas that were not replaced go on serving")
            else:
                serve.delete(app.NAME, _blocking=False)
            raise
        self._version = _deployed_version()
        if host == _EVERY_INTERFACE:  # The head always has a proxy.
            host = ray.get_runtime_context().gcs_address.rpartition(":")[0].strip("[]")
        self.grpc_address = addresses.join_address(host, grpc_port)
        self.http_url = f"http://{addresses.join_address(host, http_port)}"
        return self

    def __exit__(self, *exception: object) -> None:
        if self._owns_application():
            serve.delete(app.NAME, _blocking=False)

    def wait(self) -> None:
        """Block until another has taken the application over. A signal handler may end the wait by raising."""
        while self._owns_application():
            time.sleep(_POLL_SECONDS)
        if _deployed_version() is None:
            raise UnavailableError("the application was deleted from the cluster")
        self._progress("a newer deployment has taken the application over")

    def drain(self) -> None:
        """Remove the application, and wait while its open requests get `drain_seconds` to finish."""
        if self._owns_application():
            serve.delete(app.NAME, _blocking=False)
            while self._owns_application() or _application().get("status") == "DELETING":
                time.sleep(_POLL_SECONDS)

    def _owns_application(self) -> bool:
        return _deployed_version() == self._version


def listeners(config: Config, running: dict[str, Any] | None) -> tuple[str, int, int]:
    """The host, gRPC port and HTTP port. Serve fixes them at its first start, so then a setting can only agree."""
    if running is None:
        if "host" in config.model_fields_set and config.host != _EVERY_INTERFACE:
            raise SettingError("host", f"is {config.host!r}, but on a cluster gRPC listens on every interface")
        return _EVERY_INTERFACE, config.grpc_port, config.http_port
    http, grpc = running["http_options"], running["grpc_options"]
    if running["proxy_location"] == "Disabled" or app.GRPC_SERVICES not in grpc.get("grpc_servicer_functions", ()):
        raise StartupError("Serve was started on this cluster without Foredraft's gRPC service: run `serve shutdown`")
    fixed = {"host": http["host"], "grpc_port": grpc["port"], "http_port": http["port"]}
    for name, value in fixed.items():
        if name in config.model_fields_set and (asked := getattr(config, name)) != value:
            raise SettingError(name, f"is {asked!r}, but Serve already runs on this cluster with {value!r}")
    return fixed["host"], fixed["grpc_port"], fixed["http_port"]


def check_applications(applications: dict[str, Any]) -> bool:
    """Refuse a cluster whose applications rule out ours, and return whether there is one of ours to update."""
    for name, details in applications.items():
        if name != app.NAME:  # With two, Serve's proxy wants each gRPC call to name its application.
            raise StartupError(f"the cluster already serves the application {name!r}, and Foredraft must be alone")
        if details["source"] == "declarative":
            raise StartupError("Foredraft was deployed on this cluster from a Serve config: update it with that")
        if details["status"] == "DELETING":
            raise StartupError("the last Foredraft on this cluster is still draining: try again when it has gone")
    return bool(applications)


def _connect(address: str) -> None:
    """Join a running cluster as a driver. It never starts a Ray, as `ray.init` would for some addresses."""
    if address == "auto":
        address = os.environ.get("RAY_ADDRESS") or address
    if address != "auto":
        if not (head := addresses.split_address(address)):
            raise StartupError(f"the cluster's address must be auto or its head's HOST:PORT, not {address!r}")
        try:  # Ray would keep trying for minutes.
            socket.create_connection(head, _CONNECT_SECONDS).close()
        except (OSError, UnicodeError) as error:
            raise StartupError(f"no Ray cluster answers at {address}: {first_line(error)}") from None
    on_sigterm = signal.getsignal(signal.SIGTERM)
    try:
        ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
    except (ConnectionError, RayError, RuntimeError) as error:
        cause = first_line(error.__cause__ or error)
        raise StartupError(f"cannot join the cluster at {address}, of which this must be a node: {cause}") from None
    signal.signal(signal.SIGTERM, on_sigterm)  # Ray has put in its own, which would exit with no drain.
    logging.getLogger("ray.serve").setLevel(logging.ERROR)


def _start_serve(host: str, grpc_port: int, http_port: int) -> None:
    try:
        app.start_serve(host, grpc_port, http_port)
    except (RayError, RayServeException, TimeoutError) as error:
        serve.shutdown()  # Else its ports would stay fixed.
        raise StartupError(f"Serve did not start: {str(error).strip().splitlines()[-1]}") from None


def _application() -> dict[str, Any]:
    """Serve's details of our application, which are empty if there is none."""
    try:
        running = ray_internals.serve_details()
    except RayError as error:
        raise UnavailableError(f"lost the cluster: {first_line(error)}") from None
    return running["applications"].get(app.NAME, {}) if running else {}


def _deployed_version() -> str | None:
    """The version that Serve is running. Each deployment draws a new one, so it tells whose the application is."""
    return next((each["target_version"] for each in _application().get("deployments", {}).values()), None)
