"""What a first start says about a model's size, before it downloads the weights."""

import json
import sys
from types import SimpleNamespace

import pytest
from huggingface_hub import RepoFile, constants

from foredraft.cluster.addresses import free_ports
from foredraft.cluster.config import Config
from foredraft.cluster.launch import room
from foredraft.cluster.launch.embedded import EmbeddedServer
from foredraft.decoding.errors import StartupError
from foredraft.text import host_memory
from foredraft.text.gguf import sources
from foredraft.text.repositories import sizes

GB = 10**9
SHARDS = {"model-1.safetensors": 20 * GB, "model-2.safetensors": 20 * GB}
UNREAD = {"original/consolidated.pth": 40 * GB}
GGUF_FILES = {"m-Q4_K_M.gguf": 12 * GB, "m-Q8_0.gguf": 21 * GB}


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """16 GB of memory and no GPU. The cache has the small files of org/large, whose weights take 40 GB."""
    snapshot = tmp_path / "models--org--large/snapshots" / ("a" * 40)
    machine = SimpleNamespace(snapshot=snapshot, total=16 * GB, available=12 * GB, free_disk=100 * GB, listings=0)
    snapshot.mkdir(parents=True)
    (snapshot.parents[1] / "refs").mkdir()
    (snapshot.parents[1] / "refs/main").write_text("a" * 40)
    (snapshot / "tokenizer.json").touch()
    (snapshot / "config.json").write_text(json.dumps({"model_type": "llama", "dtype": "bfloat16"}))
    (snapshot / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {name: name for name in SHARDS}}))

    def listing(repository, revision, recursive):
        machine.listings += 1
        return [
            RepoFile(path=path, size=size, oid="", lfs={"size": size, "oid": f"digest of {path}", "pointerSize": 1})
            for path, size in (SHARDS | UNREAD | GGUF_FILES).items()
        ]

    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(sizes, "list_repo_tree", listing)
    monkeypatch.setattr(sources, "list_repo_files", lambda *_, **__: list(GGUF_FILES))
    monkeypatch.setattr(host_memory.psutil, "virtual_memory", lambda: machine)
    monkeypatch.setattr(room.shutil, "disk_usage", lambda _: SimpleNamespace(free=machine.free_disk))
    monkeypatch.setattr(host_memory, "CGROUP", tmp_path)
    monkeypatch.setattr(room, "version", lambda _: "2.13.0+cpu")
    return machine


def check(target="org/large", **settings):
    return room.check_room(Config(target=target, **settings))


def test_a_server_refuses_a_model_that_is_too_large_before_it_downloads_it(machine):
    told = r"org/large needs about 40.0 GB .* this machine has 16.0 GB, so it was not downloaded: .* int4"
    grpc_port, http_port = free_ports(2)
    config = Config(target="org/large", grpc_port=grpc_port, http_port=http_port)
    with pytest.raises(StartupError, match=told), EmbeddedServer(config):
        pass


def test_what_counts_is_the_size_as_loaded(machine):
    assert check(quantization="int4") == {"org/large": 40 * GB}
    with pytest.raises(StartupError, match=r"about 20\.0 GB"):
        check(quantization="int8")
    (machine.snapshot / "config.json").write_text(json.dumps({"model_type": "llama"}))
    assert check(quantization="int8")
    with pytest.raises(StartupError, match=r"about 20\.0 GB"):
        check(dtype="bfloat16")


def test_only_the_named_gguf_file_counts(machine):
    assert check("org/repo:Q4_K_M") == {"org/repo:Q4_K_M": 12 * GB}
    with pytest.raises(StartupError, match=r"about 21\.0 GB .* try a smaller model$"):
        check("org/repo:Q8_0")


@pytest.mark.parametrize(
    ("file", "no_limit", "stats"),
    [
        ("memory.max", "max", f"anon {2 * GB}\nfile {4 * GB}\nshmem {GB}\n"),
        ("memory/memory.limit_in_bytes", 2**63 - 4096, f"rss 0\ntotal_rss {2 * GB}\ntotal_shmem {GB}\n"),
    ],
    ids=["cgroup v2", "cgroup v1"],
)
def test_a_containers_limit_counts(machine, file, no_limit, stats):
    limit = host_memory.CGROUP / file
    limit.parent.mkdir(exist_ok=True)
    limit.with_name("memory.stat").write_text(stats)
    limit.write_text(f"{no_limit}\n")
    assert host_memory.host_memory() == (16 * GB, 12 * GB)
    limit.write_text(f"{8 * GB}\n")
    assert host_memory.host_memory() == (8 * GB, 5 * GB)
    with pytest.raises(StartupError, match=r"this machine has 8\.0 GB"):
        check(quantization="int4")


def test_the_gpus_that_the_target_takes_count(machine, monkeypatch, caplog):
    monkeypatch.setattr(room, "version", lambda _: "2.13.0")
    monkeypatch.setattr(room, "_ASK_FOR_MEBIBYTES", (sys.executable, "-c", "print(8192, 24576, 24576, sep='\\n')"))
    assert check(tensor_parallel=2)
    with pytest.raises(StartupError, match=r"would take have 25\.8 GB.* --tensor-parallel"):
        check()
    with pytest.raises(StartupError, match=r"this machine has 16\.0 GB"):
        check(device="cpu", tensor_parallel=2)
    machine.total = 64 * GB
    assert check()
    assert "it fits only with --device cpu" in caplog.text
    with pytest.raises(StartupError, match="not downloaded"):
        check(device="cuda")


def test_the_disk_must_hold_what_is_not_yet_there(machine):
    machine.free_disk = 30 * GB
    with pytest.raises(StartupError, match=r"the download takes 40\.0 GB, and .* has 30\.0 GB free"):
        check(quantization="int4")
    (machine.snapshot / "model-1.safetensors").touch()
    assert check(quantization="int4") == {"org/large": 20 * GB}
    (machine.snapshot.parents[1] / "blobs").mkdir()
    (machine.snapshot.parents[1] / "blobs/digest of model-2.safetensors").touch()  # From another revision.
    assert check(quantization="int4") == {}


def test_a_model_that_is_here_is_tried_without_asking_the_hub(machine):
    for name in SHARDS:
        (machine.snapshot / name).touch()
    assert (check(), check(str(machine.snapshot)), machine.listings) == ({}, {}, 0)
