"""The names of GGUF models: a file, or a tag that picks one model of a repository or a folder."""

import re
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

from foredraft.decoding.errors import StartupError
from foredraft.text.repositories.names import local_path, split_adapter, split_revision, with_adapter

_USUAL_TAG = re.compile(r"(?<![a-z0-9])(?:(?:UD-)?[IT]?Q\d\w*|B?FP?16|FP?32|[MN][XV]FP4\w*)$", re.IGNORECASE)
_PART = re.compile(r"-\d{5}-of-(\d{5})(\.gguf)$", re.IGNORECASE)
_PART_OF_A_MODEL = re.compile(r"mmproj|^mtp-", re.IGNORECASE)


def is_gguf(name: str) -> bool:
    """Whether the name is of a GGUF file, or has a tag. No name on the hub has a colon."""
    name, _ = split_adapter(name)
    return (name.lower().endswith(".gguf") or bool(split_tag(name)[1])) and not local_path(name).is_dir()


def split_tag(name: str) -> tuple[str, str]:
    """The repository or folder and the tag, or the whole name and no tag."""
    place, _, tag = name.rpartition(":")
    has_tag = place and tag and "://" not in name and not local_path(name).exists()
    return (place, tag) if has_tag else (name, "")


def absolute(name: str) -> str:
    """A name for the same model from any working folder. A name on the hub is that already."""
    base, adapter = split_adapter(name)
    if adapter:
        return with_adapter(absolute(base), absolute(adapter))
    return str(Path(name).absolute()) if is_local(name) else name


def is_local(name: str) -> bool:
    """Whether the name is of a folder or a GGUF model on this machine."""
    place = Path(split_tag(name)[0])
    return place.is_dir() or (is_gguf(name) and place.is_file())


def with_revision(name: str, revision: str | None) -> str:
    """The name of a model on the hub, at that revision."""
    if revision is None:
        return name
    repository, tag = split_tag(name)
    return f"{repository}@{revision}:{tag}" if tag else f"{repository}@{revision}"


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


def at_revision(name: str, revision: str | None) -> str:
    """The same as `with_revision`, in place of any revision that the name has."""
    if not revision:
        return name
    place, tag = split_tag(name)
    return with_revision(split_revision(place)[0] + (f":{tag}" if tag else ""), revision)
