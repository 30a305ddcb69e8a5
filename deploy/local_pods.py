"""Runs a RayService's pods on this machine under runc, as KubeRay 1.7 and a kubelet would. It needs root.

The pods get their templates' user, privileges, limits, volumes and environment, but no seccomp profile.
"""

import ctypes
import json
import os
import re
import subprocess
import urllib.request
from contextlib import ExitStack
from pathlib import Path
from typing import Any

Resource = dict[str, Any]

HEAD = "head"  # The head pod's name, which also stands for its Service's.
_CLONE_NEWNET = 0x40000000
_BRIDGE, _SUBNET = "pods", "10.244.0"
_UNITS = {"": 1, "m": 1e-3, "Mi": 2**20, "Gi": 2**30}
_CPU_PERIOD = 100_000
_SYSTEM_MOUNTS = [
    {"destination": "/proc", "type": "proc", "source": "proc"},
    {"destination": "/dev", "type": "tmpfs", "source": "tmpfs", "options": ["mode=755"]},
    {"destination": "/sys", "type": "sysfs", "source": "sysfs", "options": ["ro"]},
    {"destination": "/sys/fs/cgroup", "type": "cgroup", "source": "cgroup", "options": ["ro"]},
]
# What KubeRay sets for a RayService with a token and the second autoscaler.
_KUBERAY_ENVIRONMENT = {
    "RAY_AUTH_MODE": "token",
    "RAY_timeout_ms_task_wait_for_death_info": "0",
    "RAY_gcs_server_request_timeout_seconds": "5",
    "RAY_SERVE_KV_TIMEOUT_S": "5",
}
_KUBERAY_PARAMETERS = {"metrics-export-port": "8080", "dashboard-agent-listen-port": "52365"}


def run(*command: str | Path) -> str:
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout.strip()


def quantity(written: str) -> float:
    number, unit = re.findall(r"(\d+)(\w*)", written)[0]
    return int(number) * _UNITS[unit]


class Node:
    """What the pods share: the image, the Secret, and a network with no route out, which the calling thread joins."""

    def __init__(self, image: str, secret: dict[str, str], folder: Path, stack: ExitStack) -> None:
        self.secret, self.folder, self.stack = secret, folder, stack
        container = run("buildah", "from", "--pull-never", image)
        stack.callback(run, "buildah", "rm", container)
        self.root = run("buildah", "mount", container)
        self.image = json.loads(run("buildah", "inspect", container))["OCIv1"]["config"]
        if ctypes.CDLL(None, use_errno=True).unshare(_CLONE_NEWNET):
            raise OSError(ctypes.get_errno(), "cannot make a network namespace")
        run("ip", "link", "add", _BRIDGE, "up", "type", "bridge")
        run("ip", "address", "add", f"{_SUBNET}.1/24", "dev", _BRIDGE)
        self._hosts = {"localhost": "127.0.0.1"}

    def connect(self, name: str, namespace: str) -> str:
        """Makes a network namespace on the bridge for the host `name`, and returns its address."""
        address = self._hosts[name] = f"{_SUBNET}.{len(self._hosts) + 1}"
        (self.folder / "hosts").write_text("".join(f"{ip} {host}\n" for host, ip in self._hosts.items()))
        run("ip", "netns", "add", namespace)
        self.stack.callback(run, "ip", "netns", "delete", namespace)
        run("ip", "link", "add", name, "up", "master", _BRIDGE, "type", "veth", "peer", "eth0", "netns", namespace)
        run("ip", "-n", namespace, "address", "add", f"{address}/24", "dev", "eth0")
        for device in ("lo", "eth0"):
            run("ip", "-n", namespace, "link", "set", device, "up")
        return address


class Pod:
    """The head, or a worker of `group`. `seeds` are folders of this machine to show, read-only, at paths in the pod."""

    def __init__(self, node: Node, name: str, group: Resource, seeds: dict[str, Path]) -> None:
        self.name, self.spec = name, group["template"]["spec"]
        self._node, self._group, self._seeds = node, group, seeds
        self._id, self._folder = f"foredraft-{os.getpid()}-{name}", node.folder / name
        (self._ray,) = self.spec["containers"]
        self.address = node.connect(name, self._id)
        for sidecar in self.spec.get("initContainers", []):
            self._start(sidecar, sidecar["command"])
        if name != HEAD:
            limits = {"limits": {"cpu": "200m", "memory": "256Mi"}}
            waiter = self._ray | {"name": "wait-gcs-ready", "resources": limits}
            if self._start(waiter, ["ray", "health-check", "--address", f"{HEAD}:6379"]).wait():
                raise RuntimeError(f"the init container of {name} failed")
        # As the first process, bash ignores SIGTERM. It hands that place on only because this is its last command.
        self.process = self._start(self._ray, ["/bin/bash", "-c", "--", f"ulimit -n 65536; {self._ray_start()}"])

    def passes(self, probe_name: str) -> bool:
        """Whether one try of this probe of the Ray container succeeds."""
        probe, ports = self._ray[probe_name], {port["name"]: port["containerPort"] for port in self._ray["ports"]}
        port, path = probe["httpGet"]["port"], probe["httpGet"]["path"]
        try:
            url = f"http://{self.address}:{ports.get(port, port)}{path}"
            with urllib.request.urlopen(url, timeout=probe["timeoutSeconds"]):
                return True
        except OSError:
            return False

    def terminate(self) -> None:
        run("runc", "kill", f"{self._id}-{self._ray['name']}", "TERM")

    def usage(self) -> tuple[int, int]:
        """The Ray container's bytes of memory that no file backs, and the bytes that the pod has written to disk."""
        stats = json.loads(run("runc", "events", "--stats", f"{self._id}-{self._ray['name']}"))["data"]["memory"]["raw"]
        anonymous = stats["anon"] if "anon" in stats else stats["rss"]  # The two versions of cgroups differ.
        return anonymous + stats["shmem"], int(run("du", "--summarize", "--block-size=1", self._folder).split()[0])

    def _ray_start(self) -> str:
        memory = {"memory": str(int(quantity(self._ray["resources"]["limits"]["memory"])))}
        own = "--head --no-monitor --dashboard-host=0.0.0.0" if self.name == HEAD else f"--address={HEAD}:6379"
        parameters = _KUBERAY_PARAMETERS | memory | self._group["rayStartParams"]
        return " ".join(["ray start --block", own, *(f"--{key}={value}" for key, value in parameters.items())])

    def _environment(self, container: Resource) -> list[str]:
        secret = self._node.secret
        variables = dict(variable.split("=", 1) for variable in self._node.image["Env"]) | _KUBERAY_ENVIRONMENT
        variables |= {"RAY_AUTH_TOKEN": secret["auth_token"], "RAY_CLOUD_INSTANCE_ID": self.name}
        variables["RAY_NODE_TYPE_NAME"] = self._group.get("groupName", "headgroup")
        variables["RAY_ADDRESS"] = f"{'127.0.0.1' if self.name == HEAD else HEAD}:6379"
        if self.name == HEAD:
            variables["RAY_enable_autoscaler_v2"] = "true"
        for variable in container.get("env", []):
            if "value" in variable:
                variables[variable["name"]] = variable["value"]
            elif (source := variable["valueFrom"]["secretKeyRef"])["key"] in secret or not source.get("optional"):
                variables[variable["name"]] = secret[source["key"]]
        return [f"{name}={value}" for name, value in variables.items()]

    def _mounts(self, mount: Resource) -> list[Resource]:
        """runc's mounts for one of a container's, and for the seeds that lie in it."""
        (volume,) = (volume for volume in self.spec["volumes"] if volume["name"] == mount["name"])
        path, folder = mount["mountPath"], self._folder / "volumes" / mount["name"]
        if volume.get("emptyDir", {}).get("medium") == "Memory":
            size = f"size={int(quantity(volume['emptyDir']['sizeLimit']))}"
            return [{"destination": path, "type": "tmpfs", "source": "tmpfs", "options": [size, "mode=1777"]}]
        seeds = {place: seed for place, seed in self._seeds.items() if Path(place).is_relative_to(path)}
        for inside in (Path(), *(parent for place in seeds for parent in Path(place).relative_to(path).parents)):
            (folder / inside).mkdir(parents=True, exist_ok=True)
            (folder / inside).chmod(0o777)
        for item in volume.get("secret", {}).get("items", []):
            (folder / item["path"]).write_text(self._node.secret[item["key"]])
        return [_bind(folder, path, mount.get("readOnly", False)), *(_bind(seeds[place], place) for place in seeds)]

    def _start(self, container: Resource, command: list[str]) -> subprocess.Popen[bytes]:
        user, rights, limits = (
            self.spec["securityContext"],
            container["securityContext"],
            container["resources"]["limits"],
        )
        resources: Resource = {"memory": {"limit": int(quantity(limits["memory"]))}}
        if "cpu" in limits:
            resources["cpu"] = {"quota": int(quantity(limits["cpu"]) * _CPU_PERIOD), "period": _CPU_PERIOD}
        volumes = [each for mount in container["volumeMounts"] for each in self._mounts(mount)]
        network = {"type": "network", "path": f"/run/netns/{self._id}"}
        config = {
            "ociVersion": "1.0.2",
            "hostname": self.name,
            "root": {"path": self._node.root, "readonly": rights["readOnlyRootFilesystem"]},
            "mounts": [*_SYSTEM_MOUNTS, _bind(self._node.folder / "hosts", "/etc/hosts"), *volumes],
            "process": {
                "args": command,
                "env": self._environment(container),
                "cwd": self._node.image["WorkingDir"],
                "user": {"uid": user["runAsUser"], "gid": user["runAsGroup"]},
                "capabilities": {},
                "noNewPrivileges": not rights["allowPrivilegeEscalation"],
            },
            "linux": {
                "resources": resources,
                "namespaces": [network, *({"type": kind} for kind in ("pid", "mount", "ipc", "uts"))],
            },
        }
        bundle, name = self._folder / container["name"], f"{self._id}-{container['name']}"
        bundle.mkdir(parents=True)
        (bundle / "config.json").write_text(json.dumps(config))
        with (bundle / "output").open("w") as output:
            runc = ["runc", "run", "--bundle", str(bundle), name]
            process = subprocess.Popen(runc, stdin=subprocess.DEVNULL, stdout=output, stderr=output)
        self._node.stack.enter_context(process)  # runc removes the container once that has ended.
        self._node.stack.callback(subprocess.run, ["runc", "kill", name, "KILL"], stderr=subprocess.DEVNULL)
        return process


def _bind(source: Path, destination: str, read_only: bool = True) -> Resource:
    options = ["bind", "ro" if read_only else "rw"]
    return {"destination": destination, "type": "bind", "source": str(source), "options": options}
