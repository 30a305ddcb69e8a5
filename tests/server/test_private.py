"""`foredraft.serve` and the root package, as far as they can be checked without starting another Ray."""

import contextlib
import os
import signal
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

import foredraft
from foredraft.cluster.setting_errors import SettingError
from foredraft.tools import private_server
from support.scripted_front import scripted_front
from support.server import wait_until

ROOT = Path(__file__).parents[2]


def test_the_block_has_a_client_and_its_end_stops_the_server(tiny_tokenizer, monkeypatch):
    running = []

    @contextlib.contextmanager
    def scripted(config):
        with scripted_front(tiny_tokenizer, "the small") as front:
            running.append(config)
            try:
                yield SimpleNamespace(grpc_address=front.address, http_url=f"http://{config.host}:{config.http_port}")
            finally:
                running.clear()

    monkeypatch.setattr(private_server, "EmbeddedServer", scripted)
    with pytest.raises(KeyError), foredraft.serve(target=Path("/models/large"), max_model_len=64) as client:
        (config,) = running
        assert (config.target, config.context_length) == ("/models/large", 64) and config.http_port != 8000
        assert (client.generate("go").text, client.base_url) == ("the small", f"http://127.0.0.1:{config.http_port}/v1")
        raise KeyError
    assert not running


@pytest.mark.parametrize(("setting", "cause"), [("host", "is on loopback"), ("targett", "the nearest is 'target'")])
def test_a_wrong_setting_is_named(setting, cause):
    with pytest.raises(SettingError, match=cause), foredraft.serve(**{setting: "x"}):
        pass


FORKS_AND_DIES = """
import contextlib, os, time
from foredraft.cluster.config import Config
from foredraft.cluster.launch.embedded import EmbeddedServer

server, cleanup = EmbeddedServer(Config()), contextlib.ExitStack()
server._spawn_head(cleanup)
if not (child := os.fork()):
    time.sleep(200)
print(child, server._head_output.parent, flush=True)
os.kill(os.getpid(), 9)
"""


def test_a_killed_program_leaves_no_server_though_its_forked_child_lives():
    with subprocess.Popen([sys.executable, "-c", FORKS_AND_DIES], stdout=subprocess.PIPE, text=True) as program:
        child, home = program.stdout.readline().split()
    try:
        wait_until(lambda: not Path(home).exists(), "the head has cleaned up", 100)
    finally:
        os.kill(int(child), signal.SIGKILL)


def test_the_version_and_the_client_import_nothing_of_the_server():
    heavy = {"torch", "ray", "pydantic", "foredraft.cluster"}
    code = f"import sys, foredraft.client; print(foredraft.__version__, {heavy} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == f"{foredraft.__version__} set()\n"
