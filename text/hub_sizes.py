"""How large a model's weights are, asked of the hub before they are downloaded."""

from collections.abc import Iterable
from typing import NamedTuple

from huggingface_hub import RepoFile, list_repo_tree, try_to_load_from_cache
from huggingface_hub.utils import filter_repo_objects

from foredraft.text.hub_errors import explaining_hub_errors
from foredraft.text.hub_names import split_revision


class Download(NamedTuple):
    """The default is for a model that is on this machine."""

    weight_bytes: int = 0
    absent_bytes: int = 0  # The part of them that is not in the cache.


def measure_download(place: str, patterns: Iterable[str]) -> Download:
    """The size of the files that match `patterns` in the repository `place`, which may name a revision."""
    repository, revision = split_revision(place)
    with explaining_hub_errors(place):
        listing = list_repo_tree(repository, revision=revision, recursive=True)
        sizes = {entry.path: entry.size for entry in listing if isinstance(entry, RepoFile)}
    files = list(filter_repo_objects(sizes, allow_patterns=list(patterns)))
    absent = [
        file for file in files if not isinstance(try_to_load_from_cache(repository, file, revision=revision), str)
    ]
    return Download(sum(sizes[file] for file in files), sum(sizes[file] for file in absent))
