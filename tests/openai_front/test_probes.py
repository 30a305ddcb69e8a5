"""What tools try before they generate, and what they send out of habit."""

from importlib.metadata import version

import pytest

from foredraft.cluster import limits
from support import tiny, vocabularies

CHAT = "/v1/chat/completions"
HELLO = {"role": "user", "content": "Hello"}
HINT = {"cache_control": {"type": "ephemeral"}}


def test_the_version_needs_no_key_and_the_tokenizer_does(front):
    http = front(key="sesame").http
    assert http.get("/version").json() == {"version": version("foredraft")}
    for response in http.post("/tokenize"), http.post("/detokenize"), http.get("/tokenizer_info"):
        assert response.status_code == 401


@pytest.mark.parametrize("prompt", ["ab a é", "<s>ab", ""])
@pytest.mark.parametrize("add", [True, False])
def test_tokenize_gives_the_tokenizers_own_ids(front, prompt, add):
    http, pretrained = front([2], tokenizer=vocabularies.sentencepiece()).http, vocabularies.pretrained_sentencepiece()
    ids = pretrained.encode(prompt, add_special_tokens=add and not prompt.startswith("<s>"))
    reply = http.post("/tokenize", json={"prompt": prompt, "add_special_tokens": add}).json()
    assert reply == {"tokens": ids, "count": len(ids), "max_model_len": 2048, "token_strs": None}
    assert http.post("/detokenize", json={"tokens": ids}).json() == {"prompt": pretrained.decode(ids)}


def test_tokenize_gives_a_chats_prompt(front):
    server = front()
    chat = {"messages": [HELLO, {"role": "assistant", "content": "Hi"}], "continue_final_message": True}
    reply = server.http.post("/tokenize", json=chat | {"return_token_strs": True}).json()
    server.http.post(CHAT, json=chat)
    assert tuple(reply["tokens"]) == server.engine.requests[0].prompt
    assert "".join(reply["token_strs"]) == "<|start|>user\nHello<|end|>\n<|start|>assistant\nHi"
    settings = server.http.get("/tokenizer_info").json()
    assert (settings["eos_token"], settings["chat_template"]) == ("<|end|>", tiny.CHAT_TEMPLATE)


@pytest.mark.parametrize(
    ("path", "body", "told"),
    [
        ("/tokenize", {}, "prompt"),
        ("/tokenize", {"prompt": "a", "messages": [HELLO]}, "messages: cannot go with a prompt"),
        ("/tokenize", {"messages": [HELLO], "add_special_tokens": True}, "add_special_tokens"),
        ("/tokenize", {"prompt": "a", "model": "other"}, "not served here"),
        ("/detokenize", {"tokens": [5, 320]}, "token id 320"),
        ("/detokenize", {"tokens": [-1]}, "token id -1"),
        ("/detokenize", {"tokens": [1] * 11}, "the limit is 50"),
    ],
)
def test_the_tokenizers_routes_name_a_fault(front, monkeypatch, path, body, told):
    monkeypatch.setattr(limits, "MAX_PROMPT_CHARS", 50)
    assert told in front().http.post(path, json=body).json()["error"]["message"]


def test_a_prompt_that_fills_the_context_has_its_own_code(front):
    http = front().http
    for path, body in (
        (CHAT, {"messages": [{"role": "user", "content": "x" * 3000}]}),
        ("/v1/completions", {"prompt": ["x", [5] * 2048]}),
    ):
        response = http.post(path, json=body)
        assert (response.status_code, response.json()["error"]["code"]) == (400, "context_length_exceeded")


def test_other_servers_ways_to_leave_an_option_unset(front):
    tokenizer = vocabularies.byte_level(generation={"top_k": 7, "top_p": 0.5})
    server = front(tokenizer=tokenizer, default_max_tokens=33)
    unset = {"seed": -1, "top_k": -1, "max_tokens": -1, "stop": "", "top_p": 0, "logit_bias": []}
    for path, body in (CHAT, {"messages": [HELLO]}), ("/v1/completions", {"prompt": "a", "logprobs": False}):
        assert server.http.post(path, json=body | unset).status_code == 200
    first, second = server.engine.requests
    assert first.sampling.seed != second.sampling.seed
    for each in first, second:
        assert (each.sampling.top_k, each.sampling.temperature, each.max_tokens, each.logprobs) == (0, 0, 33, None)


def test_fields_that_cannot_change_the_reply_change_nothing(front):
    server = front(template=vocabularies.TAGGED_TOOLS)
    tool = {"type": "function", "function": {"name": "f"}}
    plain = {"messages": [HELLO], "tools": [tool], "seed": 1}
    message = {"role": "user", "content": [{"type": "text", "text": "Hello"} | HINT], "type": "text"} | HINT
    wordy = {"messages": [message], "tools": [tool | HINT], "seed": 1, "priority": 0, "prompt_cache_retention": "24h"}
    for body in plain, wordy | {"skip_special_tokens": True, "length_penalty": 1.0}:
        assert server.http.post(CHAT, json=body).status_code == 200
    first, second = (vars(request) | {"id": ""} for request in server.engine.requests)
    assert first == second


def test_usage_can_come_with_every_event(front):
    options = {"stream": True, "stream_options": {"include_usage": True, "continuous_usage_stats": True}}
    events = list(front("xyz", sizes=(1,)).client.chat.completions.create(model="tiny", messages=[HELLO], **options))
    assert [event.usage.completion_tokens for event in events] == [1, 1, 2, 3, 4, 4]
    assert len({event.usage.prompt_tokens for event in events}) == 1


def test_replies_bear_the_served_name(front):
    client = front(served_model_name="harbour").client
    assert client.chat.completions.create(model="tiny", messages=[HELLO]).model == "harbour"
    assert [model.id for model in client.models.list()] == ["harbour"]
