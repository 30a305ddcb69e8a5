"""The settings that say which model is served, under which template, and to which pages."""

import json
import pickle

import pytest

from foredraft.cli import settings
from foredraft.cli.main import build_parser
from foredraft.cluster import replica
from foredraft.cluster.config import Config
from foredraft.cluster.launch.joined import JoinedServer
from foredraft.cluster.setting_errors import SettingError
from foredraft.decoding.errors import ForedraftError

TEMPLATE = "{% for m in messages %}é\n{% generation %}{{ m.content }}{% endgeneration %}{% break %}{% endfor %}"


def read(*flags):
    return settings.read(build_parser().parse_args(["serve", *map(str, flags)]))


@pytest.mark.parametrize(
    ("given", "target", "drafter"),
    [
        ({"target": "a/b", "revision": "refs/pr/1"}, "a/b@refs/pr/1", "ngram"),
        ({"target": "a/b:Q8_0", "revision": "v1", "drafter": "c/d", "drafter_revision": "v2"}, "a/b@v1:Q8_0", "c/d@v2"),
        ({"target": "a/b", "revision": "v1", "lora": "c/d@v2"}, "a/b@v1+lora=c/d@v2", "ngram"),
        ({"target": "a/b+lora=c/d", "revision": "v1"}, "a/b@v1+lora=c/d", "ngram"),
    ],
)
def test_the_loaders_names_hold_the_revisions_and_the_adapter(given, target, drafter):
    named = Config(**given).with_full_names()
    assert (named.target, named.drafter, named.with_full_names()) == (target, drafter, named)
    assert Config(**given).model_name == given["target"]


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"target": "tests", "revision": "v1"}, "revision is set, but tests is a path"),
        ({"target": "m.gguf", "revision": "v1"}, "is a path"),
        ({"drafter": "/models/small:Q8_0", "drafter_revision": "v1"}, "drafter_revision is set, but .* is a path"),
        ({"drafter": "ngram", "drafter_revision": "v1"}, "'ngram' is no model"),
        ({"target": "a/b@v1", "revision": "v2"}, "has a revision already"),
        ({"target": "a/b+lora=c", "lora": "d"}, "has an adapter already"),
        ({"revision": 1.10}, "put it in quotes"),
        *(({"revision": text}, "no branch, tag or commit") for text in ("", "a:b", "a/../../b", "v1 ")),
        ({"max_model_len": 64, "context_length": 64}, "another name for context_length"),
        ({"chat_template": "{{ a }}\n{% if %}"}, "does not compile, at line 2"),
        ({"chat_template": "{{ a | shout }}"}, "No filter named 'shout'"),
        ({"chat_template": "chatml.jinja"}, "neither Jinja nor a file of it: cannot read chatml.jinja"),
        ({"cors_origins": "https://a.example/app"}, "has no path: https://a.example "),
        ({"cors_origins": "https://bücher.example"}, "xn-- form"),
        ({"cors_origins": [3000]}, "an origin or a list of them"),
        *(({"cors_origins": text}, "an origin is") for text in ("a.example", "https://*.a.example", "null")),
    ],
)
def test_a_setting_that_cannot_be_honoured(tmp_path, monkeypatch, given, cause):
    (tmp_path / "tests").mkdir()
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SettingError, match=cause):
        Config(**given)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "content", [TEMPLATE, json.dumps({"chat_template": TEMPLATE}, indent=1)], ids=["jinja", "json"]
)
def test_a_template_file_becomes_its_text(tmp_path, content, encoding):
    (tmp_path / "template").write_text(content, encoding, newline="\r\n")
    assert read("--chat-template", tmp_path / "template") == read("--chat-template", TEMPLATE)
    assert read("--chat-template", TEMPLATE).chat_template == TEMPLATE


@pytest.mark.parametrize("content", ["", "plain words", '{"other": "{{ a }}"}'])
def test_a_file_with_no_template(tmp_path, content):
    (tmp_path / "template").write_text(content)
    with pytest.raises(ForedraftError, match=r"--chat-template is .* holds no single Jinja template"):
        read("--chat-template", tmp_path / "template")


def test_a_replica_needs_neither_the_templates_file_nor_the_working_folder(tiny_target, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "tuned").mkdir()
    (tmp_path / "template").write_text(TEMPLATE)
    config = read("--target", tiny_target, "--chat-template", "template", "--lora", "tuned")
    sent = pickle.dumps(JoinedServer(config, "auto")._config)
    (tmp_path / "template").unlink()
    assert pickle.loads(sent).lora == str(tmp_path / "tuned")
    tokenizer, _ = replica._load_tokenizers(pickle.loads(sent))
    assert tokenizer.decode(tokenizer.encode_chat([{"role": "user", "content": "hi"}])) == "é\nhi"


def test_max_model_len_is_the_context_length(tmp_path):
    (file := tmp_path / "server.yaml").write_text("max-model-len: 64")
    assert (
        read("--max-model-len", 64) == read("--config", file) == Config(max_model_len=64) == Config(context_length=64)
    )
    assert read("--config", file, "--context-length", 96).context_length == 96
    with pytest.raises(ForedraftError, match="--context-length or --max-model-len is '8'"):
        read("--max-model-len", 8)


def test_origins_are_spelled_as_a_browser_sends_them(tmp_path):
    clean = ("https://a.example", "http://[::1]:3000")
    flags = ("--cors-origins", "HTTPS://A.example:443/, http://[::1]:3000,", "--cors-origins", "https://a.example")
    assert read(*flags).cors_origins == clean
    for value in (json.dumps(clean), ", ".join(clean)):
        (file := tmp_path / "server.yaml").write_text(f"cors_origins: {value}")
        assert read("--config", file).cors_origins == clean
    assert read("--config", file, "--cors-origins", "*").cors_origins == ("*",)
