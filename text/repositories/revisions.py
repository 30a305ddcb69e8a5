"""Which commit of a hub model this machine has under a name."""

from contextlib import suppress
from pathlib import Path

from huggingface_hub import snapshot_download

from foredraft.text.repositories.names import is_on_disk, split_revision, split_tag


def commit_of(name: str) -> str | None:
    """The commit in the cache under this name; None for a path, or if there is none. It needs no network."""
    place, _ = split_tag(name)
    if is_on_disk(place):
        return None
    repository, revision = split_revision(place)
    with suppress(OSError, ValueError):
        return Path(snapshot_download(repository, revision=revision, allow_patterns=[], local_files_only=True)).name
    return None
