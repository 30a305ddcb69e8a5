import json
import os
import signal
import socket
import sys
import threading
from pathlib import Path

import pytest
import uvicorn

from foredraft.cluster.api.auth import ApiKey
from foredraft.cluster.http.app import build_app
from support.scripted_engine import scripted_service
from support.scripted_front import scripted_front
from support.tiny import CHAT_TEMPLATE
from support.vocabularies import byte_level


def sides(peer, *names):
    return [part for name in names for part in ("--side", f"{name}={peer.url},model={name},cache_prompt=false")]


def test_with_no_side_mode_off_meets_the_default_mode(bench):
    with scripted_front(byte_level(CHAT_TEMPLATE), "a reply") as front:
        result = bench("--server", front.address, "--per-category", 1, "--raw", "--max-tokens", 5)
    assert result.status == 0, result.err
    assert [(side["name"], side["mode"]) for side in result.saved["plan"]["sides"]] == [
        ("off", "off"),
        ("speculative", "auto"),
    ]
    assert len({request.cache_salt for request in front.engine.requests}) == 2 + 2 * 4
    assert result.saved["rows"][1]["figures"]["tokens_per_pass"] == 5 / 2
    assert "4/4" in result.out


@pytest.fixture
def our_url():
    service = scripted_service(byte_level(CHAT_TEMPLATE), "a reply")
    server = uvicorn.Server(uvicorn.Config(build_app(service, ApiKey(None)), log_config=None))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        server.should_exit = True
        thread.join()


@pytest.mark.parametrize("flags", [[], ["--raw"]])
def test_our_two_fronts_count_alike(bench, our_url, flags):
    with scripted_front(byte_level(CHAT_TEMPLATE), "a reply") as front:
        http = f"http={our_url},cache_salt=fresh,speculation.mode=serial"
        result = bench("--side", f"grpc={front.address},mode=serial", "--side", http, *flags)
    over_grpc, over_http = (row["figures"] for row in result.saved["rows"][:2])
    for count in ("tokens", "tokens_per_pass", "acceptance", "ready_share", "cached_share"):
        assert over_http[count] == over_grpc[count] is not None
    assert "8/8" in result.out


def test_sides_take_turns_in_rotating_order_with_the_same_seeds(bench, peer):
    Path("two.txt").write_text("one\ntwo\n")
    result = bench(*sides(peer, "a", "b", "c"), "--prompts", "two.txt", "--repeats", 2)
    order = " ".join(f"{call.body['model']}{call.body['seed']}" for call in peer.calls[3:])
    assert order == "a1 b1 c1 b2 c2 a2 b1 c1 a1 c2 a2 b2"
    assert result.saved["complete"] and "warning" not in result.err


def test_clients_run_at_once_and_sides_never_do(bench, peer):
    Path("two.txt").write_text("one\ntwo\n")
    all_three = threading.Barrier(3, timeout=60)
    peer.before = lambda body: len(peer.calls) > 2 and all_three.wait() and None
    result = bench(*sides(peer, "a", "b"), "--prompts", "two.txt", "--concurrency", 3, "--raw")
    assert [call.body["model"] for call in peer.calls[2:]] == list("aaabbb")
    asked = {(call.body["prompt"], call.body["seed"]) for call in peer.calls[2:]}
    assert asked == {("one", 1), ("two", 2), ("one", 3)}
    assert "3/3" in result.out


def test_what_an_http_side_is_sent(bench, peer, monkeypatch):
    monkeypatch.setenv("PEER_KEY", "secret")
    monkeypatch.setenv("FOREDRAFT_API_KEY", "for another server")
    Path("edit.jsonl").write_text('{"turns": ["Fix it"], "prediction": "x = 1"}')
    result = bench(
        *("--side", f"off={peer.url}/v1/,speculation.mode=off,cache_salt=fresh"),
        *("--side", f'on={peer.url},api_key_env=PEER_KEY,model=7,top_k=0,stop=["a","b"]'),
        *("--prompts", "edit.jsonl", "--temperature", 0.7, "--max-tokens", 9, "--ignore-eos"),
    )
    warm_up, _, off, on = peer.calls
    assert on.body == {
        **{"model": "7", "top_k": 0, "stop": ["a", "b"], "temperature": 0.7, "seed": 1, "top_p": 1, "max_tokens": 9},
        **{"ignore_eos": True, "stream": True, "stream_options": {"include_usage": True}},
        "messages": [{"role": "user", "content": "Fix it"}],
        "prediction": {"type": "content", "content": "x = 1"},
    }
    assert off.body["speculation"] == {"mode": "off"} and "prediction" not in off.body
    assert off.body["cache_salt"] != warm_up.body["cache_salt"]
    assert off.path == on.path == "/v1/chat/completions"
    assert (off.key, on.key) == (None, "Bearer secret") and "secret" not in json.dumps(result.saved)
    assert "warning: side on found prompts in its cache" in result.err


def test_cached_prompts_are_sent_once_untimed(bench, peer):
    Path("two.txt").write_text("one\ntwo\n")
    result = bench("--side", f"a={peer.url}", "--prompts", "two.txt", "--raw", "--cached-prompts")
    assert [call.body["prompt"] for call in peer.calls[1:]] == ["one", "one", "two", "two"]
    assert len(result.saved["batches"]) == 2 and "warning" not in result.err


@pytest.mark.parametrize(
    ("mishap", "status", "said"),
    [
        (lambda: 500, 1, "/v1/chat/completions: out of memory\n"),
        (lambda: os.kill(os.getpid(), signal.SIGINT), 130, "3 of 16 turns\n"),
    ],
)
def test_a_run_cut_short_is_reported_and_saved(bench, peer, mishap, status, said):
    peer.before = lambda body: mishap() if len(peer.calls) == 6 else None
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    result = bench(*sides(peer, "a", "b"))
    signal.signal(signal.SIGINT, inherited)
    assert result.status == status and result.err.endswith(said)
    assert [batch["side"] for batch in result.saved["batches"]] == ["a", "b", "b"]
    assert not result.saved["complete"] and "1/1" in result.out


def test_names_stay_text(bench, peer):
    rows = [{"turns": ["?"], "category": category} for category in ("[red]$\\x$", "\x1b[2J\nx")]
    Path("odd.jsonl").write_text("\n".join(map(json.dumps, rows)))
    odd_sides = ("--side", f"_a={peer.url}", "--side", f"[/b]={peer.url}")
    result = bench(*odd_sides, "--prompts", "odd.jsonl", "--plot", "plot.svg")
    for name in ("[red]$\\x$", "\\x1b[2J\\nx", "_a", "[/b]"):
        assert name in result.out and f"<!-- {name} -->" in Path("plot.svg").read_text()


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--side URL", "NAME=ADDRESS"),
        ("--side b=localhost", "neither HOST:PORT nor"),
        ("--side a=URL", "two sides are named a"),
        ("--side b=HOST,mode=fast", "mode must be one of"),
        ("--side b=HOST,top_k=0", "not top_k"),
        ("--side b=URL,mode=off", "speculation.mode"),
        ("--side b=URL,temperature=1", "set by the benchmark"),
        ("--side b=URL,top_k=0,min_p", "value of top_k"),
        ("--side b=URL,api_key=secret", "api_key_env=NAME"),
        ("--side b=URL,api_key_env=NO_SUCH_VARIABLE", "must hold a key"),
        ("--side b=URL,cache_prompt=False --cached-prompts", "turns off the cache"),
        ("--server HOST", "not allowed with"),
        ("--temperature 0,nan", "'nan' is not a number"),
        ("--concurrency 1 0", "'0' is not a whole number"),
        ("--max-prompt-chars 1", "every prompt is longer"),
        ("--json missing/out.json", "cannot write missing/out.json"),
        ("--json a.png --plot ./a.png", "would overwrite the json file"),
        ("--plot plot.txt", ".png or .svg"),
    ],
)
def test_bad_flags_are_refused_before_any_request(bench, peer, flags, cause):
    flags = flags.replace("URL", peer.url).replace("HOST", peer.url.removeprefix("http://"))
    result = bench(*sides(peer, "a"), *flags.split())
    assert result.status != 0 and cause in result.err and result.err.count("\n") == 1
    assert not peer.calls and not list(Path().iterdir())


def test_a_plot_is_refused_without_matplotlib(bench, peer, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    result = bench(*sides(peer, "a"), "--plot", "plot.png")
    assert "foredraft[plot]" in result.err and not peer.calls
