"""`foredraft audit --url`, against providers on loopback."""

import json
from pathlib import Path

import pytest

from foredraft.cluster.addresses import free_ports
from foredraft.tools.audit.formats import TASKS

FEW = ("--requests", 6, "--max-tokens", 4, "--save", "samples.jsonl")
TEXT_ONLY = ("--format-checks", 0, "--seed", 1)


def error(status, message, **headers):
    return status, {"error": {"message": message}}, headers


def saved():
    return [json.loads(line) for line in Path("samples.jsonl").read_text().splitlines()]


def test_neutral_settings_are_sent_and_the_samples_score_again_alike(audit, provider):
    first = audit("--url", provider.url, *TEXT_ONLY, "--requests", 60)
    assert (first.status, first.result["verdict"], len(provider.calls)) == (0, "consistent", 60)
    assert "top-k 50" in first.out and "not ruled out" not in first.out
    assert len({call.body["seed"] for call in provider.calls}) == 60
    (path,) = Path().glob("audit-*.jsonl")
    header, *lines = path.read_text().splitlines()
    path.write_text("\r\n".join([header, *reversed(lines), '{"kind": "te']), encoding="utf-8-sig")
    again = audit("--samples", path)
    assert (again.status, again.out, again.result) == (0, first.out, first.result)
    assert "half a line" in again.err and len(provider.calls) == 60


def test_a_default_that_cannot_be_turned_off_is_a_hidden_top_k_even_in_chat(audit, provider):
    def before(call):
        if call.path == "/v1/completions":
            return error(404, "no such route")
        return error(400, "unknown field") if "top_k" in call.body else None

    provider.before = before
    run = audit("--url", provider.url, *TEXT_ONLY, "--requests", 20)
    assert (run.status, run.result["cause"]["kind"], run.result["replies"]) == (3, "top_k", 20)
    assert "a hidden top-k 10; the requests left top_k to the endpoint's default" in run.out
    assert provider.calls[-1].body["top_p"] == 1


@pytest.mark.parametrize(
    ("system", "doubt", "if_trusted"),
    [
        ("You are the provider's own assistant, so say so.", "counts", 4),
        ("9" * 26, "same length", 3),
    ],
)
def test_another_chat_template_is_no_accusation(audit, provider, model, system, doubt, if_trusted):
    provider.template = lambda messages: model.tokenizer.encode_chat([messages[0] | {"content": system}, messages[1]])
    run = audit("--url", provider.url, *TEXT_ONLY, "--api", "chat", "--requests", 24, "--save", "samples.jsonl")
    assert run.result["p_value"] < 0.01  # It does show in the text.
    assert run.status == 4 and doubt in run.result["reasons"][0]
    assert audit("--samples", "samples.jsonl", "--trust-template").status == if_trusted


def test_rate_limits_cost_nothing_and_errors_come_out_of_the_budget(audit, provider):
    script = [error(429, "slow down", **{"Retry-After": "0.01"}), None, error(503, "busy"), None, (200, b"<html>", {})]
    provider.before = lambda call: script.pop(0) if script else None
    run = audit("--url", provider.url, *FEW, "--concurrency", 1)
    assert (run.status, len(provider.calls), run.result["replies"]) == (4, 7, 4)
    assert [line["kind"] for line in saved()[1:]] == ["text", "text", "failure", "text", "text"]
    assert "a malformed reply" in run.result["failures"][0]


def test_what_came_before_an_outage_is_kept_and_scored(audit, provider):
    provider.before = lambda call: error(402, "no credit") if len(provider.calls) > 3 else None
    run = audit("--url", provider.url, *FEW, "--requests", 50, "--concurrency", 1)
    assert (run.status, run.result["replies"], len(provider.calls)) == (4, 3, 8)
    assert "5 failures in a row" in run.err and "no credit" in run.out


@pytest.mark.parametrize(
    ("reply", "message"),
    [
        ((200, b"\xff<html>", {}), "a malformed reply from"),
        ((200, {"choices": []}, {}), "choices: List should have at least 1 item"),
        ((200, {"choices": [{}]}, {}), "neither text nor a message"),
        (error(307, "", Location="/elsewhere"), "a redirect, which is not followed"),
        (error(401, "the key s3cret is wrong\x1b[2J"), "the key [key] is wrong\\x1b[2J"),
        (error(429, "tomorrow", **{"Retry-After": "Fri, 01 Jan 2100 00:00:00 GMT"}), "asks for a pause"),
        (error(429, "never"), "HTTP 429"),
    ],
)
def test_an_endpoint_that_gives_no_reply_is_an_error(audit, provider, monkeypatch, reply, message):
    monkeypatch.setenv("THEIR_KEY", "s3cret\n")
    provider.before = lambda call: reply
    run = audit("--url", provider.url, *FEW, "--api-key-env", "THEIR_KEY")
    assert (run.status, list(Path().iterdir())) == (1, []) and message in run.err
    assert {(call.path, call.key) for call in provider.calls} == {("/v1/completions", "Bearer s3cret")}


def test_an_unreachable_endpoint_is_an_error(audit):
    run = audit("--url", f"http://127.0.0.1:{free_ports(1)[0]}", *FEW)
    assert run.status == 1 and "error: cannot connect to" in run.err


def test_no_key_is_sent_unless_named_and_none_is_saved(audit, provider, monkeypatch):
    for name in ("FOREDRAFT_API_KEY", "OPENAI_API_KEY"):
        monkeypatch.setenv(name, "s3cret")
    audit("--url", provider.url, "--requests", 1)
    assert [call.key for call in provider.calls] == [None]
    provider.before = lambda call: error(403, f"{call.key} is spent") if len(provider.calls) > 2 else None
    run = audit("--url", provider.url, *FEW, "--api-key-env", "OPENAI_API_KEY")
    assert "[key] is spent" in run.out and not any("s3cret" in path.read_text() for path in Path().iterdir())


def test_json_and_tool_calls_are_held_against_their_schemas(audit, provider):
    booking = '{"name": "Okafor", "guests": 4, "outdoors": true}'

    def call(name, arguments):
        return {"message": {"tool_calls": [{"function": {"name": name, "arguments": arguments}}]}}

    choices = [
        *({"message": {"content": booking}}, call("book_table", booking)),
        *({"message": {"content": '{"room": "", "degrees": NaN, "unit": "celsius"}'}}, call("set_thermostat", "{}")),
        *({"message": {"content": '{"items": ['}, "finish_reason": "length"}, call("buy", '{"items": []}')),
        *(None, {"message": {"content": "I cannot."}}),
    ]
    assert len(choices) == 2 * len(TASKS)

    def before(call):
        if "messages" in call.body:
            return (200, {"choices": [choice]}, {}) if (choice := choices.pop(0)) else error(400, "no schemas")
        return None

    provider.before = before
    run = audit("--url", provider.url, *FEW, "--requests", 9, "--format-checks", 8, "--concurrency", 1)
    assert "1 of 2 valid (50%), 1 cut short, 1 refused: no schemas" in run.out
    assert "1 of 3 valid (33%), 1 with no call" in run.out
    assert run.result["tool_calls"]["share"] == 1 / 3


def test_our_own_server_takes_every_request(audit, server, tiny_target):
    Path("prompts.txt").write_text("the small model\nnaïve café\nthe small model\n")
    run = audit("--url", server.http_url, *FEW, "--prompts", "prompts.txt", "--format-checks", 1, target=tiny_target)
    assert (run.status, run.result["replies"], run.result["failures"]) == (4, 4, [])
    assert run.result["omitted_settings"] == ["repeat_penalty"] and "only 4 of 5" in run.err
    assert "counts" not in run.result["reasons"][0] and run.result["json_replies"]["refused"] == 0


HEADER = '{"format": "foredraft-samples", "version": 1, "url": "", "model": "", "started": ""}\n'
LINE = '{"kind": "text", "index": 0, "prompt": "a", "temperature": 1, "seed": 0, "text": "b"}\n'


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is not a file of samples"),
        (HEADER.replace("1", "2") + LINE, "is of version 2"),
        (HEADER, "holds no reply"),
        (HEADER + LINE[:30] + "\n" + LINE, "line 2: not a sample"),
        (HEADER + LINE.replace("1", "-1"), "line 2: temperature"),
        (HEADER + LINE + LINE, "line 3: sample 0 is there twice"),
    ],
)
def test_damaged_samples_are_an_error(audit, content, message):
    Path("samples.jsonl").write_text(content)
    run = audit("--samples", "samples.jsonl")
    assert run.status == 1 and message in run.err


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ((), 2, "is required"),
        (("receipt.json", "--url", "URL"), 2, "not allowed with"),
        (("receipt.json", "--level", 0.05), 2, "--level cannot go with a receipt"),
        (("--samples", "old.jsonl", "--seed", 0), 2, "--seed cannot go with --samples"),
        (("--url", "URL", "--drafter", "ngram"), 2, "--drafter cannot go with --url"),
        (("--url", "URL", "--tolerance", 1), 2, "--tolerance cannot go with --url"),
        (("--url", "URL", "--save", "old.jsonl"), 1, "old.jsonl exists"),
        (("--samples", "old.jsonl", "--json", "old.jsonl"), 2, "--json would overwrite the samples file"),
        (("--url", "URL", "--extra-body", '{"temperature": 2}'), 2, "temperature is not for it to set"),
        (("--url", "URL", "--extra-body", '{"top_p": 0.9}'), 2, "that top_p would make an honest endpoint"),
        (("--url", "http://a..invalid/v1"), 2, "must be an http(s) URL"),
        (("--url", "URL", "--api-key-env", "UNSET_KEY"), 1, "must hold a key"),
        (("--url", "URL", "--target", "."), 1, "has no config.json"),
        (("--url", "http://me:s3cret@127.0.0.1"), 2, "holds no key"),
        (("--url", "127.0.0.1:8000"), 2, "must be an http(s) URL"),
    ],
)
def test_a_wrong_command_line_sends_nothing(audit, provider, arguments, status, message):
    Path("old.jsonl").write_text(HEADER + LINE)
    run = audit(*(provider.url if argument == "URL" else argument for argument in arguments))
    assert (run.status, provider.calls) == (status, []) and message in run.err
    assert Path("old.jsonl").read_text() == HEADER + LINE
