"""From a model's name to a folder that holds its files. For a model of a family it imports no torch."""

import glob
import logging
from contextlib import suppress
from functools import partial
from importlib.util import find_spec
from pathlib import Path

from huggingface_hub import snapshot_download
from huggingface_hub.errors import LocalEntryNotFoundError

from foredraft.decoding.errors import StartupError
from foredraft.text.configs import generic, mtp, supported
from foredraft.text.configs.drafters import MTP_DRAFTER, Kind, check_drafter, kind_in
from foredraft.text.configs.lora import LoraSettings
from foredraft.text.gguf.config import read_settings
from foredraft.text.gguf.sources import fetch_gguf, peek_gguf, pending_gguf_download, refuse_untagged
from foredraft.text.repositories import adapters
from foredraft.text.repositories.errors import explaining_hub_errors
from foredraft.text.repositories.folders import (
    SINGLE_FILE,
    WEIGHT_INDEX,
    first_missing,
    pickled_files,
    read_json,
    shard_files,
    tensor_names,
    weight_files,
)
from foredraft.text.repositories.names import (
    is_folder,
    is_gguf,
    local_path,
    split_adapter,
    split_revision,
    with_adapter,
)
from foredraft.text.repositories.sizes import Download, measure_download

_DESCRIPTION = [
    "config.json",
    adapters.CONFIG,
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
_WEIGHTS = [SINGLE_FILE, "model-*.safetensors", "model.safetensors-*.safetensors", WEIGHT_INDEX]

logger = logging.getLogger(__name__)


def fetch(name: str, *, weights: bool) -> Path:
    """The folder `name` itself, or a snapshot of the hub's model of that name. A complete cache needs no network.

    Weights are downloaded only for a model whose config can be served. A GGUF model has no folder: see `fetch_gguf`.
    For a name with an adapter, this is the base model's folder.
    """
    name, _ = split_adapter(name)
    if not weights:
        return _locate(name, weights=False)
    _fetch_supported(name)
    folder = _locate(name, weights=True)
    _refuse_two_copies(name, folder)
    return folder


def fetch_pair(target: str, drafter: str | None, options: supported.Settings | None = None) -> None:
    """Fetches a server's models. Whatever their small files rule out is refused before either's weights come.

    That includes the server's `options` that the target cannot honour.
    """
    target, adapter = split_adapter(target)
    if drafter == MTP_DRAFTER:
        _fetch_with_mtp_head(target, adapter, options)
        return
    if drafter and split_adapter(drafter)[1] is not None:
        raise StartupError(f"the drafter {drafter} has an adapter, and only the target takes one")
    if adapter is not None:
        check_adapter(target, adapter)
        if not (options or {}).get("chat_template"):
            _warn_of_other_template(fetch(target, weights=False), adapters.fetch_adapter(adapter))
    for name in filter(None, (target, drafter)):
        if is_gguf(name):
            peek_gguf(name)
            continue
        folder = _fetch_supported(name)
        if (kind := kind_of(name)) is Kind.MODEL:
            check_tokenizer_files(name, folder)
        elif name == target:
            raise StartupError(f"{name} is {kind.value}: give it as the drafter of the model that it was made for")
    if not is_gguf(target):
        settings = read_json(fetch(target, weights=False) / "config.json")
        if drafter and kind_of(drafter).reads_features:
            supported.check_tappable(target, settings)
        if not supported.has_family(settings):
            generic.check_server_options(target, options or {})
    for name in filter(None, (drafter, target)):  # The smaller first, in case it has no weights that can be read.
        if is_gguf(name):
            fetch_gguf(name)
        else:
            fetch(name, weights=True)


def _fetch_with_mtp_head(base: str, adapter: str | None, options: supported.Settings | None) -> None:
    """Fetches a target that is to draft with its own head. Only a safetensors file must come before that is known."""
    if not is_gguf(base):
        mtp.require_family(base, read_json(_fetch_supported(base) / "config.json"))
    elif peeked := peek_gguf(base):
        mtp.require_head(base, read_settings(peeked), peeked.tensors)
    fetch_pair(with_adapter(base, adapter), None, options)
    if not is_gguf(base):
        folder = fetch(base, weights=True)
        mtp.require_head(base, read_json(folder / "config.json"), tensor_names(folder))


def pending_download(name: str) -> Download:
    """How large the model's weights are, unless they are on this machine. Then the hub is not asked."""
    name, _ = split_adapter(name)
    if name == MTP_DRAFTER:
        return Download()
    if is_gguf(name):
        return pending_gguf_download(name)
    folder = _fetch_supported(name)
    is_at_hand = is_folder(name) or not first_missing(folder, weights=True)
    return Download() if is_at_hand else measure_download(name, _WEIGHTS)


def stored_bits(name: str) -> int | None:
    """The bits of each weight in the model's files, or None if they are quantised. With no stated type, 32."""
    if is_gguf(split_adapter(name)[0]):
        return None
    settings = read_json(fetch(name, weights=False) / "config.json")
    if settings.get("quantization_config"):
        return None
    return 16 if (settings.get("dtype") or settings.get("torch_dtype")) in ("bfloat16", "float16") else 32


def check_adapter(base: str, adapter: str) -> None:
    """Fetches an adapter, and refuses one that its config or its base model's format rules out."""
    if is_gguf(base) or read_json(fetch(base, weights=False) / "config.json").get("quantization_config"):
        cure = "give it with the unquantised safetensors model, and set quantization to round the sum"
        raise StartupError(f"an adapter cannot be applied to {base}, which is quantised or GGUF: {cure}")
    LoraSettings(adapter, read_json(adapters.fetch_adapter(adapter) / adapters.CONFIG))


def check_tokenizer_files(name: str, folder: Path) -> None:
    """Refuses a folder from which no tokenizer can be built. Given no files, transformers makes up an empty one."""
    if (folder / "tokenizer.json").is_file() or (folder / "vocab.json").is_file():
        return
    if not (folder / "tokenizer.model").is_file():
        refuse_untagged(name, folder)
        raise StartupError(f"model {name!r} has no tokenizer.json")
    if not (find_spec("sentencepiece") or find_spec("tiktoken")):  # transformers converts it with one of these.
        raise StartupError(f"model {name!r} has no tokenizer.json: to read tokenizer.model, pip install sentencepiece")


def kind_of(name: str) -> Kind:
    """What kind of drafter a model is."""
    if name == MTP_DRAFTER:
        return Kind.MTP
    return Kind.MODEL if is_gguf(name) else kind_in(name, read_json(fetch(name, weights=False) / "config.json"))


def _warn_of_other_template(base: Path, adapter: Path) -> None:
    """An adapter that was trained with another chat template answers badly under the base model's."""
    own, file = _template_in(adapter)
    if own and own != _template_in(base)[0]:
        logger.warning("warning: chats use the target's template; for the adapter's, set chat_template to %s", file)


def _template_in(folder: Path) -> tuple[object, Path]:
    """The folder's chat template if it has one, and the file that would hold it."""
    if (file := folder / adapters.TEMPLATE).is_file():
        return file.read_text(errors="replace"), file
    return read_json(file := folder / "tokenizer_config.json").get("chat_template"), file


def _fetch_supported(name: str) -> Path:
    """The folder with a model's small files, if they describe one that can be served."""
    folder = _locate(name, weights=False)
    settings = read_json(folder / "config.json")
    try:
        if (kind := kind_in(name, settings)) is Kind.MODEL:
            supported.check_model(name, settings)
        else:
            check_drafter(name, kind, settings)
    except TypeError as error:
        raise StartupError(f"{name} has a setting of the wrong type in config.json: {error}") from error
    if (named := settings.get("transformers_weights")) not in (None, SINGLE_FILE, WEIGHT_INDEX):
        cure = f"rename it to {SINGLE_FILE} or {WEIGHT_INDEX}, and remove that setting"
        raise StartupError(f"{name} sets transformers_weights to {named!r}, which is not read: {cure}")
    return folder


def _refuse_two_copies(name: str, folder: Path) -> None:
    """Refuses a single file beside shards. Either may be a leftover, and nothing says which."""
    single, shards = folder / SINGLE_FILE, shard_files(folder)
    if single.is_file() and single not in shards and any(shard.is_file() for shard in shards):
        both = f"both {SINGLE_FILE} and the shards of {WEIGHT_INDEX}"
        raise StartupError(f"model {name!r} has {both}: serve a folder with only the one that you mean")


def _locate(name: str, weights: bool) -> Path:
    """The folder, with all that it must hold."""
    folder = local_path(name) if is_folder(name) else _snapshot(name, weights)
    if (folder / adapters.CONFIG).is_file():
        raise _adapter_refusal(name, folder)
    if missing := first_missing(folder, weights):
        refuse_untagged(name, folder)
        raise StartupError(f"model {name!r} has no {missing}")
    return folder


def _adapter_refusal(name: str, folder: Path) -> StartupError:
    """For an adapter that is named as a model. Nothing says whether weights beside it have had it merged in."""
    found = f"model {name!r} has an {adapters.CONFIG}"
    if (folder / "config.json").is_file() and weight_files(folder):
        cure = "move the adapter's files to a folder of their own, and give that as lora if it is to be applied"
        return StartupError(f"{found} beside its weights: {cure}")
    base = read_json(folder / adapters.CONFIG).get("base_model_name_or_path")
    return StartupError(f"{found}: give it as lora, and its base model{f' {base!r}' if base else ''} as the target")


def _snapshot(name: str, weights: bool) -> Path:
    patterns = _DESCRIPTION + _WEIGHTS if weights else _DESCRIPTION
    repository, revision = split_revision(name)
    download = partial(snapshot_download, repository, revision=revision, allow_patterns=patterns)
    with explaining_hub_errors(name):
        with suppress(LocalEntryNotFoundError):
            cached = Path(download(local_files_only=True))
            # The hub's client vouches for a snapshot only if it kept the listing, which other tools do not write.
            if _is_complete(name, cached, weights):
                return cached
        folder = Path(download())
        if weights:  # No pattern covers every name in an index, such as that of an MTP head's file.
            wanted = shard_files(folder) or ([] if (folder / SINGLE_FILE).is_file() else pickled_files(folder))
            if absent := [str(file.relative_to(folder)) for file in wanted if not file.is_file()]:
                download(allow_patterns=list(map(glob.escape, absent)))
        return folder


def _is_complete(name: str, folder: Path, weights: bool) -> bool:
    """Whether a snapshot has all that is needed. Only a language model needs a tokenizer."""
    if first_missing(folder, weights):
        return False
    return any(folder.glob("tokenizer*")) or kind_in(name, read_json(folder / "config.json")) is not Kind.MODEL
