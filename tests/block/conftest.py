import pytest

from support import blocks, tiny


@pytest.fixture(scope="session")
def learnable():
    return blocks.target()


@pytest.fixture(scope="session")
def learnable_target(learnable, tmp_path_factory):
    return tiny.save(learnable, tmp_path_factory.mktemp("learnable"))


@pytest.fixture(scope="session")
def trained(learnable, tmp_path_factory):
    """By whether it is DFlash2: the reference's model, and its checkpoint."""
    drafters = {second: blocks.train(blocks.reference(second), learnable) for second in (False, True)}
    return {second: (made, blocks.save(made, tmp_path_factory.mktemp("trained"))) for second, made in drafters.items()}
