import json
import subprocess
import sys

import httpx2
import pytest
from huggingface_hub import constants, errors
from huggingface_hub.utils import filter_repo_objects

from foredraft.decoding.errors import StartupError
from foredraft.text import hub

INDEX = json.dumps({"weight_map": {"a": "model-1.safetensors", "b": "model-2.safetensors"}})


def write(folder, files):
    folder.mkdir(parents=True, exist_ok=True)
    for name in files:
        (folder / name).write_text(INDEX if "index" in name else "{}")
    return folder


@pytest.fixture
def downloads(monkeypatch, tmp_path):
    """The real client reads an empty cache; a download is recorded, and fails as `downloads.error` says."""

    class Downloads(list):
        error = OSError("no route\nand more")

    seen, read_cache = Downloads(), hub.snapshot_download

    def download(name, allow_patterns, local_files_only=False):
        if local_files_only:
            return read_cache(name, allow_patterns=allow_patterns, local_files_only=True)
        seen.append(allow_patterns)
        raise seen.error

    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(hub, "snapshot_download", download)
    return seen


@pytest.mark.parametrize(
    ("files", "missing"),
    [
        (["model.safetensors"], "config.json"),
        (["config.json", "pytorch_model.bin"], "safetensors weights"),
        (["config.json", "model.safetensors.index.json", "model-1.safetensors"], "model-2.safetensors"),
    ],
)
def test_an_incomplete_folder_is_refused(tmp_path, files, missing):
    with pytest.raises(StartupError, match=f"has no {missing}"):
        hub.fetch(str(write(tmp_path, files)), weights=True)


def test_the_cache_is_used_alone_exactly_when_it_is_complete(downloads, tmp_path):
    repository = tmp_path / "models--some--model"
    (write(repository / "refs", []) / "main").write_text("a" * 40)
    snapshot = write(repository / "snapshots" / ("a" * 40), ["config.json", "tokenizer.json"])
    assert hub.fetch("some/model", weights=False) == snapshot
    assert not downloads
    with pytest.raises(StartupError, match=r"cannot be downloaded: no route$"):
        hub.fetch("some/model", weights=True)
    write(snapshot, ["model.safetensors"])
    assert hub.fetch("some/model", weights=True) == snapshot
    assert len(downloads) == 1


def test_only_one_copy_of_the_weights_is_downloaded(downloads):
    wanted = ["config.json", "tokenizer.json", "model-00001-of-00002.safetensors", "model.safetensors.index.json"]
    others = ["consolidated.safetensors", "onnx/config.json", "onnx/model.onnx", "original/model.safetensors", "a.py"]
    with pytest.raises(StartupError):
        hub.fetch("some/model", weights=True)
    assert list(filter_repo_objects(wanted + others, allow_patterns=downloads[0])) == wanted


@pytest.mark.parametrize(
    ("kind", "told"), [(errors.GatedRepoError, "gated"), (errors.RepositoryNotFoundError, "nor on")]
)
def test_the_hubs_refusal_is_explained(downloads, kind, told):
    downloads.error = kind("a page of text", response=httpx2.Response(401, request=httpx2.Request("GET", "/")))
    with pytest.raises(StartupError, match=told):
        hub.fetch("some/model", weights=False)


@pytest.mark.parametrize("name", ["/no/such/folder", ""])
def test_a_missing_folder_is_not_looked_for_on_the_hub(downloads, name):
    with pytest.raises(StartupError, match="neither a folder nor a hub name"):
        hub.fetch(name, weights=False)
    assert not downloads


def test_it_imports_nothing_slow():
    check = "import sys, foredraft.text.hub; sys.exit('torch' in sys.modules or 'transformers' in sys.modules)"
    subprocess.run([sys.executable, "-c", check], check=True)
