"""Finding a GGUF model, and refusing one that is damaged or not supported."""

import io
import re
import shutil
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import unquote

import gguf
import numpy as np
import pytest
from huggingface_hub import constants
from huggingface_hub.utils import filter_repo_objects

from foredraft.decoding.errors import StartupError
from foredraft.text import hub
from foredraft.text.gguf import names, sources
from foredraft.text.gguf.config import read_settings
from foredraft.text.gguf.header import TENSOR_TYPES
from foredraft.text.gguf.model import GgufModel
from foredraft.text.repositories.names import absolute, at_revision
from foredraft.text.tokenizer import Tokenizer
from support.gguf_files import Type, write

Q2_K = {"output.weight": (np.zeros((4, 84), np.uint8), Type.Q2_K)}


def test_the_sizes_of_blocks_are_the_librarys():
    for number, (name, *sizes) in TENSOR_TYPES.items():
        assert (Type(number).name, gguf.GGML_QUANT_SIZES[Type(number)]) == (name, tuple(sizes))


@pytest.mark.parametrize(
    ("changes", "told"),
    [
        ({"tensors": Q2_K}, "stores output.weight as Q2_K; supported are F32"),
        ({"keys": {"general.architecture": "mamba"}}, "architecture 'mamba'; .*llama"),
        ({"keys": {"general.type": "adapter"}}, "'adapter', and not a model"),
        ({"keys": {"general.type": "mmproj"}}, "an mmproj file"),
        ({"keys": {"general.architecture": "clip"}}, "an mmproj file"),
        ({"keys": {"prism.hadamard.version": 1}}, "prism.hadamard.version"),
        ({"tensors": {"blk.1.attn_qkv.weight": np.ones((128, 64), np.float32)}}, "--fuse-qkv"),
        ({"keys": {"tokenizer.ggml.suppress_tokens": [5]}}, "suppress_tokens"),
        ({"keys": {".expert_shared_count": 8}}, "'llama.expert_shared_count' to 8"),
        ({"keys": {".attention.causal": False}}, "attention.causal"),
        ({"keys": {".attention.head_count_kv": [2, 0]}}, "head_count_kv"),
        ({"keys": {".rope.dimension_count": 8}}, "dimension_count"),
        ({"keys": {".rope.scaling.type": "novel"}}, "'novel'"),
        ({"keys": {".block_count": None}}, "lacks the key llama.block_count"),
        ({"keys": {".rope.freq_base": "high"}}, "freq_base is not of the type float"),
        ({"keys": {"tokenizer.ggml.pre": "novel"}}, "pre to 'novel'; supported are .*qwen2"),
        ({"keys": {"tokenizer.ggml.pre": None}}, "convert it again"),
        ({"keys": {"tokenizer.ggml.model": "t5"}}, "tokenizer of the type 't5'"),
        ({"keys": {"tokenizer.ggml.normalizer.lowercase": True}}, "lowercase"),
        ({"endianess": gguf.GGUFEndian.BIG}, "big-endian"),
    ],
)
def test_what_cannot_be_served_is_refused_by_name(tmp_path, changes, told):
    with pytest.raises(StartupError, match=told):
        hub.fetch_pair(write(tmp_path / "m.gguf", **changes), None)


def test_a_cut_anywhere_is_one_line_and_so_is_any_damage_that_is_noticed(tmp_path):
    name = write(tmp_path / "m.gguf")
    whole, header_end = Path(name).read_bytes(), min(t.start for t in sources.fetch_gguf(name).tensors.values())

    def complaint(data):
        try:
            read_settings(GgufModel("m", ["m"], lambda _: io.BytesIO(data)))
        except StartupError as error:
            assert "\n" not in str(error) and len(str(error)) < 300
            return str(error)
        return ""

    others = {b"": "empty", b"version https://git-lfs": "LFS", b"\n<!DOCTYPE html>": "web page", b"ggjt": "letters"}
    for data, told in others.items():
        assert "not a GGUF file" in complaint(data) and told in complaint(data)
    count = whole.index(b"token_type") + len(b"token_type") + 8  # After the types of the list and of its items.
    assert "has 8,388,608 items" in complaint(whole[:count] + (2**23).to_bytes(8, "little") + whole[count + 8 :])
    for length in [*range(4, header_end, 97), header_end, len(whole) - 1]:
        assert "truncated" in complaint(whole[:length])
    places = [*range(4, 500, 3), *range(header_end - 1200, header_end, 5)]
    noticed = [complaint(whole[:place] + bytes([whole[place] ^ 0x44]) + whole[place + 1 :]) for place in places]
    assert sum(map(bool, noticed)) > len(places) / 2


def test_a_missing_or_renamed_part_is_named(tmp_path):
    write(tmp_path / "m.gguf", split_max_tensors=12)
    first, second = sorted(tmp_path.iterdir())
    second.unlink()
    with pytest.raises(StartupError, match=f"no file {second}, a part"):
        hub.fetch_pair(str(first), None)
    with pytest.raises(StartupError, match="must keep their names"):
        hub.fetch_pair(str(first.rename(tmp_path / "m.gguf")), None)


PARTS = ["Q8_0/m-Q8_0-00001-of-00002.gguf", "Q8_0/m-Q8_0-00002-of-00002.gguf"]
LISTING = [
    *("README.md", "m-Q4_K_M.gguf", "m.q4_k.gguf", "m-BF16.gguf", "m-f16.gguf", "mmproj-F16.gguf", *PARTS),
    *("m-UD-Q6_K.gguf", "m-Q6_K.gguf", "mtp-m-Q4_K_M.gguf"),
]


@pytest.mark.parametrize(
    ("tag", "files"),
    [
        ("q4_k_m", ["m-Q4_K_M.gguf"]),
        ("Q4_K", ["m.q4_k.gguf"]),
        ("F16", ["m-f16.gguf"]),
        ("Q8_0", PARTS),
        (PARTS[1], PARTS),
        ("UD-Q6_K", ["m-UD-Q6_K.gguf"]),
        ("m-Q6_K.gguf", ["m-Q6_K.gguf"]),
    ],
)
def test_a_tag_picks_one_model(tag, files):
    assert names.choose("org/repo", tag, LISTING) == files


@pytest.mark.parametrize(
    ("tag", "told"),
    [
        ("Q5_0", "it has Q8_0, BF16, Q4_K_M, m-Q6_K.gguf, UD-Q6_K, f16, q4_k$"),
        ("Q6_K", "several .* m-Q6_K.gguf or m-UD-Q6_K.gguf$"),
    ],
)
def test_an_absent_or_ambiguous_tag_lists_what_there_is(tag, told):
    with pytest.raises(StartupError, match=told):
        names.choose("org/repo", tag, LISTING)


@pytest.fixture
def remote(monkeypatch, tmp_path):
    """The repository org/repo, with the files in `remote.folder`. The real client reads the cache."""
    remote = SimpleNamespace(folder=tmp_path / "org/repo", downloaded=[], is_up=True, serves_ranges=True)
    cached, read_cache = tmp_path / "cache/models--org--repo", sources.snapshot_download

    remote.revisions = set()  # That were asked for.

    def listing(repository, revision=None):
        assert repository == "org/repo"
        remote.revisions.add(revision)
        if not remote.is_up:
            raise OSError("no route")
        return [str(path.relative_to(remote.folder)) for path in remote.folder.rglob("*.gguf")]

    def download(repository, allow_patterns, revision=None, local_files_only=False):
        if not local_files_only:
            for file in filter_repo_objects(listing(repository, revision), allow_patterns=allow_patterns):
                for path in (
                    (copy := cached / "snapshots" / ("a" * 40) / file),
                    (ref := cached / "refs" / (revision or "main")),
                ):
                    path.parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(remote.folder / file, copy)
                ref.write_text("a" * 40)
                remote.downloaded.append(file)
        return read_cache(repository, revision=revision, allow_patterns=allow_patterns, local_files_only=True)

    def open_remote(path, mode, **_):
        if not remote.serves_ranges:
            raise OSError("no ranges")
        pinned = re.search("@([^/]+)", path)
        remote.revisions.add(pinned and unquote(pinned[1]))
        return (tmp_path / re.sub("@[^/]+", "", path)).open(mode)

    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(sources, "list_repo_files", listing)
    monkeypatch.setattr(sources, "snapshot_download", download)
    monkeypatch.setattr(sources, "HfFileSystem", lambda: SimpleNamespace(open=open_remote))
    return remote


@pytest.mark.parametrize("serves_ranges", [True, False])
def test_only_the_tags_files_are_downloaded_and_then_no_network_is_needed(remote, serves_ranges):
    remote.serves_ranges = serves_ranges
    write(remote.folder / "Q8_0/m-Q8_0.gguf", split_max_tensors=12)
    write(remote.folder / "m-F16.gguf")
    Tokenizer.load("org/repo:q8_0")
    assert bool(remote.downloaded) != serves_ranges
    hub.fetch_pair("org/repo:q8_0", None)
    assert sorted(remote.downloaded) == PARTS
    remote.is_up = False
    files = sources.fetch_gguf("org/repo:Q8_0").files
    assert hub.kind_of("org/repo:Q8_0").name == "MODEL"
    Path(files[1]).unlink()
    for name in ("org/repo:Q8_0", "org/repo:F16"):
        with pytest.raises(StartupError, match=r"cannot be downloaded: no route$"):
            sources.fetch_gguf(name)


def test_every_call_to_the_hub_is_for_the_revision(remote):
    write(remote.folder / "m-F16.gguf")
    name = at_revision("org/repo:F16", "team/v2")
    Tokenizer.load(name)
    hub.fetch_pair(name, None)
    assert (remote.downloaded, remote.revisions) == (["m-F16.gguf"], {"team/v2"})
    remote.is_up = False
    assert sources.fetch_gguf(name).files
    with pytest.raises(StartupError, match="no route"):
        sources.fetch_gguf("org/repo:F16")


@pytest.mark.parametrize("serves_ranges", [True, False])
def test_a_type_is_refused_before_either_model_is_downloaded(remote, serves_ranges):
    remote.serves_ranges = serves_ranges
    write(remote.folder / "m-Q2_K.gguf", tensors=Q2_K)
    write(remote.folder / "m-F32.gguf")
    for pair in ("org/repo:Q2_K", "org/repo:F32"), ("org/repo:F32", "org/repo:Q2_K"):
        with pytest.raises(StartupError, match="Q2_K; supported are"):
            hub.fetch_pair(*pair)
    assert not remote.downloaded


@pytest.mark.parametrize("has_config", [False, True])
def test_a_folder_with_no_tag_is_told_what_to_type(tmp_path, has_config):
    file = write(tmp_path / "m-Q4_K_M.gguf")
    write(tmp_path / "m-F16.gguf")
    if has_config:
        (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    with pytest.raises(StartupError, match=f"as in {tmp_path}:Q4_K_M; it has F16, Q4_K_M$"):
        hub.fetch_pair(str(tmp_path), None)
    assert sources.fetch_gguf(f"{tmp_path}:Q4_K_M").files == [file]


@pytest.mark.parametrize(
    ("name", "told"),
    [
        ("~models/m.gguf", "no file ~models/m.gguf"),
        ("~models/m:F16", "neither a folder nor a hub name"),
        ("https://huggingface.co/org/repo/resolve/main/m.gguf", "as org/repo:file.gguf"),
        ("./m.gguf:F16", "is a file: .* with no tag"),
        ("./m.gguf.part", "is a file: .* ends in .gguf"),
    ],
)
def test_a_slip_in_the_name_is_one_line(tmp_path, monkeypatch, name, told):
    monkeypatch.chdir(tmp_path)
    for file in ("m.gguf", "m.gguf.part"):
        (tmp_path / file).touch()
    with pytest.raises(StartupError, match=told):
        hub.fetch_pair(name, None)


def test_only_local_names_are_made_absolute(tmp_path, monkeypatch):
    write(tmp_path / "models/m-F16.gguf")
    (tmp_path / "gpt2").touch()
    monkeypatch.chdir(tmp_path)
    for name in ("models", "models/m-F16.gguf", "models:F16"):
        assert absolute(name) == f"{tmp_path}/{name}"
    for name in ("org/repo", "org/repo:F16", "org/repo:m.gguf", "gpt2"):
        assert absolute(name) == name
