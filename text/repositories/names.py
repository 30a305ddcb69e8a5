"""What a model's name says beside where the model is: its revision on the hub, and an adapter to apply.

One string names all that decides the weights, so every process that is given it loads the same ones:
`org/model@revision`, `org/repo@revision:Q4_K_M`, and either of them or a folder followed by `+lora=ADAPTER`.
"""

import os
import re
from pathlib import Path

_ADAPTER_MARK = "+lora="
_PINNED = re.compile(r"([\w.-]+(?:/[\w.-]+)?)@(.+)")


def local_path(name: str) -> Path:
    """The path that a name may be. `Path.expanduser` raises on a slip such as ~models/m.gguf."""
    return Path(os.path.expanduser(name))  # noqa: PTH111


def split_adapter(name: str) -> tuple[str, str | None]:
    """The base model's name, and the adapter's if there is one."""
    base, mark, adapter = name.partition(_ADAPTER_MARK)
    return (base, adapter) if mark and not os.path.exists(local_path(name)) else (name, None)  # noqa: PTH110


def with_adapter(base: str, adapter: str | None) -> str:
    return base if adapter is None else f"{base}{_ADAPTER_MARK}{adapter}"


def split_revision(place: str) -> tuple[str, str | None]:
    """The repository and its revision, if one is named. No name on the hub has an @."""
    pinned = _PINNED.fullmatch(place)
    return (pinned[1], pinned[2]) if pinned and not local_path(place).exists() else (place, None)
