"""Which of a folder's chat templates make a tool round trip, and have their reasoning split off.

    python benchmarks/chat_templates.py llama.cpp/models/templates

No model runs. The reply is what the template itself writes for an assistant's turn, or what we write for one that
leaves that to its caller. The tokenizer is the tests' tiny one, with what looks like a control token added as one.
"""

import argparse
import re
import sys
from collections import Counter
from dataclasses import replace
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from foredraft.cluster.api.chat import Chat, Reasoning, Tool, ToolChoice
from foredraft.cluster.api.reply_plan import rendering_of
from foredraft.decoding.errors import InvalidRequestError
from foredraft.text.chat.template import Rendering
from foredraft.text.tokenizer import Tokenizer
from support.formats import allows, matcher_for, plan_of, read_at_every_cut, tokenizer_with

CONTROL_TOKEN = re.compile(r'<\|[\w:"|]+\|>|<\|\w+>|<\w+\|>|<｜[\w▁:]+｜>|\[/?[A-Z_]{4,}\]')
ADDED_TOKENS = ["<think>", "</think>", "<tool_call>", "</tool_call>", "｜DSML｜"]
# These templates never spell the token that their model opens a call with.
UNSPELLED = {"LFM": ["<|tool_call_start|>", "<|tool_call_end|>"]}

PROPERTIES = {"port": "string", "days": "integer", "units": "object"}
PARAMETERS = {
    "type": "object",
    "properties": {key: {"type": kind, "description": "As named."} for key, kind in PROPERTIES.items()},
    "required": ["port"],
}
ARGUMENTS = {"port": "12", "days": 3, "units": {"metric": True}}
QUESTION = {"role": "user", "content": "When is high tide?"}
THOUGHT, ANSWER, RESULT = "The table has it.", "At noon.", "zephyr"
CHAT = Chat([QUESTION], reasoning=Reasoning(separate=True, effort="high"))


def written(tokenizer: Tokenizer, chat: Chat, turn: dict[str, object]) -> str:
    """What the model would write for the turn: the template's text of it, less what the prompt has already."""
    how, tools = rendering_of(chat, tokenizer), [tool.definition for tool in chat.tools]
    prompt, whole = (
        b"".join(map(tokenizer.token_bytes, ids)).decode().rpartition(QUESTION["content"])[2]
        for ids in (
            tokenizer.encode_chat([QUESTION], tools, how=how),
            tokenizer.encode_chat([QUESTION, turn], tools, how=Rendering(how.variables, add_generation_prompt=False)),
        )
    )
    thought = tokenizer.markup.thought
    if whole.startswith(prompt):
        return whole.removeprefix(prompt)
    header = prompt.rpartition(thought.opener)[0] if thought and thought.opener in prompt else prompt.rstrip()
    reply = whole.removeprefix(header)
    if thought and prompt.rstrip().endswith(thought.opener):  # The template drops a past thought.
        return f"{THOUGHT}{thought.closer}{reply.rpartition(thought.closer)[2]}"
    return reply


def check_tools(tokenizer: Tokenizer) -> str:
    chat = replace(CHAT, tools=[Tool("get_tide", "Tides.", PARAMETERS, strict=True)], tool_choice=ToolChoice())
    call = {"id": "a1b2c3d4e", "type": "function", "function": {"name": "get_tide", "arguments": ARGUMENTS}}
    turn = {"role": "assistant", "content": "", "tool_calls": [call]}
    reply = written(tokenizer, chat, turn | {"reasoning_content": THOUGHT})
    for streamed in False, True:
        plan = plan_of(tokenizer, replace(chat, stream_calls=streamed))
        calls = read_at_every_cut(plan.reader, tokenizer.markup.marked(reply))[2]
        assert calls == [("get_tide", ARGUMENTS)], f"{reply!r} gives {calls}"

    second = call | {"id": "z1b2c3d4e", "function": {"name": "get_tide", "arguments": {"port": "Brest"}}}
    results = [{"role": "tool", "tool_call_id": each["id"], "content": RESULT} for each in (call, second)]
    history = [QUESTION, turn | {"tool_calls": [call, second]}, *results]
    prompt = tokenizer.decode(tokenizer.encode_chat(history, [chat.tools[0].definition]))
    assert prompt.count(RESULT) == 2, "a result is missing from the prompt"
    assert "Brest" in prompt, "a call is missing from the prompt"

    matcher = matcher_for(tokenizer, plan.compile())
    calls_end = max(
        reply.rfind(each.strip()) + len(each.strip()) for each in _endings(tokenizer) if each.strip() in reply
    )
    reply = reply[:calls_end].replace("{'metric': True}", '{"metric": true}').replace("{metric:", '{"metric":')
    assert not allows(tokenizer, matcher, reply.replace("3", "x")), "the grammar allows a wrong type"
    return "round trip" if allows(tokenizer, matcher, reply) else "round trip, but the grammar differs"


def _endings(tokenizer: Tokenizer) -> list[str]:
    format = tokenizer.require_call_format()
    return [format.closer or format.tail or ("]" if format.listed else "}")]


def check_reasoning(tokenizer: Tokenizer) -> str:
    thought, plan = tokenizer.markup.thought, plan_of(tokenizer, CHAT)
    assert thought
    reply = written(tokenizer, CHAT, {"role": "assistant", "content": ANSWER, "reasoning_content": THOUGHT})
    if THOUGHT not in reply:
        reply = reply.partition(thought.closer)[2] if thought.closer in reply.partition(ANSWER)[0] else reply
        opener = "" if plan.reader().in_thought else thought.opener
        reply = f"{opener}\n{THOUGHT}\n{thought.closer}\n\n{reply}"
    assert ANSWER in reply, f"the template writes {reply!r}"
    reply = reply[: reply.index(ANSWER) + len(ANSWER)]
    found = read_at_every_cut(plan.reader, tokenizer.markup.marked(reply))
    assert found == (THOUGHT, ANSWER, []), f"{reply!r} gives {found}"
    return "split"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    totals: Counter[str] = Counter()
    for path in sorted(parser.parse_args().folder.glob("*.jinja")):
        source = path.read_text(encoding="utf-8")
        special = {*CONTROL_TOKEN.findall(source), *UNSPELLED.get(path.stem[:3], ())}
        tokenizer = tokenizer_with(source, sorted(special), [each for each in ADDED_TOKENS if each in source])
        checks = {"tools": check_tools} if re.search(r"\btools\b|tool_calls", source) else {}
        checks |= {"reasoning": check_reasoning} if tokenizer.markup.thought else {}
        for kind, check in checks.items():
            try:
                outcome, detail = check(tokenizer), ""
            except InvalidRequestError as error:
                outcome, detail = "refused", str(error)
            except AssertionError as error:
                outcome, detail = "WRONG", str(error)
            totals[f"{kind}: {outcome}"] += 1
            print(f"{path.stem:50} {kind}: {outcome} {detail}")
        totals["templates"] += 1
    print(*(f"{count:3} {name}" for name, count in sorted(totals.items())), sep="\n")


if __name__ == "__main__":
    main()
