"""What a model's name says: where the model is, its revision on the hub, its GGUF tag, and an adapter to apply.

One string names all that decides the weights, so every process that is given it loads the same ones:
`org/model@revision`, `org/repo@revision:Q4_K_M`, and either of them or a folder followed by `+lora=ADAPTER`.
"""

# `Path`'s own methods raise on a name that is too long for a file, and on a slip such as ~models/m.gguf.
# ruff: noqa: PTH110, PTH111, PTH112, PTH113

import os
import re
from pathlib import Path

_ADAPTER_MARK = "+lora="
_PINNED = re.compile(r"([\w.-]+(?:/[\w.-]+)?)@(.+)")


def local_path(name: str) -> Path:
    """The path that a name may be."""
    return Path(os.path.expanduser(name))


def is_on_disk(name: str) -> bool:
    return os.path.exists(local_path(name))


def is_folder(name: str) -> bool:
    return bool(name) and os.path.isdir(local_path(name))


def is_file(name: str) -> bool:
    return os.path.isfile(local_path(name))


def is_gguf(name: str) -> bool:
    """Whether the name is of a GGUF file, or has a tag. No name on the hub has a colon."""
    name, _ = split_adapter(name)
    return (name.lower().endswith(".gguf") or bool(split_tag(name)[1])) and not is_folder(name)


def is_local(name: str) -> bool:
    """Whether the name, with no ~ expanded, is of a folder or a GGUF model on this machine."""
    place = Path(split_tag(name)[0])
    return os.path.isdir(place) or (is_gguf(name) and os.path.isfile(place))


def absolute(name: str) -> str:
    """A name for the same model from any working folder. A name on the hub is that already."""
    base, adapter = split_adapter(name)
    if adapter:
        return with_adapter(absolute(base), absolute(adapter))
    return str(Path(name).absolute()) if is_local(name) else name


def split_adapter(name: str) -> tuple[str, str | None]:
    """The base model's name, and the adapter's if there is one."""
    base, mark, adapter = name.partition(_ADAPTER_MARK)
    return (base, adapter) if mark and not is_on_disk(name) else (name, None)


def with_adapter(base: str, adapter: str | None) -> str:
    return base if adapter is None else f"{base}{_ADAPTER_MARK}{adapter}"


def split_tag(name: str) -> tuple[str, str]:
    """The repository or folder and the tag, or the whole name and no tag."""
    place, _, tag = name.rpartition(":")
    has_tag = place and tag and "://" not in name and not is_on_disk(name)
    return (place, tag) if has_tag else (name, "")


def split_revision(place: str) -> tuple[str, str | None]:
    """The repository and its revision, if one is named. No name on the hub has an @."""
    pinned = _PINNED.fullmatch(place)
    return (pinned[1], pinned[2]) if pinned and not is_on_disk(place) else (place, None)


def at_revision(name: str, revision: str | None) -> str:
    """The name of a model on the hub at that revision, in place of any that it has. With none, it stays as it is."""
    if not revision:
        return name
    place, tag = split_tag(name)
    pinned = f"{split_revision(place)[0]}@{revision}"
    return f"{pinned}:{tag}" if tag else pinned
