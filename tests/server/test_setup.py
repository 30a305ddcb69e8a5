"""What decides how Ray is started, checked without starting it."""

from pathlib import Path

import pytest
import yaml
from ray.serve._private.api import call_user_app_builder_with_args_if_necessary
from ray.serve.config import gRPCOptions
from ray.serve.schema import ServeDeploySchema

from foredraft.cluster import app, loopback
from foredraft.decoding.errors import StartupError

SERVE_YAML = Path(__file__).parents[2] / "deploy" / "serve.yaml"


def build(args):
    """As Serve does it."""
    return call_user_app_builder_with_args_if_necessary(app.build, args)._bound_deployment


def test_the_serve_config_builds_the_application():
    schema = ServeDeploySchema.model_validate(yaml.safe_load(SERVE_YAML.read_text()))
    (application,) = schema.applications
    assert application.import_path == f"{app.__name__}:{app.build.__name__}"
    assert schema.grpc_options.grpc_servicer_functions == [app.GRPC_SERVICES]
    assert gRPCOptions(**schema.grpc_options.model_dump()).grpc_servicer_func_callable
    assert application.name == app.NAME
    assert build(application.args).num_replicas == 1


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        ({"grpc_port": 9001}, "grpc_port cannot be in args"),
        ({"metrics_port": 9001}, "metrics_port cannot be in args"),
        ({"max_replica": 2}, "'max_replica' is not a setting; the nearest is 'max_replicas'"),
        ({"device": "CUDA"}, "the nearest is 'cuda'"),
        ({"scale_at_kv_share": 80}, "the nearest is 1"),
        ({"max_replicas": True}, "max_replicas is True, but it is not a switch"),
    ],
)
def test_the_builder_names_a_wrong_setting(args, cause):
    with pytest.raises(StartupError, match=cause):
        build(args)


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
