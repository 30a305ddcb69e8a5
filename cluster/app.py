"""The Serve application: one deployment, built and deployed alike for an embedded Ray and for a cluster."""

import logging
import re
from typing import Any

from ray import serve
from ray.serve.handle import DeploymentHandle

from foredraft.cluster.api.auth import ApiKey
from foredraft.cluster.config import Config
from foredraft.cluster.grpc import services
from foredraft.cluster.placement.hardware import replica_options
from foredraft.cluster.proxy.applications import DEPLOYMENT
from foredraft.cluster.replica import ClusterReplica, Replica
from foredraft.cluster.scaling import autoscaling, routing
from foredraft.cluster.setting_errors import SettingError
from foredraft.cluster.tls import Certificate
from foredraft.decoding.errors import StartupError

NAME = "foredraft"
GRPC_SERVICES = f"{services.__name__}.{services.add_to_server.__name__}"
LOGGING = {"log_level": "WARNING", "enable_access_log": False}
METRICS_ADVICE = "each node exports its metrics on the port of `ray start --metrics-export-port`"
TLS_ADVICE = "Serve's proxies take their certificate from the nodes, as docs/tls.md shows"

_SPARE_CALLS = 1024  # That Serve lets through beyond the engine's capacity, and that it queues itself.
_CLOSE_SECONDS = 10  # For a replica to end its actors after its drain.

logger = logging.getLogger(__name__)


def build(config: Config) -> serve.Application:
    """The application builder for a Serve config, whose `args` are the fields of `Config`."""
    if misplaced := config.model_fields_set & {"host", "grpc_port", "http_port"}:
        raise SettingError(min(misplaced), "cannot be in args: a Serve config has http_options and grpc_options")
    if config.certificate:
        raise SettingError("tls_cert_file", f"cannot be in args: {TLS_ADVICE}")
    if config.metrics_port is not None:
        raise SettingError("metrics_port", f"cannot be in args: {METRICS_ADVICE}")
    return application(config)


def application(config: Config, *, embedded: bool = False, api_key: ApiKey | None = None) -> serve.Application:
    """Describe the deployment to Serve. An `api_key` that is required replaces that of the replicas' environment."""
    options: dict[str, Any]
    if embedded:
        # A wrong model stays wrong, and someone is waiting: for a start, and for a lost replica to be noticed.
        options = {"max_constructor_retry_count": 1, "health_check_period_s": 2, "health_check_timeout_s": 10}
    else:  # Serve's own number of tries stays: on a cluster a start can fail by bad luck, and must not end an update.
        options = {"request_router_config": routing.router_config(), "max_surge_percent": config.surge_percent}
    deployment = serve.deployment(
        serve.ingress()(Replica if embedded else ClusterReplica),
        name=DEPLOYMENT,
        # The engine bounds the queue. Serve must let more calls through, or a full engine could answer no health
        # check and refuse no request; its own queue fills only while there is no replica.
        max_ongoing_requests=config.capacity + _SPARE_CALLS,
        max_queued_requests=_SPARE_CALLS,
        graceful_shutdown_timeout_s=config.drain_seconds + _CLOSE_SECONDS,
        logging_config=LOGGING,
        **options,
        **autoscaling.scaling_options(config),
        **replica_options(config),
    )
    return deployment.bind(config, api_key)


def start_serve(host: str, grpc_port: int, http_port: int, certificate: Certificate | None = None) -> None:
    """Start Serve's controller and proxy. The host and the ports cannot be changed afterwards."""
    tls = {"ssl_certfile": certificate.chain_file, "ssl_keyfile": certificate.key_file} if certificate else {}
    serve.start(
        http_options={"host": host, "port": http_port, **tls},
        grpc_options={"port": grpc_port, "grpc_servicer_functions": [GRPC_SERVICES]},
        logging_config=LOGGING,
    )


def deploy(built: serve.Application) -> DeploymentHandle:
    """Run the application, and return once every replica answers. A failed start raises `StartupError`."""
    try:
        return serve.run(built, name=NAME)
    except RuntimeError as error:
        # Serve reports a constructor's exception only as the text of its traceback.
        status = serve.status().applications.get(NAME)
        report = "\n".join(each.message for each in status.deployments.values()) if status else ""
        if causes := re.findall(rf"\.(?:{StartupError.__name__}|{SettingError.__name__}): (.+)", report):
            raise StartupError(causes[-1]) from None
        logger.error("%s", report or error)
        raise StartupError("the server failed to start; the traceback is above") from None
