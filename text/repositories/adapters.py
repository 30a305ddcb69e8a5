"""From the name of a LoRA adapter in PEFT's format to a folder that holds its files."""

from contextlib import suppress
from pathlib import Path

from huggingface_hub import snapshot_download
from huggingface_hub.errors import LocalEntryNotFoundError

from foredraft.decoding.errors import StartupError
from foredraft.text.repositories.errors import explaining_hub_errors
from foredraft.text.repositories.names import is_folder, local_path, split_revision

CONFIG, WEIGHTS, TEMPLATE = "adapter_config.json", "adapter_model.safetensors", "chat_template.jinja"


def fetch_adapter(name: str) -> Path:
    """The folder with the adapter's config and weights. A complete cache needs no network."""
    folder = local_path(name) if is_folder(name) else _snapshot(name)
    if not (folder / CONFIG).is_file():
        raise StartupError(f"adapter {name!r} has no {CONFIG}: name the folder that PEFT's save_pretrained wrote")
    if not (folder / WEIGHTS).is_file():
        raise StartupError(f"adapter {name!r} has no {WEIGHTS}: .bin files are not read, so save it again with PEFT")
    return folder


def _snapshot(name: str) -> Path:
    (repository, revision), files = split_revision(name), [CONFIG, WEIGHTS, TEMPLATE]
    with explaining_hub_errors(name, "adapter"):
        with suppress(LocalEntryNotFoundError):
            cached = Path(snapshot_download(repository, revision=revision, allow_patterns=files, local_files_only=True))
            if (cached / CONFIG).is_file() and (cached / WEIGHTS).is_file():
                return cached
        return Path(snapshot_download(repository, revision=revision, allow_patterns=files))
