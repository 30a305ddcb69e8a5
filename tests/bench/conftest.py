import json
import logging
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest

from foredraft.cli.main import main


@pytest.fixture
def bench(capsys, monkeypatch, tmp_path):
    """Runs the command in this process and in an empty folder. `saved` is its JSON, or None."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("FOREDRAFT_API_KEY", raising=False)
    monkeypatch.setattr(logging.getLogger("foredraft"), "handlers", [])

    def run(*arguments):
        try:
            status = main(["bench", "--json", "saved.json", "--repeats", "1", *map(str, arguments)])
        except SystemExit as exit:
            status = exit.code
        out, err = capsys.readouterr()
        path = tmp_path / "saved.json"
        saved = json.loads(path.read_text()) if path.exists() else None
        return SimpleNamespace(status=status, out=out, err=err, saved=saved)

    return run


class Completions(BaseHTTPRequestHandler):
    """Streams as llama.cpp does. `server.before(body)` may return a status to fail with."""

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.calls.append(SimpleNamespace(path=self.path, key=self.headers["Authorization"], body=body))
        status = self.server.before(body) or 200
        events = [
            {"choices": [{"delta": {"role": "assistant", "content": None}}]},
            *({"choices": [{"delta": {"content": word}}]} for word in ("seed ", str(body["seed"]))),
            {"choices": [{"delta": {}, "finish_reason": "stop"}]},
            {
                "choices": [],
                "usage": {"completion_tokens": 3, "prompt_tokens": 10},
                "timings": {"predicted_n": 3, "cache_n": 9 * body.get("cache_prompt", True)},
            },
        ]
        stream = "".join(f"data: {json.dumps(event)}\n\n" for event in events) + "data: [DONE]\n\n"
        self.send_response(status)
        self.end_headers()
        self.wfile.write(stream.encode() if status == 200 else b'{"error": {"message": "out of\\nmemory"}}')

    def log_message(self, *arguments):
        pass


@pytest.fixture
def peer():
    with ThreadingHTTPServer(("127.0.0.1", 0), Completions) as server:
        server.url, server.calls, server.before = f"http://127.0.0.1:{server.server_port}", [], lambda body: None
        server.handle_error = lambda *arguments: None  # A client that is interrupted hangs up.
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()
