"""A real Ray cluster whose nodes are separate hosts, each with its own address, name and /tmp.

As on a real cluster, Serve has a proxy on each node with a replica, and Ray is slow to give up on a node.
"""

import contextlib
import http.client
import os
import secrets
import shutil
import socket
import tempfile
from pathlib import Path

from foredraft.client import Client
from foredraft.cluster import loopback
from support import ray_node
from support.cluster import Cluster, Node
from support.network import ADDRESSES, Network
from support.server import wait_until

REDIS_PORT = 6379
# What an embedded server sets for its own sake, and no cluster has.
_EMBEDDED = (
    loopback.HOST_VARIABLE,
    "RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH",
    "RAY_SERVE_PROXY_HEALTH_CHECK_PERIOD_S",
    "RAY_SERVE_RUN_ROUTER_IN_SEPARATE_LOOP",
    "FOREDRAFT_API_KEY",
)
# The settings that docs/cluster.md gives for outliving a cut link and the head.
_FAULT_TOLERANCE = {"RAY_health_check_failure_threshold": "7", "RAY_gcs_rpc_server_reconnect_timeout_s": "600"}


class Hosts(Cluster):
    http_host = "0.0.0.0"
    proxy_location = "EveryNode"

    def __init__(self, shared=(), redis=False, environment=None):
        """Every host sees the folders in `shared`. With `redis`, the head keeps its state there, on another host."""
        self.grpc_port, self.http_port = 9000, 8000
        self.network = Network(shared)
        self.workers = []
        self._has_redis = redis
        self._added_environment = _FAULT_TOLERANCE | (environment or {})
        self._hosts = {}
        self._head_environment = {"RAY_GCS_SERVER_PORT": "6379"}  # A later head must be where the first was.
        self._head_options = {"_node_ip_address": ADDRESSES["head"]}

    def __enter__(self):
        with contextlib.ExitStack() as self._cleanup:
            self.home = Path(self._cleanup.enter_context(tempfile.TemporaryDirectory(prefix="fdh", dir="/tmp")))
            # Each node is told its address. Ray's own guess stays at loopback, or it would seek a route to 8.8.8.8.
            private = loopback.private_environment(self.home, "")
            self.environment = {name: value for name, value in private.items() if name not in _EMBEDDED}
            self.environment |= self._added_environment | {"PYTHONPATH": os.pathsep.join(_python_path())}
            self._cleanup.enter_context(self.network)
            if self._has_redis:
                self._start_redis()
            self.start_head()
            self._cleanup = self._cleanup.pop_all()
        return self

    def start_head(self):
        """The first, or one in the place of a head that was killed. Like a new pod, it has none of that one's files."""
        self.head = self._start_node("head", self._head_environment)
        shutil.rmtree(self.head.host.file(self.home / "ray"), ignore_errors=True)
        self.address, self.head.id, _ = self.head.call(ray_node.start_head, False, self._head_options)

    def add_node(self, name, cpus=0, gpu_type=None, round_trip_ms=0):
        """A worker on the host of that name, which is made if it is new. With a `gpu_type` it has one logical GPU."""
        node = self._start_node(name, {}, round_trip_ms)
        self.workers.append(node)
        gpu = {"num_gpus": 1, "labels": {"ray.io/accelerator-type": gpu_type}} if gpu_type else {}
        shape = {"node_ip_address": node.host.address, "num_cpus": cpus, **gpu}
        node.id, _ = node.call(ray_node.start_worker, self.address, False, shape)
        return node

    def node(self, name):
        (node,) = (each for each in self.workers if each.host.name == name)
        return node

    def client(self, *names, **options):
        """It calls the proxy of the first of these hosts that answers, as for a name with several addresses."""
        proxies = ",".join(f"{ADDRESSES[name]}:{self.grpc_port}" for name in names)
        return Client(f"ipv4:{proxies}", **{"api_key": ""} | options)

    def has_route(self, name):
        """Whether that host has a proxy that knows the application. To ask does not make it call a replica."""
        connection = http.client.HTTPConnection(ADDRESSES[name], self.http_port, timeout=10)
        with contextlib.suppress(OSError), contextlib.closing(connection):
            connection.request("GET", "/-/routes")
            return b"foredraft" in connection.getresponse().read()
        return False

    def _start_node(self, name, environment, round_trip_ms=0):
        if name not in self._hosts:
            self._hosts[name] = host = self.network.add_host(name, round_trip_ms)
            if not host.file(self.home).exists():
                host.file(self.home).mkdir()
                shutil.copy(self.home / "ray_bootstrap_config.yaml", host.file(self.home))
        node = Node(self.environment | environment, self.home / "nodes.log", self._hosts[name].prefix)
        node.host = self._hosts[name]
        self._cleanup.callback(node.kill)
        return node

    def _start_redis(self):
        host, password = self.network.add_host("redis"), secrets.token_hex(16)
        options = ["--bind", host.address, "--requirepass", password, "--save", ""]
        self._cleanup.enter_context(host.running("redis-server", *options))
        wait_until(lambda: _listens(host.address, REDIS_PORT), "Redis listens")
        self._head_environment["RAY_REDIS_ADDRESS"] = f"{host.address}:{REDIS_PORT}"
        self._head_options["_redis_password"] = password


def _python_path():
    """With the tests, so that a Serve config can name a module in `support`. A node has another working folder."""
    inherited = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    return [str(Path(folder).absolute()) for folder in (*inherited, Path(__file__).parents[1])]


def _listens(address, port):
    with socket.socket() as probe:
        return probe.connect_ex((address, port)) == 0
