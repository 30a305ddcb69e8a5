"""What Kubernetes cannot check, since `serveConfigV2` is only a string to it."""

import re
import tomllib
from importlib.metadata import version

import pytest
import yaml
from grpc_reflection.v1alpha import reflection
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from ray.serve.schema import ServeDeploySchema

from foredraft.cluster import app
from foredraft.cluster.config import Config
from foredraft.cluster.proxy.grpc_calls import DECODER, HEALTH
from support import manifests

ROOT = manifests.KUBERNETES.parents[1]
SERVICE = manifests.read("base/rayservice.yaml")["spec"]
CLUSTER = SERVICE["rayClusterConfig"]
(WORKERS,) = CLUSTER["workerGroupSpecs"]


def container(group):
    return group["template"]["spec"]["containers"][0]


@pytest.mark.parametrize("overlay", manifests.OVERLAYS)
def test_the_serve_config_is_valid_and_fits_its_pods(overlay):
    written = yaml.safe_load(manifests.serve_config(overlay))
    schema = ServeDeploySchema.model_validate(written)
    assert schema.model_dump(exclude_unset=True) == written  # Serve drops keys that it does not know.
    (application,) = schema.applications
    config = Config.model_validate(application.args)
    assert application.import_path == f"{app.__name__}:{app.build.__name__}"
    assert schema.grpc_options.grpc_servicer_functions == [app.GRPC_SERVICES]

    ports = {"serve": schema.http_options.port, "serve-grpc": schema.grpc_options.port}
    assert {port["name"]: port["port"] for port in SERVICE["serveService"]["spec"]["ports"]} == ports
    for group in (CLUSTER["headGroupSpec"], WORKERS):
        assert ports.items() <= {port["name"]: port["containerPort"] for port in container(group)["ports"]}.items()

    assert all(re.fullmatch("[0-9a-f]{40}", commit) for commit in (config.revision, config.drafter_revision))

    resources = manifests.read(f"overlays/{overlay}/worker.yaml")[0]["value"]
    assert "ephemeral-storage" in resources["requests"]  # Else the models' download gets the pod evicted.
    limits = resources["limits"]
    assert int(limits.get("nvidia.com/gpu", 0)) == (config.tensor_parallel + 1 if config.device == "cuda" else 0)
    assert WORKERS["maxReplicas"] > config.max_replicas

    environment = {variable["name"]: variable.get("value") for variable in container(WORKERS)["env"]}
    node_drain = float(environment["RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S"])
    assert config.drain_seconds < node_drain < WORKERS["template"]["spec"]["terminationGracePeriodSeconds"]
    assert config.drain_seconds < SERVICE["rayClusterDeletionDelaySeconds"]


def test_the_gateway_routes_every_service_that_a_client_needs():
    resources = yaml.safe_load_all((manifests.KUBERNETES / "gateway" / "gateway.yaml").read_text())
    ((rule,),) = (resource["spec"]["rules"] for resource in resources if resource["kind"] == "GRPCRoute")
    served = {DECODER.full_name, HEALTH.full_name, reflection.SERVICE_NAME}
    assert {match["method"]["service"] for match in rule["matches"]} == served


def test_the_image_pins_every_dependency_within_its_range():
    pinned = re.findall(r"^(\S+)==(\S+)$", (ROOT / "deploy" / "constraints.txt").read_text(), re.MULTILINE)
    pins = {canonicalize_name(name): pin for name, pin in pinned}
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    for requirement in map(Requirement, project["dependencies"]):
        assert pins[canonicalize_name(requirement.name)] in requirement.specifier
    assert CLUSTER["rayVersion"] == pins["ray"]
    assert manifests.read("base/kustomization.yaml")["images"][0]["newTag"] == version("foredraft")


def test_every_metric_and_alert_is_documented():
    page = (ROOT / "docs" / "metrics.md").read_text()
    (group,) = manifests.read("monitoring/alerts.yaml")["spec"]["groups"]
    names = {name.removeprefix("ray_foredraft_").removesuffix("_bucket") for name in manifests.metrics_used()}
    assert [name for name in [*names, *(rule["alert"] for rule in group["rules"])] if f"`{name}`" not in page] == []
