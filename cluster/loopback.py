"""The environment that keeps an embedded Ray to itself: on loopback, with a private home, and quiet when idle."""

import os
import secrets
import site
from pathlib import Path

# Set only inside an embedded Ray: the address that its public ports listen on.
HOST_VARIABLE = "FOREDRAFT_EMBEDDED_HOST"

# Nothing listens beyond loopback or calls out, and no other user of the machine can join.
_PRIVACY = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Makes the node's address 127.0.0.1, on Linux too.
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "disabled",
    "RAY_AUTH_MODE": "token",
    "RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH": "foredraft.cluster.ray_internals.confine_proxy",
    "HF_HUB_OFFLINE": "1",  # The models are fetched before Ray starts.
}

# On a small machine, whatever Ray uses while it idles is taken from the models.
_THRIFT = {
    "RAY_worker_niceness": "0",  # Else the models would give way to Ray's own processes, and to any other.
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    "RAY_enable_metrics_collection": "0",
    "RAY_task_events_report_interval_ms": "0",
    "RAY_event_stats": "0",
    "RAY_memory_monitor_refresh_ms": "0",
    "RAY_raylet_report_resources_period_milliseconds": "1000",
    "RAY_ROTATION_MAX_BYTES": str(4 << 20),  # The node's agent logs every second that it finds no dashboard.
    "RAY_ROTATION_BACKUP_COUNT": "1",
    "RAY_SERVE_CONTROL_LOOP_INTERVAL_S": "0.5",
    "RAY_SERVE_METRICS_EXPORT_INTERVAL_MS": "10000",
    "RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD": "0",
    "RAY_SERVE_RUN_ROUTER_IN_SEPARATE_LOOP": "0",
    "RAY_SERVE_PROXY_MIN_DRAINING_PERIOD_S": "0.1",  # There is no load balancer to wait for.
}

# On a busy machine Ray's processes are slow to start, and killing them for it only makes that worse.
_PATIENCE = {
    "RAY_agent_register_timeout_ms": "300000",
    "RAY_worker_register_timeout_seconds": "300",
    "RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S": "300",
}

# There is one proxy, so the server is down until its loss is noticed.
_VIGILANCE = {"RAY_SERVE_PROXY_HEALTH_CHECK_PERIOD_S": "2"}

# With a metrics port, these take the place of their thrifty values.
_METRICS = {
    "RAY_enable_metrics_collection": "1",
    "RAY_metrics_report_interval_ms": "5000",
    "RAY_SERVE_METRICS_EXPORT_INTERVAL_MS": "5000",
    "RAY_enable_core_worker_ray_event_to_aggregator": "0",
}


def private_environment(home: Path, host: str, metrics: bool = False) -> dict[str, str]:
    """The environment for Ray's processes. It makes the empty folder `home` their home, and writes a file there."""
    # Without this file, a Ray head asks the metadata addresses of three clouds where it runs.
    (home / "ray_bootstrap_config.yaml").write_text("{}\n")
    # The user's Ray settings are meant for some other cluster, and several would open ports.
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(("RAY_", "SERVE_"))}
    own = {
        "HOME": str(home),
        "RAY_TMPDIR": str(home),
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        HOST_VARIABLE: host,
        # These would otherwise move with HOME. Models and compiled kernels are in the first.
        "XDG_CACHE_HOME": os.environ.get("XDG_CACHE_HOME") or str(Path.home() / ".cache"),
        "TRITON_HOME": os.environ.get("TRITON_HOME") or str(Path.home()),
        "PYTHONUSERBASE": site.getuserbase(),
    }
    return inherited | _PRIVACY | _THRIFT | _PATIENCE | _VIGILANCE | (_METRICS if metrics else {}) | own


def is_embedded() -> bool:
    """Whether this process belongs to an embedded server's Ray."""
    return HOST_VARIABLE in os.environ
