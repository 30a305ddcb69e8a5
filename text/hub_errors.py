"""What goes wrong between here and the hub, in one line."""

from collections.abc import Iterator
from contextlib import contextmanager

from huggingface_hub.errors import GatedRepoError, HFValidationError, RepositoryNotFoundError

from foredraft.decoding.errors import StartupError, first_line
from foredraft.text.gguf.names import local_path


@contextmanager
def explaining_hub_errors(name: str) -> Iterator[None]:
    """Turns whatever the hub's client raises about the repository `name` into a `StartupError`."""
    try:
        yield
    except StartupError:
        raise
    except Exception as error:  # The client's transport errors share no base class with its own.
        raise StartupError(f"model {name!r} {_problem(name, error)}") from error


def _problem(name: str, error: Exception) -> str:
    if isinstance(error, GatedRepoError):
        return "is gated: accept its terms on the hub and set HF_TOKEN"
    if local_path(name).is_file():
        return "is a file: name a folder, or a GGUF file by a name that ends in .gguf, with no tag"
    if isinstance(error, HFValidationError):
        return "is neither a folder nor a hub name"
    if isinstance(error, RepositoryNotFoundError):
        return "is neither a folder nor on the hub (if private, set HF_TOKEN)"
    return f"is not in the cache and cannot be downloaded: {first_line(error.__cause__ or error)}"
