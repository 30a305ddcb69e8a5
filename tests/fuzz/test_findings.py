"""The right result for each kind of fault that the fuzzers have found."""

import json

import pytest
import torch

from foredraft import client
from foredraft.decoding.errors import StartupError
from foredraft.models.families.registry import build_program, read_config
from foredraft.models.loading import load_drafter
from foredraft.models.weights.checkpoint import Checkpoint
from foredraft.text.configs import module_patterns, supported
from foredraft.text.configs.lora import LoraSettings
from foredraft.text.configs.quantization import read_schemes
from foredraft.text.repositories import folders
from foredraft.text.tokenizer import Tokenizer
from support import gguf_files, heads, quantized_checkpoints, tiny
from support.fuzz.bounds import bounded
from support.fuzz.weights import SENTENCEPIECE


def test_a_refusal_that_quotes_a_damaged_file_is_one_short_line():
    assert str(StartupError("it has no a\n\0\x1b[2Jé")) == r"it has no a\n\x00\x1b[2Jé"
    told = str(StartupError(f"it sets {'x' * 10**6}; supported is y"))
    assert len(told) < 1100 and told.startswith("it sets x") and told.endswith("x; supported is y")


@pytest.mark.parametrize(
    ("settings", "told"),
    [
        ({"max_position_embeddings": 2**31 - 1}, "max_position_embeddings to 2147483647; .* from 1 to 16777216"),
        ({"num_hidden_layers": 2**20}, "num_hidden_layers to 1048576"),
        ({"head_dim": float("inf")}, "head_dim to inf; supported are whole numbers"),
        ({"rope_parameters": {"full_attention": {"partial_rotary_factor": 64}}}, "partial_rotary_factor to 64"),
        ({"hidden_size": 64, "num_attention_heads": 4096}, "4096 heads of attention in a width of 64"),
        ({"num_hidden_layers": 2, "no_rope_layers": [1]}, "no_rope_layers lists only 1"),
    ],
)
def test_a_number_that_no_model_has_is_refused_from_the_config(settings, told):
    with pytest.raises(StartupError, match=told):
        supported.check_model("tiny", {"model_type": "llama"} | settings)


@pytest.mark.parametrize(
    ("settings", "told"),
    [({"hidden_act": "odd"}, "the activation 'odd'"), ({"dtype": "odd"}, "cannot read the config")],
)
def test_a_word_that_transformers_does_not_know_is_refused(tmp_path, settings, told):
    name, config = tiny.save(tiny.model(), tmp_path), tmp_path / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | settings))
    with pytest.raises(StartupError, match=told):
        build_program(read_config(Checkpoint(name)), Checkpoint(name).tensors())


@pytest.mark.parametrize("depth", [100, 100_000])
def test_settings_that_are_nested_too_deeply_are_refused(tmp_path, depth):
    (file := tmp_path / "config.json").write_text('{"a": ' + "[" * depth + "]" * depth + "}")
    with pytest.raises(StartupError, match="nested more than 64 levels deep"):
        folders.read_json(file)


@pytest.mark.parametrize("shard", ["", "\0", "../other.safetensors", "/other.safetensors", "x" * 300])
def test_an_index_names_only_files_in_its_folder(tmp_path, shard):
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"a": shard}}))
    with pytest.raises(StartupError, match="is no name of a file in that folder"):
        folders.weight_files(tmp_path)


def test_a_pattern_that_backtracks_without_end_is_refused(monkeypatch):
    monkeypatch.setattr(module_patterns, "_MATCH_SECONDS", 0.02)
    pattern, module = r"(.|.)*\d\d", "model.layers.0.self_attn.q_proj.of.a.long.name"
    schemes = read_schemes(
        "tiny", {"quantization_config": {"quant_method": "gptq", "bits": 4, "dynamic": {pattern: {}}}}
    )
    for match in schemes.of, LoraSettings("tiny", {"peft_type": "LORA", "rank_pattern": {pattern: 2}}).rank:
        with pytest.raises(StartupError, match="takes too long to match"):
            match(module)


@pytest.mark.parametrize(
    ("keys", "told"),
    [
        ({"tokenizer.ggml.tokens": [1] * tiny.VOCAB_SIZE}, "tokenizer.ggml.tokens is not a list of the type str"),
        ({"tokenizer.ggml.merges": ["a"]}, "merge 'a' joins no two tokens"),
        ({"tokenizer.ggml.merges": ["q z"]}, "merge 'q z' joins no two tokens"),
    ],
)
def test_a_damaged_vocabulary_is_named(tmp_path, keys, told):
    with pytest.raises(StartupError, match=told):
        Tokenizer.load(gguf_files.write(tmp_path / "m.gguf", keys=keys))


def test_a_very_long_token_takes_no_quadratic_time(tmp_path):
    tokens = [*gguf_files.vocabulary()["tokenizer.ggml.tokens"][:-1], "x" * 300_000]
    name = gguf_files.write(tmp_path / "m.gguf", keys=SENTENCEPIECE | {"tokenizer.ggml.tokens": tokens})
    with bounded():
        assert Tokenizer.load(name).size == tiny.VOCAB_SIZE


def test_a_drafters_damaged_weights_are_not_blamed_on_the_kernels(tmp_path):
    quantized_checkpoints.save("w8a8", tmp_path)
    heads.add_tensors(tmp_path, {"model.layers.0.self_attn.q_proj.weight_scale": torch.full((64, 1), torch.nan)})
    with pytest.raises(StartupError, match=f"^{tmp_path} is damaged: .* not a finite number$"):
        load_drafter(str(tmp_path))


@pytest.mark.parametrize(
    ("fields", "told"),
    [({"request": {"\ud800": 1}}, "half of a surrogate pair"), ({"\x1b[2J": 1}, r'named "\\x1b\[2J"')],
)
def test_a_receipt_with_a_key_that_is_no_text_is_refused_in_print(tmp_path, fields, told):
    (file := tmp_path / "receipt.json").write_text(json.dumps({"format": "foredraft-receipt", "version": 1} | fields))
    with pytest.raises(client.ReceiptError, match=told):
        client.load_receipt(file)
