import pytest
from hypothesis import HealthCheck, settings

from foredraft.text.tokenizer import Tokenizer
from support import tiny
from support.cluster import Cluster
from support.server import Server

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=100, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def tiny_target(tmp_path_factory):
    return tiny.save(tiny.model(), tmp_path_factory.mktemp("tiny-target"))


@pytest.fixture(scope="session")
def tiny_drafter(tmp_path_factory):
    return tiny.save(tiny.blurred(tiny.model()), tmp_path_factory.mktemp("tiny-drafter"))


@pytest.fixture(scope="session")
def tiny_tokenizer(tiny_target):
    return Tokenizer.load(tiny_target)


@pytest.fixture(scope="session")
def server(tiny_target, tiny_drafter):
    """One real server for all tests. A test leaves it serving, with no request open."""
    with Server("--target", tiny_target, "--drafter", tiny_drafter, metrics=True) as running:
        yield running


@pytest.fixture(scope="session")
def cluster():
    """One real Ray cluster for all tests. A test leaves it with no application and no worker node: see `clear`."""
    with Cluster() as running:
        yield running


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """One worker takes all tests of the shared server and cluster, so that each starts once. The rest go by folder."""
    for item in items:
        shared = {"server", "cluster"} & set(item.fixturenames)
        if "cluster" in shared:
            item.add_marker(pytest.mark.cluster)
        item.add_marker(pytest.mark.xdist_group("shared" if shared else item.path.parent.name))
