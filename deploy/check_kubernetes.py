"""Applies the manifests to a real kube-apiserver as server-side dry runs, and checks that planted faults are rejected.

    python deploy/check_kubernetes.py RAYSERVICE_CRD [OTHER_CRD ...]

etcd, kube-apiserver and kubectl must be on the PATH. They use loopback alone, and never your kubeconfig. With the CRDs
of the Gateway API, Envoy Gateway or the Prometheus operator among the others, their folders are checked too.
"""

import argparse
import contextlib
import copy
import gzip
import os
import secrets
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from foredraft.cluster.addresses import free_ports

KUBERNETES = Path(__file__).resolve().parent / "kubernetes"
COMPONENTS = ("shared-cache", "fault-tolerance")
NAMESPACE = "foredraft"
POD_SECURITY = "pod-security.kubernetes.io"
START_SECONDS = 180

Resource = dict[str, Any]


class RejectedError(Exception):
    """What kubectl said."""


class Kubectl(NamedTuple):
    home: Path

    def __call__(self, *arguments: str, stdin: str = "") -> str:
        environment = {"PATH": os.environ["PATH"], "HOME": str(self.home), "KUBECONFIG": str(self.home / "kubeconfig")}
        done = subprocess.run(["kubectl", *arguments], input=stdin, env=environment, capture_output=True, text=True)
        if done.returncode:
            raise RejectedError(done.stderr.strip())
        return done.stdout

    def build(self, folder: Path) -> list[Resource]:
        return list(yaml.safe_load_all(self("kustomize", str(folder))))

    def dry_run(self, resources: list[Resource]) -> None:
        strictly = ("--dry-run=server", "--validate=strict", "--warnings-as-errors")
        self("create", *strictly, "--filename=-", stdin=yaml.safe_dump_all(resources))


@contextlib.contextmanager
def api_server(home: Path) -> Iterator[Kubectl]:
    etcd, peer, api = free_ports(3)
    etcd_url, peer_url, token = f"http://127.0.0.1:{etcd}", f"http://127.0.0.1:{peer}", secrets.token_hex(16)
    (home / "tokens.csv").write_text(f"{token},check,1,system:masters\n")
    cluster = {"server": f"https://127.0.0.1:{api}", "certificate-authority": "apiserver.crt"}
    kubeconfig = {
        "clusters": [{"name": "check", "cluster": cluster}],
        "users": [{"name": "check", "user": {"token": token}}],
        "contexts": [{"name": "check", "context": {"cluster": "check", "user": "check", "namespace": NAMESPACE}}],
        "current-context": "check",
    }
    (home / "kubeconfig").write_text(yaml.safe_dump(kubeconfig))
    commands = [
        f"""etcd --data-dir=etcd --unsafe-no-fsync --listen-client-urls={etcd_url} --advertise-client-urls={etcd_url}
            --listen-peer-urls={peer_url} --initial-advertise-peer-urls={peer_url}
            --initial-cluster=default={peer_url}""",
        # It makes a certificate for itself, whose key will do for service accounts too.
        f"""kube-apiserver --etcd-servers={etcd_url} --bind-address=127.0.0.1 --advertise-address=127.0.0.1
            --secure-port={api} --endpoint-reconciler-type=none --cert-dir=. --token-auth-file=tokens.csv
            --anonymous-auth=false --service-cluster-ip-range=10.0.0.0/24 --service-account-issuer=check
            --service-account-key-file=apiserver.key --service-account-signing-key-file=apiserver.key
            --disable-admission-plugins=ServiceAccount""",
    ]
    with contextlib.ExitStack() as stack:
        log, processes = stack.enter_context((home / "log").open("w")), []
        for command in commands:
            process = subprocess.Popen(
                command.split(), cwd=home, env={"PATH": os.environ["PATH"]}, stdout=log, stderr=log
            )
            processes.append(stack.enter_context(process))
            stack.callback(process.kill)
        kubectl, deadline = Kubectl(home), time.monotonic() + START_SECONDS
        while True:
            with contextlib.suppress(RejectedError):
                kubectl("get", "--raw=/readyz", "--request-timeout=10s")
                break
            if time.monotonic() > deadline or any(process.poll() is not None for process in processes):
                sys.exit(f"the API server did not start:\n{(home / 'log').read_text()[-2000:]}")
            time.sleep(1)
        yield kubectl


def pods(service: Resource) -> list[Resource]:
    """The CRD checks only a template's shape. As a Pod, its volumes, ports and privileges are checked too."""
    cluster = service["spec"]["rayClusterConfig"]
    templates = [group["template"] for group in (cluster["headGroupSpec"], *cluster["workerGroupSpecs"])]
    return [
        {
            "apiVersion": "v1",
            "kind": "Pod",
            "metadata": {"name": f"pod-{number}", **pod["metadata"]},
            "spec": pod["spec"],
        }
        for number, pod in enumerate(templates)
    ]


def check_overlay(kubectl: Kubectl, folder: Path) -> Resource:
    resources = kubectl.build(folder)
    (service,) = (resource for resource in resources if resource["kind"] == "RayService")
    kubectl.dry_run([*resources, *pods(service)])
    print(f"accepted: {folder.name}")
    return service


def check_planted_faults(kubectl: Kubectl, service: Resource) -> None:
    misspelt, unmounted, privileged = copy.deepcopy(service), *(copy.deepcopy(pods(service)[-1]) for _ in range(2))
    misspelt["spec"]["rayClusterConfig"]["workerGroupSpecs"][0]["maxReplica"] = 2
    unmounted["spec"]["volumes"].clear()
    privileged["spec"]["securityContext"]["runAsNonRoot"] = False
    for resource, complaint in [
        (misspelt, 'unknown field "spec.rayClusterConfig.workerGroupSpecs[0].maxReplica"'),
        (unmounted, 'Not found: "cache"'),
        (privileged, "violates PodSecurity"),
    ]:
        try:
            kubectl.dry_run([resource])
        except RejectedError as error:
            if complaint not in str(error):
                raise
            print(f"rejected, as planted: {complaint}")
        else:
            sys.exit(f"a planted fault was accepted; expected: {complaint}")


def await_crds(kubectl: Kubectl) -> None:
    """`kubectl wait` fails at once on a CRD that has no conditions yet."""
    deadline = time.monotonic() + START_SECONDS
    while True:
        try:
            kubectl("wait", "crd", "--all", "--for=condition=Established", f"--timeout={START_SECONDS}s")
            return
        except RejectedError:
            if time.monotonic() > deadline:
                raise
            time.sleep(0.2)


def check(kubectl: Kubectl, crds: list[str]) -> None:
    kubectl("create", "--filename=-", stdin="\n---\n".join(crds))
    kubectl("create", "namespace", NAMESPACE)
    # Only a warning speaks of the pods that a StatefulSet would make.
    kubectl("label", "namespace", NAMESPACE, *(f"{POD_SECURITY}/{mode}=restricted" for mode in ("enforce", "warn")))
    await_crds(kubectl)

    whole = kubectl.home / f"cpu with {' and '.join(COMPONENTS)}"
    whole.mkdir()
    root = os.path.relpath(KUBERNETES, whole)
    kustomization = {"resources": [f"{root}/overlays/cpu"], "components": [f"{root}/{name}" for name in COMPONENTS]}
    (whole / "kustomization.yaml").write_text(yaml.safe_dump(kustomization))
    services = [check_overlay(kubectl, folder) for folder in [*sorted((KUBERNETES / "overlays").iterdir()), whole]]
    check_planted_faults(kubectl, services[0])

    versions = kubectl("api-versions").split()
    for name in ("monitoring", "gateway", "envoy-gateway"):
        resources = kubectl.build(KUBERNETES / name)
        if missing := {resource["apiVersion"] for resource in resources}.difference(versions):
            print(f"built, but not checked: {name}, for want of the CRDs of {min(missing)}")
        else:
            kubectl.dry_run(resources)
            print(f"accepted: {name}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("crds", metavar="CRD", type=Path, nargs="+", help="a YAML file, which may be gzipped")
    paths = parser.parse_args().crds
    if missing := [tool for tool in ("etcd", "kube-apiserver", "kubectl") if not shutil.which(tool)]:
        sys.exit(f"not on the PATH: {', '.join(missing)}")
    try:
        crds = [(gzip.decompress if path.suffix == ".gz" else bytes)(path.read_bytes()) for path in paths]
        with tempfile.TemporaryDirectory() as home, api_server(Path(home).resolve()) as kubectl:
            check(kubectl, [crd.decode("utf-8-sig") for crd in crds])
    except (OSError, UnicodeError, RejectedError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
