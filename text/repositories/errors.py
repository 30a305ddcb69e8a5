"""What goes wrong between here and the hub, in one line."""

from collections.abc import Iterator
from contextlib import contextmanager

from huggingface_hub.errors import GatedRepoError, HFValidationError, RepositoryNotFoundError, RevisionNotFoundError

from foredraft.decoding.errors import StartupError, first_line
from foredraft.text.repositories.names import is_file, is_on_disk, split_revision


@contextmanager
def explaining_hub_errors(name: str, kind: str = "model") -> Iterator[None]:
    """Turns whatever the hub's client raises about the repository `name` into a `StartupError`."""
    try:
        yield
    except StartupError:
        raise
    except Exception as error:  # The client's transport errors share no base class with its own.
        raise StartupError(f"{kind} {name!r} {_problem(name, kind, error)}") from error


def _problem(name: str, kind: str, error: Exception) -> str:
    if isinstance(error, GatedRepoError):
        return "is gated: accept its terms on the hub and set HF_TOKEN"
    repository, revision = split_revision(name)
    if revision and is_on_disk(repository):
        return "has a revision, but only a repository on the hub has those"
    if isinstance(error, RevisionNotFoundError):
        return f"is not on the hub: {repository} has no branch, tag or commit {revision or 'main'!r}"
    if is_file(name) and kind == "adapter":
        return "is a file: name its folder"
    if is_file(name):
        return "is a file: name a folder, or a GGUF file by a name that ends in .gguf, with no tag"
    if isinstance(error, HFValidationError):
        return "is neither a folder nor a hub name"
    if isinstance(error, RepositoryNotFoundError):
        return "is neither a folder nor on the hub (if private, set HF_TOKEN)"
    return f"is not in the cache and cannot be downloaded: {first_line(error.__cause__ or error)}"
