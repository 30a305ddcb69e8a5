"""The pytest plugin that gives each check `foredraft serve` with a real model, one server at a time.

Foredraft is not installed beside the clients, which know it only by its address.
"""

import contextlib
import json
import os
import signal
import socket
import subprocess
import time
import urllib.request
from dataclasses import dataclass

import pytest

TOOL_MODEL = "ibm-granite/granite-4.0-350m"
THINKING_MODEL = "HuggingFaceTB/SmolLM3-3B"
# The network namespace is the run's own, so every port is free.
URL = "http://127.0.0.1:8000"
LISTED_PAGE_PORT = 3000
API_KEY = "a-key-for-the-checks"

thinking = pytest.mark.parametrize("server", [THINKING_MODEL], indirect=True, ids=["SmolLM3"])
calling = pytest.mark.parametrize("server", [TOOL_MODEL], indirect=True, ids=["granite"])


@dataclass(frozen=True)
class Server:
    model: str
    url: str = URL
    api_key: str = API_KEY

    def post(self, path, body):
        headers = {"Authorization": f"Bearer {self.api_key}", "Content-Type": "application/json"}
        with urllib.request.urlopen(
            urllib.request.Request(self.url + path, json.dumps(body).encode(), headers)
        ) as reply:
            return json.load(reply)


def pytest_addoption(parser):
    parser.addoption("--foredraft", default="foredraft", help="the program that serves")


def pytest_configure():
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        raise pytest.UsageError("some clients call their makers, so run these with no network: make test-clients")
    # What a user exports. The clients read these, so the checks build them with no arguments.
    os.environ.update(OPENAI_BASE_URL=f"{URL}/v1", OPENAI_API_KEY=API_KEY)
    os.environ.update(ANTHROPIC_BASE_URL=URL, ANTHROPIC_API_KEY=API_KEY)
    os.environ.update(OPENAI_AGENTS_DISABLE_TRACING="1", HF_HUB_OFFLINE="1", no_proxy="127.0.0.1")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    """Each server starts once."""
    items.sort(key=lambda item: item.callspec.params["server"] == THINKING_MODEL)


@pytest.fixture(scope="session")
def server(request, tmp_path_factory):
    log = tmp_path_factory.mktemp("server") / "log"
    command = [request.config.getoption("--foredraft"), "serve", "--target", request.param, "--drafter", "ngram"]
    command += ["--kv-cache-tokens", "8192", "--cors-origins", f"http://127.0.0.1:{LISTED_PAGE_PORT}"]
    with _running(command, log) as process:
        while "\nready" not in f"\n{log.read_text()}":
            assert process.poll() is None, f"the server exited:\n{log.read_text()}"
            time.sleep(0.2)
        yield Server(request.param)
    assert "Traceback" not in log.read_text(), log.read_text()


@contextlib.contextmanager
def _running(command, log):
    environment = os.environ | {"FOREDRAFT_API_KEY": API_KEY}
    with log.open("w") as output:
        process = subprocess.Popen(command, env=environment, stdout=output, stderr=output, start_new_session=True)
    try:
        yield process
    finally:
        process.send_signal(signal.SIGTERM)
        process.wait(120)


def pytest_terminal_summary(terminalreporter):
    """Prints what the checks measured."""
    for report in (*terminalreporter.getreports("passed"), *terminalreporter.getreports("failed")):
        for name, value in report.user_properties:
            terminalreporter.write_line(f"{report.head_line}: {name}: {value}")
