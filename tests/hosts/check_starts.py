"""Starting a replica whose parts are on several hosts, which do not all have the same files."""

import shutil
from pathlib import Path

import pytest

from support.hosts import Hosts
from support.network import ADDRESSES
from support.server import wait_until
from support.streams import Stream

pytestmark = pytest.mark.timeout(900)
OWN = Path("/tmp/own")  # Each host has a folder of its own there.


@pytest.fixture(scope="module")
def hosts(pair):
    """The replica can only be on the host "target"."""
    with Hosts(shared=[pair.folder]) as hosts:
        hosts.add_node("target", cpus=1, gpu_type="H100")
        hosts.add_node("spare", gpu_type="H100")
        hosts.add_node("drafter", gpu_type="L4")
        for node in (hosts.head, *hosts.workers):
            node.host.file(OWN).mkdir()
        yield hosts


@pytest.fixture
def deploy(hosts, pair):
    def deploy(**settings):
        usual = {"target": pair.target, "drafter": "none", "device": "cpu", "target_threads": 1, "drain_seconds": 0}
        hosts.deploy_args(**usual | settings)

    yield deploy
    hosts.delete()


def first_failure(hosts):
    """What `serve status` says as soon as a start has failed once."""

    def failure():
        status = hosts.status()
        assert status["status"] != "RUNNING"
        messages = [status["message"], *(each["message"] for each in status["deployments"].values())]
        return next((message for message in messages if "Error" in message), None)

    message = wait_until(failure, "a start fails", 300)
    print("\n" + message.strip().splitlines()[-1])
    return message


def on_node(name):
    return f"StartupError: on node {name} ({ADDRESSES[name]}): "


def test_a_template_that_the_configs_reader_lacks(hosts, deploy):
    deploy(chat_template=str(OWN / "absent.jinja"))
    message = first_failure(hosts)
    assert any(f"absent.jinja: No such file or directory (on {name})" in message for name in ADDRESSES)


@pytest.mark.parametrize("setting", ["api_keys_file", "signing_key_file", "lora", "target"])
def test_a_file_that_the_replicas_host_lacks(hosts, deploy, setting):
    deploy(**{setting: str(OWN / "absent")})
    assert str(OWN / "absent") in first_failure(hosts).partition(on_node("target"))[2]


def test_a_model_that_the_drafters_host_lacks(hosts, deploy, pair):
    shutil.copytree(pair.drafter, hosts.node("target").host.file(OWN / "drafter"))
    deploy(drafter=str(OWN / "drafter"), device="auto", target_gpu_type="H100", drafter_gpu_type="L4")
    assert str(OWN / "drafter") in first_failure(hosts).partition(on_node("drafter"))[2]


def test_ranks_on_two_hosts_and_a_drafter_on_a_third(hosts, deploy, pair):
    types = {"device": "auto", "target_gpu_type": "H100", "drafter_gpu_type": "L4"}
    deploy(drafter=pair.drafter, tensor_parallel=2, target_threads=None, **types)
    hosts.wait_until_running()
    places = [
        {node.host.name for node in hosts.workers if node.processes(f"ray::{role}Actor")}
        for role in ("Target", "Follower", "Drafter")
    ]
    assert places in ([{"target"}, {"spare"}, {"drafter"}], [{"spare"}, {"target"}, {"drafter"}])
    with hosts.client("head") as client:
        Stream(client, seed=0, max_tokens=40).check_against(pair.reference)
        assert client.generate("x", max_tokens=40, ignore_eos=True, mode="serial").speculation.accepted_tokens
