"""A real Ray cluster of several nodes, all on this machine's loopback.

Each node is a process in a Unix session of its own, so a node can be killed whole. They run in the embedded
server's private environment, and the test's process needs no Ray. The head has no CPU, so replicas go to the workers.
"""

import contextlib
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import yaml

from foredraft.client import Client
from foredraft.cluster import addresses, loopback
from foredraft.cluster.launch.head import kill_session
from support import ray_node
from support.server import scrape, wait_until

GRPC_SERVICES = "foredraft.cluster.grpc.services.add_to_server"
# Ray gives up on a node after three refused checks, not five that are 3 s apart.
HASTE = {"RAY_health_check_period_ms": "1000", "RAY_health_check_failure_threshold": "3"}


class Node:
    id = metrics_port = None

    def __init__(self, environment, log, prefix=()):
        """`prefix` is a command that goes on to run the node's own, in the same process."""
        self._connection, theirs = multiprocessing.Pipe()
        self._log = log
        tests = str(Path(__file__).parents[1])
        command = f"import sys; sys.path.append({tests!r}); from support.ray_node import main; main({theirs.fileno()})"
        with theirs, log.open("a") as output:
            self._process = subprocess.Popen(
                [*prefix, sys.executable, "-P", "-c", command],
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )

    def call(self, function, *arguments):
        try:
            self._connection.send((function, arguments))
            answer, failure = self._connection.recv()
        except (EOFError, OSError):
            failure = f"the node has died:\n{self._log.read_text()}"
        assert failure is None, failure
        return answer

    def processes(self, title=""):
        """Those whose title starts so, such as "ray::TargetActor"."""
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(OSError, psutil.Error):
                line = " ".join(process.cmdline()) if os.getsid(process.pid) == self._process.pid else ""
                if line and line.startswith(title):
                    found.append(process)
        return found

    def kill(self):
        if self._process.returncode is None:  # After an earlier kill, its id may be another process's.
            kill_session(self._process.pid)
        self._process.wait()
        self._connection.close()


class Cluster:
    http_host = "127.0.0.1"
    proxy_location = "HeadOnly"  # Proxies on one host would share their ports.

    def __init__(self):
        self.grpc_port, self.http_port = addresses.free_ports(2)
        self.grpc_address = f"127.0.0.1:{self.grpc_port}"
        self.http_url = f"http://127.0.0.1:{self.http_port}"
        self.workers = []

    def __enter__(self):
        with contextlib.ExitStack() as cleanup:
            self.home = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="fdc", dir="/tmp")))
            self.environment = loopback.private_environment(self.home, "127.0.0.1", metrics=True) | HASTE
            self.environment.pop("FOREDRAFT_API_KEY", None)
            for port in (self.grpc_port, self.http_port):
                cleanup.enter_context(addresses.reserve_port("127.0.0.1", port))
            self.head = Node(self.environment, self.home / "nodes.log")
            cleanup.callback(self.head.kill)
            cleanup.callback(lambda: [node.kill() for node in self.workers])
            self.address, self.head.id, self.head.metrics_port = self.head.call(ray_node.start_head, True, {})
            self._cleanup = cleanup.pop_all()
        return self

    def __exit__(self, *exception):
        self._cleanup.close()

    def add_node(self, cpus=1, gpus=0, labels=None, resources=None, metrics=False):
        """GPUs are logical. With `metrics` the node can be scraped, and costs a few CPU-seconds more."""
        node = Node(self.environment, self.home / "nodes.log")
        self.workers.append(node)
        shape = {"num_cpus": cpus, "num_gpus": gpus, "labels": labels, "resources": resources}
        node.id, port = node.call(ray_node.start_worker, self.address, metrics, shape)
        node.metrics_port = port if metrics else None
        return node

    def kill_node(self, node):
        """As in a power cut: nothing on it says goodbye."""
        self.workers.remove(node)
        node.kill()

    def call(self, function, *arguments):
        """Runs a function of a module in `support` in the head's driver. `ray_node` has some."""
        return self.head.call(function, *arguments)

    def deploy(self, config):
        """Sends a Serve config, as text or parsed, with this cluster's ports put in. It does not wait."""
        config = yaml.safe_load(config) if isinstance(config, str) else config
        http = config.get("http_options", {}) | {"host": self.http_host, "port": self.http_port}
        grpc = config.get("grpc_options", {"grpc_servicer_functions": [GRPC_SERVICES]}) | {"port": self.grpc_port}
        listeners = {"proxy_location": self.proxy_location, "http_options": http, "grpc_options": grpc}
        self.call(ray_node.deploy, config | listeners)

    def deploy_args(self, import_path="foredraft.cluster.app:build", **args):
        """The shortest Serve config with these settings."""
        application = {"name": "foredraft", "import_path": import_path, "args": args}
        self.deploy({"applications": [application]})

    def status(self):
        """Serve's details of the one application, or None: "status", "message", "deployments" and so on."""
        time.sleep(0.2)  # It is dear, and tests call it in a loop.
        return next(iter(self.call(ray_node.applications).values()), None)

    def replicas(self, state=None):
        """Each has "replica_id" and "state", and once it is placed "node_id" and "pid"."""
        deployments = (self.status() or {}).get("deployments", {}).values()
        return [each for deployment in deployments for each in deployment["replicas"] if state in (None, each["state"])]

    def wait_until_running(self):
        def running():
            status = self.status()
            assert status["status"] != "DEPLOY_FAILED", status
            return status["status"] == "RUNNING"

        wait_until(running, "the application runs", seconds=600)

    def delete(self):
        self.call(ray_node.delete_applications)
        wait_until(lambda: self.status() is None, "the application is gone")

    def clear(self):
        """Back to a bare head. The nodes go first, which is quicker than a drain."""
        self.call(ray_node.delete_applications)
        while self.workers:
            self.kill_node(self.workers[0])
        self.delete()
        wait_until(lambda: self.call(ray_node.live_nodes) == {self.head.id}, "Ray knows that the nodes are gone")

    def client(self, **options):
        return Client(self.grpc_address, **{"api_key": "", "timeout": 240} | options)

    def scrape(self):
        """The pages of all nodes that export metrics, joined."""
        ports = [node.metrics_port for node in (self.head, *self.workers) if node.metrics_port]
        return "".join(scrape("127.0.0.1", port, self.environment["RAY_AUTH_TOKEN"]) for port in ports)

    def processes(self, title=""):
        return [process for node in (self.head, *self.workers) for process in node.processes(title)]
