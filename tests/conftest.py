import gc

import pytest
from hypothesis import HealthCheck, settings

from foredraft.text.tokenizer import Tokenizer
from support import tiny, vocabularies
from support.cluster import Cluster
from support.server import Server

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=100, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

# A worker that is free takes the next group, so the quick ones come last and even out the two workers' ends.
# `make test` passes --no-loadscope-reorder, without which xdist would put the groups with the most tests first.
# The second group needs none of the models' kernels, which the first may have to compile.
SLOWEST_FIRST = (
    *("test_real_pair", "decoding", "models", "shared-server", "block"),
    *("test_hybrid", "compatibility", "audit", "pair", "test_lifecycle"),
)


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
    with Server(
        "--target", tiny_target, "--drafter", tiny_drafter, "--chat-template", vocabularies.THINKING_TOOLS, metrics=True
    ) as running:
        yield running


@pytest.fixture(scope="session")
def cluster():
    """One real Ray cluster for all tests. A test leaves it with no application and no worker node: see `clear`."""
    with Cluster() as running:
        yield running


def group_of(item):
    """The tests of a group run on one worker, so that what they share is made once."""
    for fixture in ("cluster", "server"):
        if fixture in item.fixturenames:
            return f"shared-{fixture}"
    folder = item.path.parent.name
    return item.path.stem if folder == "server" else folder  # The files of that folder start servers of their own.


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        item.add_marker(pytest.mark.xdist_group(group_of(item)))
        if "cluster" in item.fixturenames:
            item.add_marker(pytest.mark.cluster)
    places = {group: place for place, group in enumerate(SLOWEST_FIRST)}
    items.sort(key=lambda item: (places.get(group_of(item), len(places)), "ends_server" in item.keywords))


def pytest_collection_finish():
    """Loading a model collects garbage, which would otherwise walk all of torch and transformers each time."""
    gc.freeze()


def pytest_unconfigure():
    gc.unfreeze()  # Else Triton reports at exit that its objects leaked.


@pytest.hookimpl(wrapper=True)
def pytest_runtest_teardown(item):
    """Stop the shared server after its last test. Idle, it would still take CPU from all that follow."""
    server = (item.funcargs or {}).get("server")
    try:
        return (yield)
    finally:
        if server and item is next(each for each in reversed(item.session.items) if "server" in each.fixturenames):
            server.close()
