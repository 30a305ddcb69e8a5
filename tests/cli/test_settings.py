import pickle
import shutil
import socket
import subprocess
import sys

import pytest

from foredraft.cli import settings
from foredraft.cli.main import build_parser
from foredraft.cluster import addresses
from foredraft.cluster.config import DEFAULT_DRAFTER, Config
from foredraft.cluster.launch.embedded import EmbeddedServer
from foredraft.cluster.setting_errors import SettingError
from foredraft.decoding.errors import StartupError
from foredraft.tools.usage import flag


def read(*flags):
    return settings.read(build_parser().parse_args(["serve", *map(str, flags)]))


def ports():
    grpc_port, http_port = addresses.free_ports(2)
    return "--grpc-port", grpc_port, "--http-port", http_port


def assert_one_line(result, status, cause):
    assert (result.status, result.out, result.err.count("\n")) == (status, "", 1), result.err
    assert cause in result.err


def test_help_imports_nothing_slow():
    slow = {"torch", "ray", "transformers", "huggingface_hub", "numpy", "fastapi"}
    code = f"import sys, foredraft.cli.main as cli; cli.build_parser(); print({slow} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_every_setting_is_a_flag(foredraft):
    listed = foredraft("serve", "--help").out
    assert [name for name in Config.model_fields if flag(name) not in listed] == []
    assert read() == Config()


def test_flags_override_the_file(tmp_path):
    file = tmp_path / "server.yaml"
    file.write_text("drafter: none\nmax_queued: 7\nmax-running: 3\nallow_lossy: true\n")
    assert read("--config", file, "--max-queued", 0, "--no-allow-lossy") == Config(
        drafter="none", max_running=3, max_queued=0, allow_lossy=False
    )


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
def test_a_file_is_read_however_it_was_saved(tmp_path, monkeypatch, encoding):
    monkeypatch.setenv("HOME", "/home/me")
    file = tmp_path / "server.yaml"
    file.write_text(
        "\n# Größe\ntarget: ~/modèles/grand \n\ndrafter: None\nallow_lossy: FALSE", encoding, newline="\r\n"
    )
    assert read("--config", file) == Config(target="/home/me/modèles/grand", drafter="none", allow_lossy=False)


def test_only_the_default_target_gets_the_default_drafter():
    assert (read().drafter, read("--target", "org/other").drafter) == (DEFAULT_DRAFTER, "ngram")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("max_runing: 3", "server.yaml: 'max_runing' is not a setting; the nearest is 'max_running'"),
        ("max_running: many", "server.yaml: max_running is 'many', but it should be a valid integer"),
        ("max_running: yes", "server.yaml: max_running is True"),
        ("device: tpu", "'auto', 'cpu' or 'cuda'; the nearest is 'cpu'"),
        ("kv_tokens: 9", "the nearest is 'kv_cache_tokens'"),
        ("min_replicas: 2", "server.yaml: min_replicas is for a Ray cluster, which --address joins"),
        ("max_running: 3\n\nmax-running: 4", "has 'max_running' twice, on lines 1 and 3"),
        ("Max_Running: 3", "'Max_Running' is not a setting; the nearest is 'max_running'"),
        ("device: cpu\n\tdtype: auto", "at line 2: found character '\\t'"),
        ("- target", "lines of the form"),
        ("a: 1\nb: [", "not valid YAML, at line 2"),
    ],
)
def test_a_bad_file(foredraft, tmp_path, text, cause):
    (tmp_path / "server.yaml").write_text(text)
    assert_one_line(foredraft("serve", "--config", tmp_path / "server.yaml", "--target", "/no/model"), 1, cause)


@pytest.mark.parametrize(
    ("flags", "status", "cause"),
    [
        (["--grpc-port", 0], 2, "--grpc-port is '0', but it should be greater than or equal to 1; the nearest is 1"),
        (["--dtype", "bf16"], 2, "the nearest is 'bfloat16'"),
        (["--min-replicas", 3, "--max-replicas", 2], 2, "--max-replicas is 2, but it cannot be below min_replicas"),
        (["--max-replicas", 2], 2, "--max-replicas is for a Ray cluster"),
        (["--scale-up-seconds", 5], 2, "nothing scales unless max_replicas is above min_replicas"),
        (["--metrics-port", 9100, "--http-port", 9100], 2, "--metrics-port is 9100, but so is http_port"),
        (["--address", "local"], 1, "must be auto or its head's HOST:PORT, not 'local'"),
        (["--address", "local", "--metrics-port", 9100], 2, "--metrics-port cannot be set on a cluster"),
        (["--address", "local", "--timeline", "trace.json"], 2, "--timeline cannot go with --address"),
        (["--drain-seconds", "nan"], 2, "--drain-seconds is 'nan'"),
        (["--config", "/no/file"], 1, "cannot read /no/file"),
        (["--timeline", "/no/folder/trace.json"], 1, "cannot write /no/folder/trace.json"),
        (["--grpc-port", 9100, "--http-port", 9100], 2, "--http-port is 9100, but so is grpc_port"),
        (["--kernels", "bfloat16", "--dtype", "float32"], 2, "--kernels is 'bfloat16', but dtype is"),
        (["--device", "cpu", "--share-gpu"], 2, "--share-gpu is set, but the device is cpu"),
        ([], 1, "model '/no/model' is neither a folder"),
        (["--draft", "none"], 2, "--draft is not a flag; the nearest is --drafter"),
        (["--max-runing=3"], 2, "--max-runing is not a flag; the nearest is --max-running"),
    ],
)
def test_a_bad_flag(foredraft, flags, status, cause):
    assert_one_line(foredraft("serve", "--target", "/no/model", *ports(), *flags), status, cause)


@pytest.mark.parametrize("unknown", ["--enforce-eager", "--trust-remote-code", "--tokenizer"])
def test_a_flag_that_is_like_none_of_ours_gets_no_suggestion(foredraft, unknown):
    assert_one_line(foredraft("serve", unknown, "x"), 2, f"{unknown} is not a flag (see foredraft serve --help)")


@pytest.mark.parametrize("text", ["tokenizer: mine", "dtype: auto\nkernels: fast", "device: ''"])
def test_nor_does_such_a_setting_or_value(foredraft, tmp_path, text):
    (tmp_path / "server.yaml").write_text(text)
    result = foredraft("serve", "--config", tmp_path / "server.yaml", "--target", "/no/model")
    assert "server.yaml: " in result.err and "nearest" not in result.err


@pytest.mark.parametrize("text", ["", "# target: mine\n", "---\n", "{}"])
def test_a_file_with_no_settings_is_warned_of(tmp_path, capsys, text):
    (tmp_path / "server.yaml").write_text(text)
    assert read("--config", tmp_path / "server.yaml") == Config()
    assert capsys.readouterr().err.startswith(f"warning: {tmp_path / 'server.yaml'} holds no settings")


@pytest.mark.parametrize("role", ["--target", "--drafter"])
def test_an_unsupported_model_is_refused_before_ray_starts(foredraft, tiny_target, tmp_path, monkeypatch, role):
    monkeypatch.setattr(EmbeddedServer, "_spawn_head", lambda *_: pytest.fail("Ray was started"))
    folder = shutil.copytree(tiny_target, tmp_path / "model")
    (folder / "config.json").write_text('{"model_type": "mamba"}')
    assert_one_line(foredraft("serve", "--target", tiny_target, role, folder, *ports()), 1, "'mamba' has layers")


@pytest.mark.parametrize("flag", ["--grpc-port", "--http-port", "--metrics-port"])
def test_a_port_in_use(foredraft, flag):
    with socket.create_server(("127.0.0.1", 0), reuse_port=True) as taken:
        port = taken.getsockname()[1]
        result = foredraft("serve", "--target", "/no/model", *ports(), flag, port)
    assert_one_line(result, 1, f"cannot listen on 127.0.0.1:{port}: address already in use")


def test_a_cluster_that_is_not_there(foredraft):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{closed.getsockname()[1]}"
        assert_one_line(foredraft("serve", "--address", address), 1, f"no Ray cluster answers at {address}")


def test_a_wrong_setting_is_one_short_line_in_any_process():
    with pytest.raises(SettingError) as raised:
        Config(target="./a\nb" + "/c" * 2000, revision="main")
    error = pickle.loads(pickle.dumps(raised.value))
    assert (error.name, str(error)) == ("revision", str(raised.value))
    assert str(error).startswith("revision is set, but ./a\\nb/c")
    assert len(str(error)) < 1500


def test_a_port_is_held_while_its_server_starts():
    (port,) = addresses.free_ports(1)
    with addresses.reserve_port("127.0.0.1", port), pytest.raises(StartupError, match="already in use"):
        addresses.reserve_port("127.0.0.1", port)


@pytest.mark.parametrize(
    ("host", "key", "warned"), [("0.0.0.0", None, True), ("0.0.0.0", "k", False), ("::1", None, False)]
)
def test_a_warning_beyond_loopback_with_no_key(foredraft, monkeypatch, host, key, warned):
    if key:
        monkeypatch.setenv("FOREDRAFT_API_KEY", key)
    result = foredraft("serve", "--host", host, "--min-replicas", 2)  # Fails before it binds.
    assert result.err.startswith("warning") == warned
