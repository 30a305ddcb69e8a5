from types import SimpleNamespace

import pytest

from foredraft.decoding.batch import PAGE_SIZE
from foredraft.models.backends.cpu.runner import CpuRunner
from foredraft.text.tokenizer import Tokenizer
from support import tiny
from support.local_engine import InProcessEngine, local_service
from support.scripted_front import front_of

CONTEXT = 8192


@pytest.fixture(scope="session")
def pair(tmp_path_factory):
    """Tiny models with a long context, both in `folder`, and a client of the target alone in this process."""
    folder, model = tmp_path_factory.mktemp("models"), tiny.model(max_position_embeddings=CONTEXT)
    target, drafter = tiny.save(model, folder / "target"), tiny.save(tiny.blurred(model), folder / "drafter")
    engine = InProcessEngine(CpuRunner(tiny.program(model), 1), "reference", pages=CONTEXT // PAGE_SIZE)
    with front_of(local_service(Tokenizer.load(target), engine)) as front:
        yield SimpleNamespace(folder=folder, target=target, drafter=drafter, reference=front.client)
