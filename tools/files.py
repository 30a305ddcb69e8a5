"""Reading and writing the files that users name."""

import contextlib
import json
import os
from collections.abc import Iterator, Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from foredraft import __version__
from foredraft.cluster.text_files import decode as decode
from foredraft.cluster.text_files import read_text as read_text
from foredraft.decoding.errors import ForedraftError
from foredraft.tools.usage import UsageError, flag


def numbered_lines(text: str) -> list[tuple[int, str]]:
    """The lines that are not blank. Files that were joined have a byte-order mark where each began."""
    lines = enumerate(text.split("\n"), start=1)  # `splitlines` also splits at characters that a JSON string may hold.
    return [(number, stripped) for number, line in lines if (stripped := line.lstrip("\ufeff").strip())]


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ForedraftError(f"cannot write {path}: {error.strerror}") from None


def check_outputs(outputs: Mapping[str, Path | None], inputs: Mapping[str, Path | None] = {}) -> None:
    """Refuse before the run an output that could not be written. The keys are flags' names. No file is changed."""
    if plot := outputs.get("plot"):
        if plot.suffix.lower() not in (".png", ".svg"):
            raise UsageError(f"--plot must end in .png or .svg, not {plot}")
        if find_spec("matplotlib") is None:
            raise ForedraftError("--plot needs matplotlib, which the extra foredraft[plot] installs")
    taken = {os.path.realpath(path): name for name, path in inputs.items() if path}
    for name, path in outputs.items():
        if path is None:
            continue
        if (other := taken.setdefault(os.path.realpath(path), name)) != name:
            raise UsageError(f"{flag(name)} would overwrite the {other} file")
        if path.is_fifo():  # Opening it would wait for a reader, and closing it would end that reader's input.
            continue
        existed = os.path.lexists(path)
        with writing(path):
            path.open("a").close()
            if not existed:
                path.unlink()


def save_report(path: Path, kind: str, fields: Mapping[str, Any], indent: int | None = None) -> None:
    """Write a JSON report under its format's name. Keys are only ever added, which leaves its version as it is."""
    about = {"format": f"foredraft-{kind}", "version": 1, "foredraft_version": __version__}
    with writing(path):
        path.write_text(json.dumps(about | dict(fields), indent=indent) + "\n")
