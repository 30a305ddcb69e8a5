"""How large a model's weights are, asked of the hub before they are downloaded."""

from collections.abc import Iterable
from operator import attrgetter
from pathlib import Path
from typing import NamedTuple

from huggingface_hub import RepoFile, constants, list_repo_tree, try_to_load_from_cache
from huggingface_hub.file_download import repo_folder_name
from huggingface_hub.utils import filter_repo_objects

from foredraft.text.repositories.errors import explaining_hub_errors
from foredraft.text.repositories.names import split_revision


class Download(NamedTuple):
    """The default is for a model that is on this machine."""

    weight_bytes: int = 0
    absent_bytes: int = 0  # The part of them that is not in the cache.


def measure_download(place: str, patterns: Iterable[str]) -> Download:
    """The size of the files that match `patterns` in the repository `place`, which may name a revision."""
    repository, revision = split_revision(place)
    with explaining_hub_errors(place):
        listing = list_repo_tree(repository, revision=revision, recursive=True)
        files = [entry for entry in listing if isinstance(entry, RepoFile)]
    files = list(filter_repo_objects(files, allow_patterns=list(patterns), key=attrgetter("path")))
    blobs = Path(constants.HF_HUB_CACHE, repo_folder_name(repo_id=repository, repo_type="model"), "blobs")

    def is_cached(file: RepoFile) -> bool:
        is_in_another_revision = file.lfs is not None and (blobs / file.lfs.sha256).exists()
        in_this_one = try_to_load_from_cache(repository, file.path, revision=revision)
        return is_in_another_revision or isinstance(in_this_one, str)

    return Download(sum(file.size for file in files), sum(file.size for file in files if not is_cached(file)))
