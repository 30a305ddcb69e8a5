"""The files in a model's folder: its settings, and which hold its weights."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from foredraft.decoding.errors import StartupError, first_line
from foredraft.text.configs.drafters import Kind, kind_in
from foredraft.text.json_values import levels

SINGLE_FILE = "model.safetensors"
WEIGHT_INDEX = "model.safetensors.index.json"
_PICKLED = "pytorch_model.bin"  # EAGLE-3's authors publish only this.
_DEEPEST_SETTINGS = 64  # transformers copies a config by recursion.


def read_json(path: Path) -> dict[str, Any]:
    """One of a model's settings files, or nothing if it has none."""
    too_deep = StartupError(f"cannot read {path}: it is nested more than {_DEEPEST_SETTINGS} levels deep")
    try:
        settings = json.loads(path.read_bytes())
    except FileNotFoundError:
        return {}
    except (OSError, ValueError) as error:
        raise StartupError(f"cannot read {path}: {first_line(error)}") from error
    except RecursionError:
        raise too_deep from None
    if not isinstance(settings, dict):
        raise StartupError(f"cannot read {path}: it is not a JSON object")
    if sum(1 for _ in levels([settings])) > _DEEPEST_SETTINGS:
        raise too_deep
    return settings


def weight_files(folder: Path) -> list[Path]:
    """The files of weights that a model's folder should hold, in a fixed order."""
    if (folder / SINGLE_FILE).is_file():
        return [folder / SINGLE_FILE]
    return shard_files(folder) or [file for file in pickled_files(folder) if file.is_file()]


def files_with_mtp(folder: Path) -> list[Path]:
    """`weight_files`, and any that the index names beside a single one. Quantisers put an MTP head in such a file."""
    return sorted({*weight_files(folder), *(shard for shard in shard_files(folder) if shard.is_file())})


def tensor_names(folder: Path) -> list[str]:
    """The names in the headers of `files_with_mtp`."""
    names: list[str] = []
    for path in files_with_mtp(folder):
        with reading_weights(path), safe_open(path, "numpy") as file:
            names += file.keys()
    return names


@contextmanager
def reading_weights(path: Path) -> Iterator[None]:
    """Turns a failure to read this safetensors file into one line that names it and the cure."""
    try:
        yield
    except OSError as error:
        raise StartupError(f"cannot read {path}: {first_line(error)}") from error
    except SafetensorError as error:
        cure = "delete it and download or copy it again"
        raise StartupError(f"{path} is truncated or damaged ({first_line(error)}): {cure}") from error


def shard_files(folder: Path) -> list[Path]:
    """The files that the index names, if there is one."""
    places = read_json(folder / WEIGHT_INDEX).get("weight_map", {})
    if not isinstance(places, dict) or not all(isinstance(file, str) for file in places.values()):
        raise StartupError(f"cannot read {folder / WEIGHT_INDEX}: its weight_map does not map tensors to files")
    files = sorted(set(places.values()))
    for file in files:
        is_name = file.isprintable() and 0 < len(file.encode()) <= 255
        if not is_name or file.startswith("/") or ".." in file.split("/"):
            raise StartupError(f"cannot read {folder / WEIGHT_INDEX}: {file!r} is no name of a file in that folder")
    return [folder / file for file in files]


def pickled_files(folder: Path) -> list[Path]:
    """The file that may stand in for safetensors, if the model is an EAGLE-3 head."""
    is_eagle3 = kind_in(str(folder), read_json(folder / "config.json")) is Kind.EAGLE3
    return [folder / _PICKLED] if is_eagle3 else []


def first_missing(folder: Path, weights: bool) -> str | None:
    """The first thing that the folder lacks, as the end of a sentence."""
    if not (folder / "config.json").is_file():
        return "config.json"
    if not weights:
        return None
    if not (files := weight_files(folder)):
        return "safetensors weights: .bin files are not read, but transformers' save_pretrained converts them"
    return next((path.name for path in files if not path.is_file()), None)
