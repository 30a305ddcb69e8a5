import json
import re
import subprocess
import sys
from pathlib import Path

import httpx2
import pytest
from huggingface_hub import constants, errors
from huggingface_hub.utils import filter_repo_objects

from foredraft.decoding.errors import StartupError
from foredraft.text import hub
from foredraft.text.repositories import adapters, folders
from foredraft.text.repositories.revisions import commit_of

LLAMA = {"model_type": "llama"}
INDEX = json.dumps({"weight_map": {"a": "model-1.safetensors", "b": "model-2.safetensors"}})


def write(folder, files, **settings):
    folder.mkdir(parents=True, exist_ok=True)
    for name in files:
        (folder / name).write_text(INDEX if "index" in name else json.dumps(LLAMA | settings))
    return folder


@pytest.fixture
def downloads(monkeypatch, tmp_path):
    """The real client reads an empty cache; a download is recorded, and fails as `downloads.error` says."""

    class Downloads(list):
        error = OSError("no route\nand more")

    seen, read_cache = Downloads(), hub.snapshot_download

    def download(name, allow_patterns, revision=None, local_files_only=False):
        if local_files_only:
            return read_cache(name, revision=revision, allow_patterns=allow_patterns, local_files_only=True)
        seen.append(allow_patterns)
        seen.revision = revision
        raise seen.error

    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(hub, "snapshot_download", download)
    return seen


@pytest.mark.parametrize(
    ("files", "missing"),
    [
        (["model.safetensors"], "config.json"),
        (["config.json", "pytorch_model.bin"], "safetensors weights: .bin .* save_pretrained"),
        (["config.json", "model.safetensors.index.json", "model-1.safetensors"], "model-2.safetensors"),
    ],
)
def test_an_incomplete_folder_is_refused(tmp_path, files, missing):
    with pytest.raises(StartupError, match=f"has no {missing}"):
        hub.fetch(str(write(tmp_path, files)), weights=True)


SINGLE = ["config.json", "tokenizer.json", "model.safetensors"]
SHARDS = ["model.safetensors.index.json", "model-1.safetensors", "model-2.safetensors"]


@pytest.mark.parametrize(
    ("files", "settings", "told"),
    [
        ([*SINGLE, "adapter_config.json", "adapter_model.safetensors"], {}, "adapter_config.json beside its weights"),
        (["adapter_config.json", "adapter_model.safetensors"], {"base_model_name_or_path": "a/b"}, "as lora.*'a/b'"),
        (SINGLE + SHARDS, {}, "both model.safetensors and the shards"),
        ([*SINGLE, "tuned.safetensors"], {"transformers_weights": "tuned.safetensors"}, "'tuned.safetensors'"),
    ],
    ids=["adapter beside its base", "adapter alone", "single beside shards", "named in the config"],
)
def test_weights_that_would_be_passed_over_are_refused_by_name(tmp_path, files, settings, told):
    with pytest.raises(StartupError, match=told):
        hub.fetch(str(write(tmp_path, files, **settings)), weights=True)


def test_an_index_that_has_outlived_its_shards_is_harmless(tmp_path):
    folder = hub.fetch(str(write(tmp_path, SINGLE + SHARDS[:1])), weights=True)
    assert folders.weight_files(folder) == [tmp_path / "model.safetensors"]


def test_an_index_of_another_form_is_one_line(tmp_path):
    (write(tmp_path, ["config.json"]) / SHARDS[0]).write_text('{"weight_map": ["model-1.safetensors"]}')
    with pytest.raises(StartupError, match=r"cannot read .*index.json"):
        hub.fetch(str(tmp_path), weights=True)


def cache(root, name, files, branch="main", commit="a" * 40, **settings):
    """A snapshot in the hub's cache."""
    repository = root / f"models--{name.replace('/', '--')}"
    (write(repository / "refs", []) / branch).write_text(commit)
    return write(repository / "snapshots" / commit, files, **settings)


@pytest.mark.parametrize(
    ("settings", "told"),
    [
        ({"model_type": "mamba"}, "layers of type 'linear_attention', whose state cannot be paged"),
        ({"model_type": ["llama"]}, "wrong type"),
        ({"model_type": "mistral3", "text_config": {"model_type": "jamba"}}, "'linear_attention'"),
        ({"model_type": "novel"}, "the architecture 'novel', which transformers .* lacks$"),
        ({"model_type": "novel", "auto_map": {"AutoConfig": "own.Config"}}, "'novel'.* remote code is never run"),
        ({"model_type": "olmo", "architectures": ["Own"], "auto_map": {"AutoModel": "own.Own"}}, "'Own'.* remote code"),
        ({"model_type": "t5"}, "'t5' is an encoder-decoder"),
        ({"model_type": "bert"}, "'bert' is an encoder$"),
        ({"model_type": "vit"}, "'vit' is not a causal language model"),
        ({"model_type": "bloom"}, "'bloom' does not go through transformers' attention interface"),
        ({"model_type": "falcon", "alibi": True}, "sets alibi"),
        ({"model_type": "hrm_text", "prefix_lm": True}, "sets prefix_lm"),
        ({"model_type": "deepseek_v32"}, "'indexed_attention'"),
        ({"model_type": "olmo", "hidden_size": "wide"}, "rejects its config"),
        ({"model_type": "olmo", "quantization_config": {"quant_method": "fp8"}}, "only a family reads quantised"),
        ({"quantization_config": {"quant_method": "hqq"}}, "quant_method 'hqq'; supported are"),
        ({"model_type": "granitemoehybrid", "layer_types": ["mamba"]}, "no layer of attention"),
        ({"model_type": "nemotron_h", "layers_block_type": ["mamba", "moe"]}, "no layer of attention"),
        ({"model_type": "lfm2", "layer_types": ["conv", "sliding_attention"]}, "supported are full_attention, conv"),
        ({"model_type": "gemma4", "text_config": {"use_bidirectional_attention": "all"}}, "use_bidirectional"),
        ({"model_type": "gemma3_text", "use_bidirectional_attention": "vision"}, "use_bidirectional"),
        ({"model_type": "gemma4_text", "num_hidden_layers": 4, "num_kv_shared_layers": 4}, "num_kv_shared_layers"),
        ({"model_type": "gemma4_text", "vocab_size": 9, "vocab_size_per_layer_input": 8}, "vocab_size_per_layer"),
        ({"layer_types": ["attention", "mamba"]}, "'mamba'"),
        ({"layer_types": 3}, "wrong type"),
        ({"rope_scaling": {"type": "novel"}}, "'novel'"),
        ({"rope_parameters": {"full_attention": {"rope_type": "novel"}}}, "'novel'"),
        ({"speculators_model_type": "medusa"}, "'medusa'"),
    ],
)
def test_an_unsupported_model_is_refused_before_any_weights_are_downloaded(downloads, tmp_path, settings, told):
    cache(tmp_path, "good/model", SINGLE[:2])
    cache(tmp_path, "bad/model", SINGLE[:2], **settings)
    for fetch in (
        lambda: hub.fetch("bad/model", weights=True),
        lambda: hub.fetch_pair("bad/model", "good/model"),
        lambda: hub.fetch_pair("good/model", "bad/model"),
    ):
        with pytest.raises(StartupError, match=f"^bad/model .*{told}"):
            fetch()
    assert not downloads


@pytest.mark.parametrize(
    "settings",
    [
        {"model_type": "phi3", "rope_scaling": {"type": "su"}},
        {"model_type": "granitemoehybrid", "layer_types": ["mamba", "attention"], "num_local_experts": 8},
        {"model_type": "gemma4", "text_config": {"use_bidirectional_attention": "vision"}},
        {"model_type": "qwen3_5", "text_config": {"layer_types": ["linear_attention", "full_attention"]}},
        {"model_type": "gemma3", "text_config": {"rope_scaling": {"rope_type": "linear"}}},
        {"rope_scaling": None, "rope_parameters": {"rope_theta": 1e4}, "quantization_config": None},
    ],
)
def test_what_transformers_renames_or_fills_in_is_not_refused(tmp_path, settings):
    hub.fetch_pair(str(write(tmp_path, SINGLE, **settings)), None)


def test_a_block_drafter_needs_no_tokenizer_and_is_no_target(tmp_path):
    target = str(write(tmp_path / "target", SINGLE))
    blocks = str(write(tmp_path / "blocks", ["config.json", "model.safetensors"], model_type=None, dflash_config={}))
    hub.fetch_pair(target, blocks)
    with pytest.raises(StartupError, match="is a block drafter"):
        hub.fetch_pair(blocks, None)


def test_a_sentencepiece_model_alone_is_told_its_cure(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "sentencepiece", None)
    monkeypatch.setitem(sys.modules, "tiktoken", None)
    name = str(write(tmp_path, ["config.json", "tokenizer.model", "model.safetensors"]))
    with pytest.raises(StartupError, match=r"no tokenizer\.json.*pip install sentencepiece"):
        hub.fetch_pair(name, None)


def test_the_docs_offline_recipe_takes_the_files_that_a_start_would():
    tokenizer = ["tokenizer.json", "tokenizer.model", "merges.txt", "chat_template.jinja"]
    files = ["config.json", "adapter_config.json", *tokenizer, *SHARDS, "consolidated.safetensors", "pytorch_model.bin"]
    docs = (Path(__file__).parents[2] / "docs" / "cli.md").read_text()
    recipe = re.findall(r"--include '(.+?)'", docs)
    assert list(filter_repo_objects(files, allow_patterns=recipe)) == files[:-2]
    assert list(filter_repo_objects(files, allow_patterns=hub._DESCRIPTION + hub._WEIGHTS)) == files[:-2]


def test_the_cache_is_used_alone_exactly_when_it_is_complete(downloads, tmp_path):
    snapshot = cache(tmp_path, "some/model", ["config.json", "tokenizer.json"])
    assert hub.fetch("some/model", weights=False) == snapshot
    assert not downloads
    with pytest.raises(StartupError, match=r"cannot be downloaded: no route$"):
        hub.fetch("some/model", weights=True)
    write(snapshot, ["model.safetensors"])
    assert hub.fetch("some/model", weights=True) == snapshot
    assert len(downloads) == 1


def test_a_name_with_a_revision_gives_that_revision_or_fails(downloads, tmp_path):
    main, tagged = cache(tmp_path, "some/model", SINGLE), cache(tmp_path, "some/model", SINGLE, "v2", "b" * 40)
    names = ["some/model", "some/model@v2", f"some/model@{'b' * 40}", "some/model@v2+lora=/runs/12:30"]
    assert [hub.fetch(name, weights=True) for name in names] == [main, tagged, tagged, tagged]
    downloads.error = errors.RevisionNotFoundError(
        "", response=httpx2.Response(404, request=httpx2.Request("GET", "/"))
    )
    with pytest.raises(StartupError, match="some/model has no branch, tag or commit 'refs/pr/3'"):
        hub.fetch_pair("some/model", "some/model@refs/pr/3")
    assert downloads.revision == "refs/pr/3"


def test_a_folder_may_have_any_name_but_no_revision(downloads, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("model@v2", "a+lora=b", "plain"):
        write(tmp_path / name, SINGLE)
        assert hub.fetch(name, weights=True) == Path(name)
    with pytest.raises(StartupError, match="only a repository on the hub has those"):
        hub.fetch("plain@v2", weights=True)


def test_an_adapter_on_the_hub_is_read_from_the_cache_at_its_revision(downloads, tmp_path):
    files = [adapters.CONFIG, adapters.WEIGHTS]
    cache(tmp_path, "some/adapter", files)
    tagged = cache(tmp_path, "some/adapter", files, "v2", "b" * 40)
    assert adapters.fetch_adapter("some/adapter@v2") == tagged


def test_only_one_copy_of_the_weights_is_downloaded(downloads, tmp_path):
    cache(tmp_path, "some/model", ["config.json", "tokenizer.json"])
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


def test_a_names_commit_is_that_of_the_cache(downloads, tmp_path):
    cache(tmp_path, "some/model", ["config.json"])
    cache(tmp_path, "some/model", ["config.json"], "v2", "b" * 40)
    names = "some/model", "some/model@v2", "some/model@v2:Q8_0", "some/other", str(tmp_path)
    assert list(map(commit_of, names)) == ["a" * 40, "b" * 40, "b" * 40, None, None]


@pytest.mark.parametrize("form", ["{}", "{}.gguf", "{}:Q8_0", "{}@main", "model@{}"])
def test_a_name_that_is_too_long_for_a_file_is_refused_in_one_line(downloads, form):
    name = form.format("m" * 300)
    with pytest.raises(StartupError):
        hub.fetch_pair(name, None)
    with pytest.raises(StartupError):
        adapters.fetch_adapter("a" * 300)
    assert commit_of(name) is None
