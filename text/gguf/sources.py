"""From the name of a GGUF model to its files: on the disk, in the hub's cache or on the hub."""

import glob
import logging
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO
from urllib.parse import quote

from huggingface_hub import HfFileSystem, get_cached_repo_tree, list_repo_files, snapshot_download

from foredraft.decoding.errors import StartupError, first_line
from foredraft.text.gguf import names
from foredraft.text.gguf.config import read_settings
from foredraft.text.gguf.header import SUPPORTED_TYPES
from foredraft.text.gguf.model import GgufModel
from foredraft.text.gguf.splitting import read_splitting
from foredraft.text.repositories.errors import explaining_hub_errors
from foredraft.text.repositories.names import is_folder, local_path, split_revision, split_tag
from foredraft.text.repositories.sizes import Download, measure_download

_REFUSED_TAG = re.compile(r"(?<![a-z0-9])([IT]?Q[123]_|NVFP4|Q4_0_\d)", re.IGNORECASE)

logger = logging.getLogger(__name__)


def fetch_gguf(name: str) -> GgufModel:
    """The model with its files on this machine. They are downloaded only if the header shows that it can be served."""
    if files := _files_at_hand(name):
        return _open_local(name, files)
    files = _files_on_hub(name)
    _open_remote(name, files)
    place, _ = split_tag(name)
    repository, revision = split_revision(place)
    with explaining_hub_errors(place):
        snapshot = Path(snapshot_download(repository, revision=revision, allow_patterns=list(map(glob.escape, files))))
    return _open_local(name, [str(snapshot / file) for file in files])


def peek_gguf(name: str) -> GgufModel | None:
    """The model for the sake of its metadata alone, or None if that takes a download. Refuses as `fetch_gguf` does."""
    if files := _files_at_hand(name):
        return _open_local(name, files)
    return _open_remote(name, _files_on_hub(name))


def pending_gguf_download(name: str) -> Download:
    """How large the model's files are, unless they are on this machine."""
    if _files_at_hand(name):
        return Download()
    return measure_download(split_tag(name)[0], map(glob.escape, _files_on_hub(name)))


def refuse_untagged(name: str, folder: Path) -> None:
    """Says what to type, if the folder or repository `name` has GGUF models. `folder` is what there is of it here."""
    if tags := names.tags_of(names.models_among(_listing(name, folder))):
        example = next((tag for tag in tags if tag.upper() == "Q4_K_M"), tags[0])
        raise StartupError(f"{name} holds GGUF models: name one, as in {name}:{example}; it has {', '.join(tags)}")


def _files_at_hand(name: str) -> list[str] | None:
    """The model's files, unless they have to come from the hub."""
    place, tag = split_tag(name)
    path = local_path(place)
    if not tag:
        return names.parts_of(str(path))
    if is_folder(place):
        return [str(path / file) for file in names.choose(place, tag, names.files_in(path))]
    repository, revision = split_revision(place)
    with explaining_hub_errors(place), suppress(FileNotFoundError):
        snapshot = Path(snapshot_download(repository, revision=revision, allow_patterns=[], local_files_only=True))
        found = names.matching(tag, names.models_among(_listing(place, snapshot)))
        if len(found) == 1 and all((snapshot / file).is_file() for file in names.parts_of(found[0])):
            return [str(snapshot / file) for file in names.parts_of(found[0])]
    return None


def _listing(place: str, folder: Path) -> list[str]:
    """The files of a folder, or of a repository as far as is known without a network."""
    if folder != local_path(place):
        repository, revision = split_revision(place)
        with suppress(Exception):  # Only some ways to download keep the listing.
            return [file.path for file in get_cached_repo_tree(repository, revision=revision)]
    return names.files_in(folder)


def _files_on_hub(name: str) -> list[str]:
    place, tag = split_tag(name)
    repository, revision = split_revision(place)
    with explaining_hub_errors(place):
        return names.choose(place, tag, list_repo_files(repository, revision=revision))


def _open_local(name: str, files: list[str]) -> GgufModel:
    try:
        return _open_supported(name, files, lambda file: Path(file).open("rb"))
    except FileNotFoundError as error:
        hint = ", a part of the model" if len(files) > 1 else " (name one on the hub as org/repo:file.gguf)"
        raise StartupError(f"there is no file {error.filename}{hint}") from error
    except OSError as error:
        raise StartupError(f"cannot read {name}: {first_line(error)}") from error


def _open_remote(name: str, files: list[str]) -> GgufModel | None:
    """Reads the headers on the hub. If that fails, only the tag can speak against the download."""
    place, tag = split_tag(name)
    repository, revision = split_revision(place)
    root = f"{repository}@{quote(revision, safe='')}" if revision else repository
    try:
        paths = [f"{root}/{file}" for file in files]
        return _open_supported(name, paths, lambda path: HfFileSystem().open(path, "rb", cache_type="none"))
    except StartupError:
        raise
    except Exception as error:  # A mirror may not serve ranges. The download explains any other cause.
        logger.debug("cannot read the header of %s on the hub: %s", name, first_line(error))
    if _REFUSED_TAG.search(tag):
        raise StartupError(f"{name} is of the type {tag}; supported are {SUPPORTED_TYPES} and their mixtures")
    return None


def _open_supported(name: str, files: list[str], open_file: Callable[[str], BinaryIO]) -> GgufModel:
    model = GgufModel(name, files, open_file)
    read_settings(model)
    read_splitting(model)
    return model
