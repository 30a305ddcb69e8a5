"""What a start refuses, fetches and advises."""

import json
import os
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from foredraft.actors.reports import ModelChoice
from foredraft.actors.target import Target
from foredraft.cluster.config import Config
from foredraft.cluster.setting_errors import SettingError
from foredraft.decoding.errors import StartupError
from foredraft.text import hub
from support import gguf_files, heads, tiny


@pytest.fixture(scope="module")
def qwen():
    return tiny.model("qwen3_5_text")


def test_mtp_is_a_drafters_name_in_any_case_and_has_no_revision():
    assert Config(target="a/b", drafter="MTP", revision="v2").with_full_names().draft_model == "mtp"
    with pytest.raises(SettingError, match="part of the target's files"):
        Config(target="a/b", drafter="mtp", drafter_revision="v2")


def test_a_model_in_a_folder_named_mtp_stays_the_drafter(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mtp").mkdir()
    assert Config(target="a/b", drafter="mtp").drafter == "mtp"
    (tmp_path / "mtp/config.json").write_text('{"model_type": "llama"}')
    assert hub.kind_of(Config(target="a/b", drafter="mtp").drafter).name == "MODEL"


def test_a_target_without_a_head_is_refused_before_ray_starts(qwen, tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')  # With no weights, as before a download.
    refused = {
        str(tmp_path): "is of the type 'llama'",
        gguf_files.write(tmp_path / "m.gguf"): "is of the type 'llama'",
        tiny.save(qwen, tmp_path / "qwen"): "hold no MTP head",
        tiny.save(tiny.model("glm4_moe"), tmp_path / "glm"): "hold no MTP head",  # Its config announces one.
    }
    for target, told in refused.items():
        with pytest.raises(StartupError, match=told):
            hub.fetch_pair(target, "mtp")
    with pytest.raises(StartupError, match="hold no MTP head"):
        heads.load("mtp", str(tmp_path / "qwen"))


@pytest.mark.parametrize(
    ("tensors", "told"),
    [
        ({"mtp.norm.weight": None}, "lacks the weight mtp.norm"),
        ({"mtp.fc.bias": torch.ones(64)}, "such as mtp.fc.bias"),
    ],
)
def test_an_mtp_head_with_other_parts_is_refused(qwen, tmp_path, tensors, told):
    names = heads.Mtp(qwen).save(qwen, tmp_path)
    heads.add_tensors(tmp_path, tensors)
    with pytest.raises(StartupError, match=told):
        heads.load(*names)


def test_an_unused_head_is_mentioned(qwen, tmp_path):
    with_head, without = heads.Mtp(qwen).save(qwen, tmp_path / "with")[1], tiny.save(qwen, tmp_path / "without")
    advice = []
    for name, drafter in ((with_head, None), (with_head, "mtp"), (without, None)):
        target = Target(0)
        target.load(ModelChoice(name, "cpu", "auto", 1, "vendor", None, True, "none", "auto"), None, drafter)
        advice.append(target._model.advice)
    assert "set drafter to mtp" in advice[0] and advice[1:] == [None, None]


@pytest.fixture
def repositories(tmp_path, monkeypatch):
    """The hub has the folders under `tmp_path`."""

    def download(name, allow_patterns, revision=None, local_files_only=False):
        (snapshot := tmp_path / "cache" / name).mkdir(parents=True, exist_ok=True)
        for pattern in [] if local_files_only else allow_patterns:
            for file in (tmp_path / name).glob(pattern):
                shutil.copy(file, snapshot)
        return snapshot

    monkeypatch.setattr(hub, "snapshot_download", download)
    return tmp_path


def test_a_head_in_a_file_of_its_own_is_fetched_and_read(qwen, repositories):
    folder, head = Path(tiny.save(qwen, repositories / "org/model")), heads.Mtp(qwen)
    save_file(head.tensors(), folder / "mtp.safetensors")
    places = {"lm_head.weight": "model.safetensors"} | dict.fromkeys(head.tensors(), "mtp.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    hub.fetch_pair("org/model", "mtp")
    assert heads.largest_error(heads.chain(head, qwen, heads.TEXT, 2), "mtp", "org/model") < 0.02


def test_the_original_layouts_pickle_is_fetched_and_runs_no_code(qwen, repositories):
    class Call:
        def __reduce__(self):
            return os.mkdir, (str(repositories / "ran"),)

    heads.Eagle3(qwen, taps=(2,)).save(qwen, repositories / "org", original=True)
    hub.fetch_pair("org/target", "org/head")
    assert heads.load("org/head", "org/target").width == 64
    torch.save({"fc.weight": Call()}, repositories / "cache/org/head/pytorch_model.bin")
    with pytest.raises(StartupError, match="cannot load org/head"):
        heads.load("org/head", "org/target")
    assert not (repositories / "ran").exists()


@pytest.mark.parametrize(
    ("settings", "tensors", "told"),
    [
        ({"target_hidden_size": 96}, {}, "width 96, and the target's have 64"),
        ({"eagle_aux_hidden_state_layer_ids": [1, 3]}, {}, r"layers \[0, 2\], and the target has 0 to 1"),
        ({"eagle_aux_hidden_state_layer_ids": [0, 1]}, {}, r"layers \[-1, 0\]"),
        ({"transformer_layer_config": {"vocab_size": 99}}, {}, "vocabulary of 99"),
        ({"transformer_layer_config": {"model_type": "gemma2"}}, {}, "layers of the type 'gemma2'"),
        ({"transformer_layer_config": None}, {}, "has no transformer_layer_config"),
        ({"norm_before_fc": True, "fc_norm": True}, {}, "sets both"),
        ({"norm_before_fc": True}, {}, "lacks the weight input_norm"),
        ({}, {"input_norm.weight": torch.ones(128)}, "such as input_norm"),
        ({}, {"d2t": torch.full([200], 121)}, "d2t does not lead"),
        ({}, {"d2t": None}, "lacks the weight d2t"),
    ],
)
def test_an_eagle3_head_that_does_not_fit_is_refused(qwen, tmp_path, settings, tensors, told):
    names = heads.Eagle3(qwen, taps=(1, 2)).save(qwen, tmp_path, **settings)
    heads.add_tensors(names[0], tensors)
    with pytest.raises(StartupError, match=told):
        heads.load(*names)
