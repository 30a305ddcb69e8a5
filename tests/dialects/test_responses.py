import json

import openai
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import BaseModel, TypeAdapter

from foredraft.decoding.errors import GenerationError

PATH = "/v1/responses"
CITY = {"type": "object", "properties": {"city": {"type": "string"}}}
WEATHER = {"type": "function", "name": "weather", "parameters": CITY, "strict": False}
CLOCK = {"type": "function", "name": "time", "parameters": None, "strict": None}
GRAMMAR = {"type": "grammar", "syntax": "lark", "definition": "start: HUNK+"}
PATCH = {"type": "custom", "name": "patch", "description": "Edits.", "format": GRAMMAR}
MAPS = {"type": "namespace", "name": "maps", "description": "Of the world.", "tools": [WEATHER, PATCH]}
ASK = {"model": "tiny", "input": "Kraków?", "tools": [WEATHER, CLOCK]}
EVENT = TypeAdapter(ResponseStreamEvent)


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments}, ensure_ascii=False)}\n</tool_call>"


TURN = f"<think>Which city?</think>Wait.{call('weather', city='Kraków')}{call('time')}"


def text_of(item):
    return item["content"][0]["text"] if "content" in item else item.get("arguments", item.get("input"))


def streamed(server, body):
    """The final response, once the events are seen to have OpenAI's types and to add up to it."""
    events = server.events(PATH, body)
    for event in events:
        EVENT.validate_python(event)
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    assert events[0]["type"] == "response.created"
    final = events[-1]["response"]
    assert events[-1]["type"] == f"response.{final['status']}"
    added, done = ([e["item"] for e in events if e["type"] == f"response.output_item.{x}"] for x in ("added", "done"))
    assert done == final["output"]
    assert [(item["id"], item.get("call_id")) for item in added] == [(item["id"], item.get("call_id")) for item in done]
    for index, item in enumerate(done):
        deltas = [event for event in events if "delta" in event and event["item_id"] == item["id"]]
        assert all(event["delta"] and event["output_index"] == index for event in deltas)
        assert "".join(event["delta"] for event in deltas) == text_of(item)
    return final


@pytest.mark.parametrize("size", [1, 2, 5, 500])
def test_a_stream_adds_up_to_the_whole_response(front, size):
    server = front(TURN)
    server.engine.sizes = (size,)
    for response in streamed(server, ASK), server.http.post(PATH, json=ASK).json():
        Response.model_validate(response)
        thought, message, first, second = response["output"]
        assert (thought["type"], text_of(thought), text_of(message)) == ("reasoning", "Which city?", "Wait.")
        assert (first["name"], json.loads(first["arguments"])) == ("weather", {"city": "Kraków"})
        assert (second["name"], json.loads(second["arguments"])) == ("time", {})
        assert first["call_id"] != second["call_id"]
        usage = response["usage"]
        assert (usage["input_tokens"], usage["output_tokens"]) == (
            len(server.request.prompt),
            len(server.engine.script),
        )
        assert 0 < usage["output_tokens_details"]["reasoning_tokens"] < usage["output_tokens"]
        assert (response["status"], response["guarantee"]) == ("completed", "SAME_TOKENS")


def test_what_the_package_gathered_from_a_stream_goes_back_as_one_turn(front):
    server = front(TURN)
    with server.responses.stream(**ASK) as stream:
        output = stream.get_final_response().output
    results = [{"type": "function_call_output", "call_id": item.call_id, "output": item.name} for item in output[2:]]
    server.responses.create(**ASK | {"input": [{"role": "user", "content": "Kraków?"}, *output, *results]})
    turns = [f"assistant\n{TURN}", "tool\nweather", "tool\ntime"]
    assert server.prompt.endswith("".join(f"<|start|>{turn}<|end|>\n" for turn in turns) + "<|start|>assistant\n")


def test_a_thought_comes_back_in_its_encrypted_content_alone(front):
    server = front("<think>Hm, é.</think>Yes.")
    thought, _ = server.responses.create(input="So?", include=["reasoning.encrypted_content"]).output

    def prompt_with(packed):
        item = {"type": "reasoning", "summary": [], "content": None, "encrypted_content": packed}
        asked, answered = {"role": "user", "content": "So?"}, {"role": "assistant", "content": "Yes."}
        server.responses.create(input=[asked, item, answered, asked])
        return server.prompt

    assert "assistant\n<think>Hm, é.</think>Yes." in prompt_with(thought.encrypted_content)
    assert "assistant\nYes." in prompt_with("gAAAAfromAnotherServer")
    with pytest.raises(openai.BadRequestError, match=r"input\.1\.encrypted_content: is not as this server gave it"):
        prompt_with(thought.encrypted_content[:-1])


@pytest.mark.parametrize("size", [1, 3])
@pytest.mark.parametrize("ascii_only", [False, True])
def test_custom_and_namespaced_tools_make_a_round_trip(front, size, ascii_only):
    patch = '*** "a\\b"\n+é 🙂\n'
    written = json.dumps({"name": "maps__patch", "arguments": {"input": patch}}, ensure_ascii=ascii_only)
    server = front(f"{call('maps__weather', city='Rome')}<tool_call>\n{written}\n</tool_call>{call('patch', input='')}")
    server.engine.sizes = (size,)
    ask = ASK | {"tools": [MAPS, PATCH]}
    output = streamed(server, ask)["output"]
    assert [(item["type"], item.get("namespace"), item["name"], text_of(item)) for item in output] == [
        ("function_call", "maps", "weather", '{"city": "Rome"}'),
        ("custom_tool_call", "maps", "patch", patch),
        ("custom_tool_call", None, "patch", ""),
    ]
    assert server.prompt.count("Of the world.") == 1
    assert "start: HUNK+" in server.prompt

    bare = [{name: value for name, value in item.items() if name not in ("id", "status")} for item in output]
    results = [{"type": f"{item['type']}_output", "call_id": item["call_id"], "output": "ok"} for item in output]
    server.responses.create(**ask | {"input": [{"role": "user", "content": "Go."}, *bare, *results]})
    assert call("maps__weather", city="Rome") + call("maps__patch", input=patch) in server.prompt


def test_a_custom_tool_gets_other_arguments_as_they_were_written(front):
    (item,) = streamed(front(call("patch", diff="x")), ASK | {"tools": [PATCH]})["output"]
    assert item["input"] == '{"diff": "x"}'


def test_a_hosted_tool_is_not_shown(front, caplog):
    server = front()
    response = server.responses.create(**ASK | {"tools": [{"type": "web_search"}, WEATHER]})
    assert [tool.type for tool in response.tools] == ["function"]
    assert "web_search" not in server.prompt
    assert "never called: 'web_search'" in caplog.text


def test_a_reply_that_is_cut_anywhere_is_incomplete_and_can_be_sent_back(front):
    server = front(TURN)
    cut_kinds = set()
    for limit in range(1, len(server.engine.script), 5):
        response = streamed(server, ASK | {"max_output_tokens": limit})
        assert (response["status"], response["incomplete_details"]) == ("incomplete", {"reason": "max_output_tokens"})
        cut_kinds |= {item["type"] for item in response["output"] if item["status"] == "incomplete"}
        user = {"role": "user", "content": "Go on."}
        server.responses.create(**ASK | {"input": [user, *response["output"], user]}, max_output_tokens=1)
    assert cut_kinds == {"reasoning", "message", "function_call"}


def test_system_messages_stay_in_place(front):
    server = front()
    said = [("user", "a"), ("user", "b"), ("assistant", "c"), ("developer", "d"), ("user", "e")]
    server.responses.create(instructions="s", input=[{"role": role, "content": text} for role, text in said])
    turns = ["system\ns", "user\na\n\nb", "assistant\nc", "system\nd", "user\ne"]
    assert server.prompt.startswith("".join(f"<|start|>{turn}<|end|>\n" for turn in turns))


def test_typed_output_runs_under_a_grammar_beside_tools(front):
    class Place(BaseModel):
        altitude: int

    server = front('{"altitude": 219}')
    response = server.responses.parse(**ASK, text_format=Place)
    assert (response.output_parsed, response.text.format.name) == (Place(altitude=219), "Place")
    assert "altitude" in server.request.grammar
    assert "weather" in server.request.grammar


def test_the_choice_of_tools_reaches_the_grammar_and_the_prompt(front):
    server = front(TURN)
    named = {"type": "function", "name": "weather"}
    streamed(server, ASK | {"tool_choice": named})
    assert ("weather" in server.request.grammar, "time" in server.request.grammar) == (True, False)
    streamed(server, ASK | {"tool_choice": {"type": "allowed_tools", "mode": "auto", "tools": [named]}})
    assert ("weather" in server.prompt, "time" in server.prompt) == (True, False)
    streamed(server, ASK | {"tool_choice": "none"})
    assert "weather" not in server.prompt
    one = streamed(server, ASK | {"parallel_tool_calls": False})
    assert [item["type"] for item in one["output"]].count("function_call") == 1


def test_options_reach_the_request(front):
    server = front(served_model_name="mine")
    own = {"seed": 7, "top_k": 5, "speculation": {"mode": "off"}, "cache_salt": "s", "date": "2031-05-17"}
    response = server.responses.create(input="a", temperature=0.5, reasoning={"effort": "none"}, extra_body=own)
    sampling = server.request.sampling
    assert (sampling.seed, sampling.top_k, sampling.temperature, server.request.cache_salt) == (7, 5, 0.5, "s")
    assert server.request.speculation.mode.value == "off"
    assert server.prompt.endswith("<think></think>")
    assert (response.model, response.seed, response.date) == ("mine", 7, "2031-05-17")


def test_a_request_as_codex_makes_it_is_understood_in_full(front, caplog):
    def message(role, text):
        return {"type": "message", "id": "msg_1", "role": role, "content": [{"type": "input_text", "text": text}]}

    body = {
        "model": "tiny",
        "input": [message("developer", "Code."), message("developer", "Take care."), message("user", "Hi.")],
        "tools": [WEATHER, PATCH, MAPS, {"type": "web_search", "external_web_access": False}],
        "tool_choice": "auto",
        "parallel_tool_calls": True,
        "reasoning": {"summary": "auto"},
        "store": False,
        "include": ["reasoning.encrypted_content"],
        "prompt_cache_key": "a-session",
        "client_metadata": {"turn": "1"},
    }
    assert text_of(streamed(front(), body)["output"][0]) == "Sunny."
    assert "unknown field" not in caplog.text


def test_an_overflow_fails_the_stream_with_the_code_that_codex_knows(front):
    server = front(context_length=64)
    *_, error, failed = server.events(PATH, {"input": "long " * 100})
    assert (error["type"], failed["type"]) == ("error", "response.failed")
    assert failed["response"]["error"]["code"] == "context_length_exceeded"
    with pytest.raises(openai.BadRequestError, match="too long"):
        server.responses.create(input="long " * 100)


def test_a_failure_within_a_call_does_not_hand_the_call_over(front):
    server = front(call("weather", city="Llanfairpwllgwyngyll"))
    server.engine.sizes, server.engine.failure = (len(server.engine.script) - 8,), GenerationError("it broke")
    events = server.events(PATH, ASK)
    for event in events:
        EVENT.validate_python(event)
    assert "response.output_item.done" not in [event["type"] for event in events]
    assert [item["status"] for item in events[-1]["response"]["output"]] == ["incomplete"]
    with pytest.raises(openai.APIError, match="it broke"):
        list(server.responses.create(**ASK, stream=True))


@pytest.mark.parametrize(
    ("fields", "param", "told"),
    [
        ({"previous_response_id": "resp_1", "input": None}, "previous_response_id", "stores no conversations"),
        ({"conversation": "conv_1"}, "conversation", "stores no conversations"),
        ({"input": [{"type": "item_reference", "id": "msg_1"}]}, "input.0", "stores no conversations"),
        ({"background": True}, "background", "stores no responses"),
        ({"truncation": "auto"}, "truncation", "never shortens"),
        ({"include": ["message.output_text.logprobs"]}, "include", "no logprobs"),
        ({"text": {"verbosity": "low"}}, "text.verbosity", "medium"),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format.schema", "required"),
        ({"max_tokens": 5}, "max_tokens", "/v1/chat/completions"),
        ({"max_output_tokens": 0}, "max_output_tokens", "1"),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "input.0.content.0", "only text"),
        ({"input": [{"type": "function_call", "name": "f", "arguments": ""}]}, "input.0.call_id", "required"),
        ({"input": [{"type": "web_search_call"}]}, "input.0", "'web_search_call' is not supported"),
        ({"input": [{"type": ["message"]}]}, "input.0", "needs a type"),
        ({"input": [3]}, "input.0", "an object"),
        ({"tools": [{"type": "web_search"}, {"type": "local_shell"}]}, "tools.1", "'local_shell' is not supported"),
        ({"tool_choice": {"type": "web_search"}}, "tool_choice", "'web_search' is not supported"),
        ({"tool_choice": {"type": "allowed_tools", "tools": [{"type": "custom", "name": "f"}]}}, "tool_choice", "'f'"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(front, fields, param, told):
    server = front()
    response = server.http.post(PATH, json=ASK | fields | {"stream": True})
    error = response.json()["error"]
    assert (response.status_code, error["param"], server.engine.requests) == (400, param, [])
    assert told in error["message"]


def test_no_response_can_be_fetched(front):
    server = front()
    response = server.responses.create(input="a", store=True)
    assert response.store is False
    with pytest.raises(openai.NotFoundError, match="stores no responses"):
        server.responses.retrieve(response.id)
