"""A page in Chromium that calls the server from another origin, and reports what it saw to its own."""

import contextlib
import http.server
import json
import os
import queue
import shutil
import subprocess
import threading
import urllib.parse
from pathlib import Path

import pytest
from serving import LISTED_PAGE_PORT, calling

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
FLAGS = (
    *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync", "--enable-logging=stderr"),
    *("--disable-background-networking", "--disable-component-update"),
)
CHAT = {"messages": [{"role": "user", "content": "Why is the sky blue?"}], "max_tokens": 30, "seed": 1}

pytestmark = [calling, pytest.mark.skipif(CHROMIUM is None, reason="no chromium is on PATH")]


class Site(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.send_header("Content-Type", "text/html")
        self.end_headers()
        self.wfile.write(Path(__file__).with_name("page.html").read_bytes())

    def do_POST(self):
        report = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.send_response(204)
        self.end_headers()
        self.server.reports.put(report)


def visit(server, folder, port, key):
    """What the page at this port saw, and the browser's console."""
    query = {"url": f"{server.url}/v1/chat/completions", "key": key, "body": json.dumps(CHAT | {"stream": True})}
    command = [CHROMIUM, *FLAGS, f"--user-data-dir={folder / 'profile'}"]
    command += ["--no-sandbox"] if os.geteuid() == 0 else []  # It does not start as root otherwise.
    command += [f"http://127.0.0.1:{port}/?{urllib.parse.urlencode(query)}"]
    with contextlib.ExitStack() as stack:
        site = stack.enter_context(http.server.ThreadingHTTPServer(("127.0.0.1", port), Site))
        site.reports = queue.Queue()
        threading.Thread(target=site.serve_forever).start()
        stack.callback(site.shutdown)
        log = stack.enter_context((folder / "console").open("w"))
        browser = stack.enter_context(subprocess.Popen(command, stdout=log, stderr=log))
        stack.callback(browser.terminate)
        seen = site.reports.get(timeout=120)
    return seen, (folder / "console").read_text()


def test_a_listed_origin_reads_a_stream(server, tmp_path):
    seen, _ = visit(server, tmp_path, LISTED_PAGE_PORT, server.api_key)
    assert "error" not in seen and seen["status"] == 200 and seen["reads"] > 1
    assert "".join(seen["pieces"]) == server.post("/v1/chat/completions", CHAT)["choices"][0]["message"]["content"]


def test_a_listed_origin_reads_an_error(server, tmp_path):
    seen, _ = visit(server, tmp_path, LISTED_PAGE_PORT, "a-wrong-key")
    assert seen["status"] == 401


def test_another_origin_is_refused(server, tmp_path):
    seen, console = visit(server, tmp_path, LISTED_PAGE_PORT + 1, server.api_key)
    assert seen == {"pieces": [], "error": "TypeError: Failed to fetch"}
    assert "blocked by CORS policy" in console
