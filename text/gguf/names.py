"""The names of GGUF files, and the tags that pick one model among those of a repository or a folder."""

import re
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

from foredraft.decoding.errors import StartupError

_USUAL_TAG = re.compile(r"(?<![a-z0-9])(?:(?:UD-)?[IT]?Q\d\w*|B?FP?16|FP?32|[MN][XV]FP4\w*)$", re.IGNORECASE)
_PART = re.compile(r"-\d{5}-of-(\d{5})(\.gguf)$", re.IGNORECASE)
_PART_OF_A_MODEL = re.compile(r"mmproj|^mtp-", re.IGNORECASE)


def parts_of(file: str) -> list[str]:
    """All the files of the model that `file` belongs to, in order."""
    if not (part := _PART.search(file)) or not (count := int(part[1])):
        return [file]
    return [f"{file[: part.start()]}-{number:05}-of-{part[1]}{part[2]}" for number in range(1, count + 1)]


def stem_of(file: str) -> str:
    """The file's name without its suffix and the number of its part."""
    return _PART.sub(r"\2", file)[: -len(".gguf")]


def files_in(folder: Path) -> list[str]:
    """The files of a folder, and those up to two folders down."""
    found = (path for pattern in ("*", "*/*", "*/*/*") for path in folder.glob(f"{pattern}.[gG][gG][uU][fF]"))
    return [path.relative_to(folder).as_posix() for path in found if path.is_file()]


def models_among(files: Iterable[str]) -> list[str]:
    """The first file of each model. Others hold only a part of one: what reads images, or the layers that draft."""
    kept = (file for file in files if file.lower().endswith(".gguf"))
    return sorted({parts_of(file)[0] for file in kept if not _PART_OF_A_MODEL.search(PurePosixPath(file).name)})


def matching(tag: str, models: list[str]) -> list[str]:
    """The model whose file is `tag`, or else those with it as a word of their path: Q4_K is not in Q4_K_M."""
    word = re.compile(rf"(?<![a-z0-9]){re.escape(tag)}(?![a-z0-9_])", re.IGNORECASE)
    named = [model for model in models if tag.lower() in (stem_of(model).lower(), *map(str.lower, parts_of(model)))]
    return named or [model for model in models if word.search(model)]


def choose(place: str, tag: str, files: Iterable[str]) -> list[str]:
    """The files of the one model that `tag` picks among the `files` of a repository or a folder."""
    if not (models := models_among(files)):
        raise StartupError(f"{place} has no GGUF model: name it without ':{tag}'")
    if not (found := matching(tag, models)):
        raise StartupError(f"{place} has no GGUF model with the tag {tag!r}; it has {', '.join(tags_of(models))}")
    if len(found) > 1:
        raise StartupError(f"{place} has several models with the tag {tag!r}: in its place put {' or '.join(found)}")
    return parts_of(found[0])


def tags_of(models: list[str]) -> list[str]:
    """For each model a tag that picks it alone: its type, or else its file."""
    usual = [found[0] if (found := _USUAL_TAG.search(stem_of(model))) else model for model in models]
    return [tag if matching(tag, models) == [model] else model for tag, model in zip(usual, models, strict=True)]
