import pytest

from support.scripted_front import scripted_front


@pytest.fixture
def front(tiny_tokenizer):
    with scripted_front(tiny_tokenizer, "the small model guesses 🙂 the next words") as running:
        yield running
