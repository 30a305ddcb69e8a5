"""Builds the image, runs the CPU overlay's pods from it, and checks that they get ready, answer and drain.

    python deploy/check_image.py [ARGUMENT OF `buildah build` ...]

It needs root, buildah, runc, ip and kubectl. The pods have no route out, so the models are fetched beforehand.
"""

import json
import os
import secrets
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import yaml
from local_pods import HEAD, Node, Pod, Resource, run

from foredraft.client import Client
from foredraft.text.hub import fetch

DEPLOY = Path(__file__).resolve().parent
IMAGE = "localhost/foredraft"
PATIENCE_SECONDS = 900
TENANT_KEY = secrets.token_hex(24)
SECRET = {"auth_token": secrets.token_hex(32), "api_key": secrets.token_hex(32)}
SECRET["keys.yaml"] = yaml.safe_dump({"check": {"key": TENANT_KEY}})
CHAT = [{"role": "user", "content": "Explain in detail why the sky is blue."}]
TOKENS = 40


def require(holds: object, claim: str) -> None:
    if not holds:
        raise RuntimeError(f"it is not so that {claim}")


def wait_until(holds: Callable[[], object], claim: str, *running: Pod) -> None:
    start = time.monotonic()
    while not holds():
        require(time.monotonic() < start + PATIENCE_SECONDS, claim)
        require(all(pod.process.poll() is None for pod in running), f"the pods run until {claim}")
        time.sleep(0.5)
    print(f"after {time.monotonic() - start:.0f} s, {claim}", flush=True)


def call(url: str, key: str, method: str = "GET", body: Resource | None = None) -> Any:
    headers = {"Authorization": f"Bearer {key}", "Content-Type": "application/json"}
    request = urllib.request.Request(url, body and json.dumps(body).encode(), headers, method=method)
    return urllib.request.urlopen(request, timeout=PATIENCE_SECONDS)


def serve_api(head: Pod, method: str = "GET", body: Resource | None = None) -> bytes:
    with call(f"http://{head.address}:8265/api/serve/applications/", SECRET["auth_token"], method, body) as response:
        return response.read()


def replica_state(head: Pod, worker: Pod) -> str | None:
    (application,) = json.loads(serve_api(head))["applications"].values()
    require(application["status"] != "DEPLOY_FAILED", f"it deploys: {application['message']}")
    replicas = [replica for deployment in application["deployments"].values() for replica in deployment["replicas"]]
    return next((replica["state"] for replica in replicas if replica.get("node_ip") == worker.address), None)


def grpc_stream(worker: Pod) -> Iterator[str]:
    """With the Secret's API key, and with no second call to hide a broken stream."""
    with Client(f"{worker.address}:9000", api_key=SECRET["api_key"], retry_seconds=0) as client:
        yield from (reply.text for reply in client.stream(CHAT, max_tokens=TOKENS, temperature=0, session_id="check"))


def http_stream(worker: Pod) -> Iterator[str]:
    """With a key from the mounted file."""
    body = {"messages": CHAT, "max_tokens": TOKENS, "temperature": 0, "stream": True}
    with call(f"http://{worker.address}:8000/v1/chat/completions", TENANT_KEY, "POST", body) as response:
        for line in response:
            if line.startswith(b"data: {"):
                yield from (choice["delta"].get("content") or "" for choice in json.loads(line[6:])["choices"])


def check_drain(head: Pod, worker: Pod, start_successor: Callable[[], Pod], text: str) -> None:
    """Keeps a stream open on each front, from before the worker's SIGTERM until Serve stops its replica."""

    def keep_streaming(front: Callable[[Pod], Iterator[str]], first: str, rest: Iterator[str]) -> int:
        written = [first + "".join(rest)]
        while replica_state(head, worker) in ("RUNNING", "PENDING_MIGRATION"):
            written.append("".join(front(worker)))
        require(set(written) == {text}, f"every {front.__name__} ends whole")
        return len(written)

    streams = {front: front(worker) for front in (grpc_stream, http_stream)}
    begun = [(front, next(pieces), pieces) for front, pieces in streams.items()]
    worker.terminate()
    signalled = time.monotonic()
    with ThreadPoolExecutor() as pool:
        counts = [pool.submit(keep_streaming, *stream) for stream in begun]
        wait_until(lambda: not worker.passes("readinessProbe"), "SIGTERM has made the worker unready", worker)
        require(worker.passes("livenessProbe"), "a draining worker is alive")
        successor = start_successor()
        wait_until(lambda: successor.passes("readinessProbe"), "its successor is ready", successor)
    print(f"{sum(count.result() for count in counts)} streams through the draining worker ended whole")
    grace = worker.spec["terminationGracePeriodSeconds"]
    worker.process.wait(signalled + grace - time.monotonic())
    print(f"the worker exited {time.monotonic() - signalled:.0f} s after SIGTERM, of {grace} allowed")
    wait_until(lambda: replica_state(head, successor) == "RUNNING", "the successor has the replica", successor)
    require("".join(grpc_stream(successor)) == text, "the successor writes the same text")


def check(service: Resource, folder: Path, stack: ExitStack) -> None:
    cluster, serve_config = service["rayClusterConfig"], yaml.safe_load(service["serveConfigV2"])
    settings, (workers,) = serve_config["applications"][0]["args"], cluster["workerGroupSpecs"]
    settings["api_keys_file"] = "/etc/foredraft/keys.yaml"
    names = (f"{settings['target']}@{settings['revision']}", f"{settings['drafter']}@{settings['drafter_revision']}")
    repositories = [fetch(name, weights=True).parents[1] for name in names]
    parts = [repository / part for repository in repositories for part in ("blobs", "snapshots")]
    models = {f"/cache/huggingface/hub/{part.parent.name}/{part.name}": part for part in parts}

    os.environ["no_proxy"] = "*"  # From here on, none can be reached.
    node = Node(IMAGE, SECRET, folder, stack)
    head = Pod(node, HEAD, cluster["headGroupSpec"], {})
    wait_until(lambda: head.passes("readinessProbe"), "the head is ready", head)
    worker = Pod(node, "worker", workers, models)
    wait_until(lambda: worker.passes("livenessProbe"), "the worker is alive", head, worker)
    require(not worker.passes("readinessProbe"), "a worker with no replica is unready")
    serve_api(head, "PUT", serve_config)
    wait_until(lambda: worker.passes("readinessProbe"), "the worker is ready", head, worker)
    require(replica_state(head, worker) == "RUNNING", "a ready worker has its replica")

    text = "".join(grpc_stream(worker))
    require(text and text == "".join(http_stream(worker)), "both fronts write one text")
    print(f"both fronts answer: {text!r}")
    require((folder / "worker" / "logs" / "output").read_text(), "the sidecar shows the log")
    for pod in (head, worker):
        memory, disk = pod.usage()
        print(f"the {pod.name} has {memory / 2**30:.1f} GiB of its own memory, and has written {disk >> 20} MiB")
    check_drain(head, worker, lambda: Pod(node, "successor", workers, models), text)


def main() -> None:
    lacking = [tool for tool in ("buildah", "runc", "ip", "kubectl") if not shutil.which(tool)]
    if os.geteuid() != 0:
        lacking.append("the rights of root")
    if lacking:
        sys.exit(f"The image was not checked, for want of {', '.join(lacking)}.")
    build = ["buildah", "build", "--runtime=runc", "--layers", f"--file={DEPLOY}/Dockerfile", f"--tag={IMAGE}"]
    if subprocess.run([*build, *sys.argv[1:], DEPLOY.parent]).returncode:
        sys.exit("The image was not built. docs/deployment.md says what to do if its base cannot be pulled.")
    resources = yaml.safe_load_all(run("kubectl", "kustomize", DEPLOY / "kubernetes" / "overlays" / "cpu"))
    (service,) = (resource["spec"] for resource in resources if resource["kind"] == "RayService")
    folder = Path(tempfile.mkdtemp(prefix="foredraft-pods-"))
    print(f"The pods' output and volumes are in {folder}, which stays if a check fails.")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the containers are removed then too.
    with ExitStack() as stack:
        check(service, folder, stack)
    shutil.rmtree(folder)


if __name__ == "__main__":
    main()
