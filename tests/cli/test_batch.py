"""`foredraft batch` against the real HTTP front on a port, over the scripted engine."""

import asyncio
import json
import socket
import threading
from functools import partial
from types import SimpleNamespace

import pytest
import uvicorn
from starlette.responses import JSONResponse

from foredraft.cluster.api.auth import ApiKey
from foredraft.cluster.http.app import build_app
from foredraft.decoding.errors import ForedraftError
from foredraft.tools.batch import sender
from foredraft.tools.batch.jobs import read_jobs
from foredraft.tools.batch.journal import open_journal
from support import vocabularies
from support.scripted_engine import scripted_service


@pytest.fixture(scope="module")
def listener():
    """It serves whatever app is put in `listener.app`."""
    listener = SimpleNamespace(app=None)

    async def app(scope, receive, send):
        await listener.app(scope, receive, send)

    server = uvicorn.Server(uvicorn.Config(app, lifespan="off", log_config=None, access_log=False))
    with socket.create_server(("127.0.0.1", 0)) as port:
        listener.address = f"127.0.0.1:{port.getsockname()[1]}"
        thread = threading.Thread(target=server.run, args=([port],))
        thread.start()
        yield listener
        server.should_exit = True
        thread.join()


@pytest.fixture
def batch(listener, foredraft, tmp_path, monkeypatch):
    """A reply repeats its prompt. The first calls get `batch.statuses`, and each one awaits `batch.gate()`."""
    monkeypatch.setattr(sender, "Endpoint", partial(sender.Endpoint, longest_pause=0))
    tokenizer = vocabularies.byte_level()
    service = scripted_service(tokenizer, lambda request: [*request.prompt, min(tokenizer.eos_ids)])
    batch = SimpleNamespace(input=tmp_path / "in.jsonl", output=tmp_path / "out.jsonl", engine=service.engine)
    batch.statuses, batch.gate, batch.front = [], partial(asyncio.sleep, 0), build_app(service, ApiKey(None))

    async def app(scope, receive, send):
        if scope["method"] == "POST":
            await batch.gate()
            if batch.statuses and (status := batch.statuses.pop(0)) != 200:
                await JSONResponse({"error": {"message": "not now"}}, status)(scope, receive, send)
                return
        await batch.front(scope, receive, send)

    def run(lines=None, *flags):
        if lines is not None:
            batch.input.write_text(
                "".join(f"{each if isinstance(each, str) else json.dumps(each)}\n" for each in lines)
            )
        service.engine.requests.clear()
        return foredraft("batch", batch.input, "-o", batch.output, "--server", listener.address, *flags)

    listener.app, batch.run, batch.service = app, run, service
    batch.results = lambda: [json.loads(line) for line in batch.output.read_text().splitlines()]
    batch.texts = lambda: [each["response"]["body"]["choices"][0]["text"] for each in batch.results()]
    return batch


def line(name, **body):
    return {"custom_id": name, "method": "POST", "url": "/v1/completions", "body": {"prompt": name} | body}


ABC = [line("a"), line("b"), line("é\u2028")]
TEXTS = [each["custom_id"] for each in ABC]


def test_every_line_gets_its_result_in_order(batch):
    chat = line("chat") | {"url": "/v1/chat/completions", "body": {"messages": [{"role": "user", "content": "hi"}]}}
    bad = ['{"custom_id": "cut', [], line("x") | {"url": "/v1/embeddings"}, line("y", stream=True), "[" * 100_000]
    ran = batch.run([line("a"), "", chat, line("other", model="gpt-4o"), *bad, line("z")])
    first, chatted, refused, *unsent, last = batch.results()
    assert (ran.status, ran.out) == (3, "") and "3 of 9 lines answered; the first failure: line 4 got" in ran.err
    assert [each["response"]["body"]["choices"][0]["text"] for each in (first, last)] == ["a", "z"]
    assert (chatted["error"], chatted["response"]["body"]["object"]) == (None, "chat.completion")
    assert (refused["response"]["status_code"], refused["error"]["code"]) == (404, "model_not_found")
    assert [(each["custom_id"], each["response"]) for each in unsent] == [
        (n, None) for n in (None, None, "x", "y", None)
    ]
    assert [each["error"]["message"][:6] for each in unsent] == [f"line {number}" for number in range(5, 10)]


def test_a_file_that_was_cut_at_any_byte_resumes_to_the_same_results(batch):
    batch.run(ABC)
    whole, jobs = b"".join(reversed(batch.output.read_bytes().splitlines(keepends=True))), read_jobs(batch.input)
    second = whole.index(b"\n") + 1
    for size in [*range(25), *range(second - 3, second + 25), second + 200, len(whole) - 1]:
        batch.output.write_bytes(whole[:size])
        with open_journal(batch.output, jobs) as journal:
            assert journal.done == len(batch.results()) == whole[: size + 1].count(b"\n")
    batch.output.write_bytes(whole[: second + 200])
    assert batch.run().status == 0
    assert (batch.texts(), len(batch.engine.requests)) == (TEXTS, 2)
    assert batch.output.read_bytes().endswith(whole[:second])
    assert sorted(path.name for path in batch.output.parent.iterdir()) == ["in.jsonl", "out.jsonl"]


def test_a_requests_id_is_the_one_that_stored_results_have(tmp_path):
    (tmp_path / "in.jsonl").write_text(json.dumps(line("a")))
    assert read_jobs(tmp_path / "in.jsonl")[0].id == "batch_req_4e83d7ef8608652e1840597dad645f06"


def test_a_finished_batch_needs_no_server(batch, foredraft):
    batch.run(ABC)
    assert foredraft("batch", batch.input, "-o", batch.output, "--target", "/no/model").status == 0


def test_only_new_and_failed_lines_are_sent_again(batch):
    batch.run([line("a"), line("b", top_p=7), "{"])
    assert batch.run([line("new"), line("b"), line("a")]).status == 0
    assert (batch.texts(), len(batch.engine.requests)) == (["new", "b", "a"], 2)


@pytest.mark.parametrize("edited", [[line("a"), line("b", seed=1)], [line("a")]], ids=["changed", "removed"])
def test_a_result_whose_request_has_changed_is_noticed(batch, edited):
    batch.run(ABC[:2])
    before, ran = batch.output.read_bytes(), batch.run(edited)
    assert (ran.status, batch.output.read_bytes()) == (1, before) and "'b' that the input has changed" in ran.err


def test_another_model_is_noticed(batch):
    batch.run(ABC[:1])
    batch.engine.info.fingerprint = "another"
    assert "more than one model" in batch.run(ABC).err


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_that_were_saved_again_are_the_same_files(batch, encoding):
    batch.run(ABC[:2])
    batch.output.write_text(batch.output.read_text().strip(), "utf-8-sig", newline="\r\n")
    spelled = (json.dumps(each, ensure_ascii=False, separators=(",", ":")) for each in ABC)
    batch.input.write_text("\n".join(spelled), encoding, newline="\r\n")
    assert (batch.run().status, batch.texts(), len(batch.engine.requests)) == (0, TEXTS, 1)


@pytest.mark.parametrize("content", ["my notes", "my notes\n", '{"id": "mine"}\n', '{"id": "batch_req_0\n\n'])
def test_another_file_is_never_overwritten(batch, content):
    batch.output.write_text(content)
    assert "line 1: not a result" in batch.run(ABC).err
    assert batch.output.read_text() == content


@pytest.mark.parametrize(
    ("lines", "flags", "status", "cause"),
    [
        ([], [], 1, "holds no requests"),
        ([line("a"), line("b"), line("a")], [], 1, "'a' twice, on lines 1 and 3"),
        (["[", '"a"]'], [], 1, "no line that can be sent: line 1 is not JSON"),
        (ABC, ["--target", "a/b"], 2, "--target cannot go with --server"),
        (ABC, ["-o", "/dev/null"], 1, "not a regular file"),
        (ABC, ["-o", "in.jsonl"], 2, "would overwrite the input"),
    ],
)
def test_what_is_refused_before_anything_is_sent(batch, monkeypatch, lines, flags, status, cause):
    monkeypatch.chdir(batch.input.parent)
    ran = batch.run(lines, *flags)
    assert (ran.status, ran.err.count("\n"), batch.output.exists()) == (status, 1, False) and cause in ran.err


def test_two_runs_never_share_a_file(batch):
    batch.run(ABC)
    jobs = read_jobs(batch.input)
    with open_journal(batch.output, jobs), pytest.raises(ForedraftError, match="another batch is writing"):
        open_journal(batch.output, jobs).__enter__()


def test_a_slow_reply_holds_up_no_other(batch):
    arrived, all_arrived = [], asyncio.Event()

    async def gate():
        arrived.append(None)
        if len(arrived) == 1:
            await asyncio.wait_for(all_arrived.wait(), 60)
        elif len(arrived) == 6:
            all_arrived.set()

    batch.gate = gate
    assert batch.run([line(name) for name in "abcdef"], "--concurrency", 2).status == 0
    assert (batch.texts(), len(arrived)) == (list("abcdef"), 6)


def test_a_busy_server_is_asked_again_and_a_failing_request_three_times(batch):
    batch.statuses = [429, 503, 429, 500, 200, 500, 500, 500]
    assert batch.run(ABC, "--concurrency", 1).status == 3
    assert [each["response"]["status_code"] for each in batch.results()] == [200, 500, 200]


def test_a_server_that_stays_down_ends_the_run_and_loses_nothing(batch, monkeypatch):
    monkeypatch.setattr(sender, "Endpoint", partial(sender.Endpoint, patience=0))
    batch.statuses = [200, 503]
    ran = batch.run(ABC, "--concurrency", 1)
    assert (ran.status, batch.texts()) == (1, ["a"]) and "has been down" in ran.err
    assert (batch.run().status, batch.texts()) == (0, TEXTS)


def test_the_key_is_sent_and_a_wrong_one_ends_the_run(batch, monkeypatch):
    batch.front = build_app(batch.service, ApiKey("sesame"))
    assert "refuses the caller" in batch.run(ABC).err and batch.results() == []
    monkeypatch.setenv("FOREDRAFT_API_KEY", "sesame\n")
    assert batch.run().status == 0
