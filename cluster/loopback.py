"""What keeps an embedded Ray to itself: its environment, and the ports that it shows to the outside."""

import contextlib
import ipaddress
import os
import secrets
import site
import socket
from pathlib import Path

from foredraft.decoding.errors import StartupError

# Set only inside an embedded Ray: the address that its public ports listen on.
HOST_VARIABLE = "FOREDRAFT_EMBEDDED_HOST"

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

_METRICS = {
    "RAY_enable_metrics_collection": "1",
    "RAY_metrics_report_interval_ms": "5000",
    "RAY_SERVE_METRICS_EXPORT_INTERVAL_MS": "5000",
    "RAY_enable_core_worker_ray_event_to_aggregator": "0",
}


def private_environment(home: Path, host: str, metrics: bool = False) -> dict[str, str]:
    """The environment for Ray's processes, which makes the empty folder `home` their home."""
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
    return inherited | _PRIVACY | _THRIFT | _PATIENCE | (_METRICS if metrics else {}) | own


def resolve(host: str) -> str:
    """The numeric address that `host` stands for, IPv4 if it has one."""
    try:
        found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        raise StartupError(f"cannot listen on {host!r}: no such host") from None
    return str(min(found, key=lambda entry: entry[0] != socket.AF_INET)[4][0])


def is_loopback(host: str) -> bool:
    return ipaddress.ip_address(resolve(host)).is_loopback


def address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def split_address(text: str) -> tuple[str, int] | None:
    """None unless it is HOST:PORT."""
    host, _, port = text.rpartition(":")
    valid = host and "/" not in host and port.isdecimal() and 0 < int(port) < 65536
    return (host.strip("[]"), int(port)) if valid else None


def free_ports(count: int) -> list[int]:
    with contextlib.ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


def reserve_port(host: str, port: int) -> socket.socket:
    """Hold a port for Serve's proxy, or say why it cannot be had.

    The proxy binds with SO_REUSEPORT, so it would silently share a port with another server. The socket returned
    takes no connections and lets the proxy in, but fails the probe of a server that starts after this one.
    """
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        socket.create_server((host, port), family=family).close()
    except OSError as error:
        raise StartupError(f"cannot listen on {address(host, port)}: {os.strerror(error.errno or 0).lower()}") from None
    holder = socket.socket(family)
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
    with contextlib.suppress(OSError):  # Another program's closed connections may linger; the proxy can bind over them.
        holder.bind((host, port))
    return holder
