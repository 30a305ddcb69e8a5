"""From a model's name to a folder that holds its files. Imports neither torch nor transformers."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from huggingface_hub.errors import GatedRepoError, HFValidationError, LocalEntryNotFoundError, RepositoryNotFoundError

from foredraft.decoding.errors import StartupError, first_line

_DESCRIPTION = [
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "chat_template.jinja",
    "additional_chat_templates/*.jinja",
]
_WEIGHT_INDEX = "model.safetensors.index.json"
_WEIGHTS = ["model.safetensors", "model-*.safetensors", "model.safetensors-*.safetensors", _WEIGHT_INDEX]


def fetch(name: str, *, weights: bool) -> Path:
    """The folder `name` itself, or a snapshot of the hub's model of that name. A complete cache needs no network."""
    folder = Path(name).expanduser()
    if not (name and folder.is_dir()):
        folder = _snapshot(name, weights)
    if missing := _missing(folder, weights):
        raise StartupError(f"model {name!r} has no {missing}")
    return folder


def read_json(path: Path) -> dict[str, Any]:
    """One of a model's settings files, or nothing if it has none."""
    try:
        settings = json.loads(path.read_bytes())
    except FileNotFoundError:
        return {}
    except (OSError, ValueError) as error:
        raise StartupError(f"cannot read {path}: {first_line(error)}") from error
    if not isinstance(settings, dict):
        raise StartupError(f"cannot read {path}: it is not a JSON object")
    return settings


def weight_files(folder: Path) -> list[Path]:
    """The safetensors files that a model's folder should hold, in a fixed order."""
    if (single := folder / "model.safetensors").is_file():
        return [single]
    return [folder / name for name in sorted(set(read_json(folder / _WEIGHT_INDEX).get("weight_map", {}).values()))]


def _drafts_blocks(folder: Path) -> bool:
    """Such a checkpoint has no tokenizer: it writes the ids of the target that it was trained for."""
    settings = read_json(folder / "config.json")
    named = any(str(architecture).startswith("DFlash") for architecture in settings.get("architectures") or ())
    return named or "dflash_config" in settings or "speculators_model_type" in settings


def is_block_drafter(name: str) -> bool:
    return _drafts_blocks(fetch(name, weights=False))


def _snapshot(name: str, weights: bool) -> Path:
    patterns = _DESCRIPTION + _WEIGHTS if weights else _DESCRIPTION
    try:
        with suppress(LocalEntryNotFoundError):
            cached = Path(snapshot_download(name, allow_patterns=patterns, local_files_only=True))
            # The hub's client vouches for a snapshot only if it kept the listing, which other tools do not write.
            if not _missing(cached, weights) and (any(cached.glob("tokenizer*")) or _drafts_blocks(cached)):
                return cached
        return Path(snapshot_download(name, allow_patterns=patterns))
    except HFValidationError as error:
        raise StartupError(f"model {name!r} is neither a folder nor a hub name") from error
    except GatedRepoError as error:
        raise StartupError(f"model {name!r} is gated: accept its terms on the hub and set HF_TOKEN") from error
    except RepositoryNotFoundError as error:
        raise StartupError(f"model {name!r} is neither a folder nor on the hub (if private, set HF_TOKEN)") from error
    except Exception as error:  # The client's transport errors share no base class with its own.
        cause = first_line(error.__cause__ or error)
        raise StartupError(f"model {name!r} is not in the cache and cannot be downloaded: {cause}") from error


def _missing(folder: Path, weights: bool) -> str | None:
    if not (folder / "config.json").is_file():
        return "config.json"
    if not weights:
        return None
    if not (files := weight_files(folder)):
        return "safetensors weights"
    return next((path.name for path in files if not path.is_file()), None)
