"""Which commit of a hub model this machine has under a name."""

from contextlib import suppress
from pathlib import Path

from huggingface_hub import snapshot_download

from foredraft.text.gguf.names import split_tag
from foredraft.text.repositories.names import local_path, split_revision


def commit_of(name: str) -> str | None:
    """None for a path, or for a model that is not in the cache. It needs no network."""
    place, _ = split_tag(name)
    if local_path(place).exists():
        return None
    repository, revision = split_revision(place)
    with suppress(OSError, ValueError):
        return Path(snapshot_download(repository, revision=revision, allow_patterns=[], local_files_only=True)).name
    return None
