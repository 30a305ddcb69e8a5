"""What goes wrong between here and the hub, in one line."""

from collections.abc import Iterator
from contextlib import contextmanager

from huggingface_hub.errors import GatedRepoError, HFValidationError, RepositoryNotFoundError

from foredraft.decoding.errors import StartupError, first_line


@contextmanager
def explaining_hub_errors(name: str) -> Iterator[None]:
    """Turns whatever the hub's client raises about the repository `name` into a `StartupError`."""
    try:
        yield
    except StartupError:
        raise
    except HFValidationError as error:
        raise StartupError(f"model {name!r} is neither a folder nor a hub name") from error
    except GatedRepoError as error:
        raise StartupError(f"model {name!r} is gated: accept its terms on the hub and set HF_TOKEN") from error
    except RepositoryNotFoundError as error:
        raise StartupError(f"model {name!r} is neither a folder nor on the hub (if private, set HF_TOKEN)") from error
    except Exception as error:  # The client's transport errors share no base class with its own.
        cause = first_line(error.__cause__ or error)
        raise StartupError(f"model {name!r} is not in the cache and cannot be downloaded: {cause}") from error
