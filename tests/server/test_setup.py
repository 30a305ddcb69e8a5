"""What decides how Ray is started, checked without starting it."""

from pathlib import Path

import pytest
import yaml
from ray.serve.config import gRPCOptions
from ray.serve.schema import ServeDeploySchema

from foredraft.cluster import app, loopback
from foredraft.cluster.config import Config
from foredraft.decoding.errors import StartupError

SERVE_YAML = Path(__file__).parents[2] / "deploy" / "serve.yaml"


def test_the_serve_config_builds_the_application():
    schema = ServeDeploySchema.model_validate(yaml.safe_load(SERVE_YAML.read_text()))
    (application,) = schema.applications
    assert application.import_path == f"{app.__name__}:{app.build.__name__}"
    assert schema.grpc_options.grpc_servicer_functions == [app.GRPC_SERVICES]
    assert gRPCOptions(**schema.grpc_options.model_dump()).grpc_servicer_func_callable
    built = app.build(Config(**application.args))
    assert [each.name for each in application.deployments] == [built._bound_deployment.name]


def test_the_builder_refuses_a_port_that_it_cannot_set():
    with pytest.raises(StartupError, match="grpc_port"):
        app.build(Config(grpc_port=9001))


def test_ray_gets_a_private_home_and_the_caches_stay(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", "/home/user")
    monkeypatch.setenv("HF_TOKEN", "mine")
    monkeypatch.setenv("RAY_SERVE_ENABLE_HA_PROXY", "1")
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    environment = loopback.private_environment(tmp_path, "127.0.0.1")

    assert yaml.safe_load(Path(environment["HOME"], "ray_bootstrap_config.yaml").read_text()) == {}
    assert (environment["XDG_CACHE_HOME"], environment["HF_TOKEN"]) == ("/home/user/.cache", "mine")
    assert "RAY_SERVE_ENABLE_HA_PROXY" not in environment
    assert environment["RAY_AUTH_TOKEN"] != loopback.private_environment(tmp_path, "127.0.0.1")["RAY_AUTH_TOKEN"]
