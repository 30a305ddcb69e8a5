import pytest
from hypothesis import HealthCheck, settings

from support import tiny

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
