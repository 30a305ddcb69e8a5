import json
import logging
import threading
from functools import cache
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import numpy as np
import pytest

from foredraft.cli.main import main
from foredraft.models.loading import load_target
from foredraft.text.tokenizer import Tokenizer
from foredraft.tools.audit.reference import Reference
from support import babbler

load_once = cache(Reference.load)


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    folder = babbler.save(babbler.model(), tmp_path_factory.mktemp("babbler"))
    tokenizer, runner = Tokenizer.load(folder), load_target(folder).runner
    return SimpleNamespace(folder=folder, tokenizer=tokenizer, runner=runner, reference=Reference(tokenizer, runner))


@pytest.fixture
def audit(capsys, monkeypatch, tmp_path, model):
    """Runs the command in this process and in an empty folder. `result` is its JSON, or None."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(logging.getLogger("foredraft"), "handlers", [])
    monkeypatch.setattr("foredraft.tools.audit.endpoint.FIRST_PAUSE_SECONDS", 0.001)
    monkeypatch.setattr(Reference, "load", load_once)

    def run(*arguments, target=model.folder):
        path = tmp_path / "result.json"
        path.unlink(missing_ok=True)
        try:
            status = main(["audit", *map(str, ("--target", target, "--target-threads", 1, "--json", path, *arguments))])
        except SystemExit as exit:
            status = exit.code
        out, err = capsys.readouterr()
        result = json.loads(path.read_text()) if path.exists() else None
        return SimpleNamespace(status=status, out=out, err=err, result=result)

    return run


class Provider(BaseHTTPRequestHandler):
    """Serves the model. `server.before(call)` may return a status, a body and headers to reply with instead."""

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        call = SimpleNamespace(path=self.path, key=self.headers["Authorization"], body=body)
        with self.server.lock:
            self.server.calls.append(call)
            status, reply, headers = self.server.before(call) or (200, self.complete(body), {})
        self.send_response(status)
        for header in headers.items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(reply if isinstance(reply, bytes) else json.dumps(reply).encode())

    def complete(self, body):
        tokenizer, runner = self.server.model.tokenizer, self.server.model.runner
        prompt = self.server.template(body["messages"]) if "messages" in body else tokenizer.encode(body["prompt"])
        top_k = body.get("top_k", self.server.default_top_k)

        def pick(logits, temperatures, noise):
            return babbler.honest(
                np.where(logits >= np.sort(logits)[:, [-top_k]], logits, -np.inf), temperatures, noise
            )

        random = np.random.default_rng(body["seed"])
        (tokens,) = babbler.write(runner, [prompt], [body["temperature"]], body["max_tokens"], random, pick)
        text = tokenizer.decode(tokens)
        choice = {"message": {"content": text}} if "messages" in body else {"text": text}
        choice["finish_reason"] = "stop" if tokens[-1] in tokenizer.eos_ids else "length"
        return {"choices": [choice], "usage": {"prompt_tokens": len(prompt), "completion_tokens": len(tokens)}}

    def log_message(self, *arguments):
        pass


@pytest.fixture
def provider(model):
    with ThreadingHTTPServer(("127.0.0.1", 0), Provider) as server:
        server.url, server.calls, server.before = f"http://127.0.0.1:{server.server_port}", [], lambda call: None
        server.model, server.template, server.default_top_k = model, model.tokenizer.encode_chat, 10
        server.lock = threading.Lock()
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()
