"""Learning a model's formats and its template's quirks, by having the template render made-up chats."""

from collections.abc import Collection
from dataclasses import replace

from foredraft.decoding.errors import InvalidRequestError
from foredraft.text.chat.history import Message, Messages, Quirks, fit
from foredraft.text.chat.template import ChatTemplate, Rendering, Tools
from foredraft.text.replies.calls import Callables
from foredraft.text.replies.formats import CALL_FORMATS, THOUGHT_FORMATS, WRITTEN_BY_CALLER, CallFormat, ThoughtFormat
from foredraft.text.replies.markup import Markup
from foredraft.text.replies.parts import Message as Reply
from foredraft.text.replies.reader import ReplyReader, Thinking
from foredraft.text.special_tokens import SpecialTokens

_NAME = "look_up_word"
_PARAMETERS = {"type": "object", "properties": {"word": {"type": "string", "description": "A word."}}}
_TOOLS = [{"type": "function", "function": {"name": _NAME, "description": "Defines.", "parameters": _PARAMETERS}}]
_QUESTION = {"role": "user", "content": "What is a draft?"}
_ANSWER = {"role": "assistant", "content": "A first version."}
_THOUGHT = {"reasoning_content": "It is a noun."}
_LATE_SYSTEM = (
    {"role": "system", "content": "Be brief."},
    _QUESTION,
    _ANSWER,
    {"role": "system", "content": "Use no zephyr."},
    {"role": "user", "content": "And a galley?"},
)


def probe(template: ChatTemplate, specials: SpecialTokens, added_tokens: Collection[str]) -> tuple[Markup, Quirks]:
    """The formats in which the model writes, where we know them, and what its template cannot take."""
    needs_thought = not _rendered(template, [_QUESTION, _ANSWER], tools=())
    quirks = Quirks(
        needs_thought=needs_thought and bool(_rendered(template, [_QUESTION, _ANSWER | _THOUGHT], tools=()))
    )

    def rendered(*messages: Message, tools: Tools = _TOOLS) -> str:
        return _rendered(template, fit(messages, quirks), tools=tools)

    def shows_all(*messages: Message) -> bool:
        """In any order: a template that only moves a system message to the top is left to do so."""
        text = rendered(*messages, tools=())
        return all(message["content"] in text for message in messages)

    quirks = replace(
        quirks, one_system_message=not shows_all(*_LATE_SYSTEM), system_message_anywhere=shows_all(*_LATE_SYSTEM[1:])
    )
    prompt = _rendered(template, [_QUESTION], open_reply=True)
    called = rendered(_QUESTION, _calling("draft"))
    calls = None
    if _NAME in prompt and _NAME in called.rpartition(_QUESTION["content"])[2]:
        calls = next((each for each in CALL_FORMATS if _reads_back(each, specials, prompt, called)), None)
        beside_thought = _calling("draft") | _ANSWER | _THOUGHT
        quirks = replace(
            quirks,
            one_call_a_turn="zephyr" not in rendered(_QUESTION, _calling("draft", "zephyr")),
            no_content_beside_thought_and_call=not rendered(_QUESTION, beside_thought),
        )
    elif _NAME in prompt:
        known = [each for each in WRITTEN_BY_CALLER if _is_used(each.opener.strip(), template, added_tokens)]
        calls = known[0] if known else None
        quirks = replace(quirks, calls_written_as=calls)
    shown = _thought_format(template)
    spelled = next(
        (each for each in THOUGHT_FORMATS if each.opener in added_tokens and each.closer in added_tokens), None
    )
    return Markup(specials, shown or spelled, calls, expects_thought=shown is not None), quirks


def _rendered(template: ChatTemplate, messages: Messages, open_reply: bool = False, tools: Tools = _TOOLS) -> str:
    """The chat's text, or none if the template refuses it."""
    try:
        return template.render(messages, tools, Rendering(add_generation_prompt=open_reply))
    except InvalidRequestError:
        return ""


def _calling(*words: str) -> Message:
    calls = [
        {"id": f"a1b2c3d4{index}", "type": "function", "function": {"name": _NAME, "arguments": {"word": word}}}
        for index, word in enumerate(words)
    ]
    return {"role": "assistant", "content": "", "tool_calls": calls}


def _reads_back(format: CallFormat, specials: SpecialTokens, prompt: str, called: str) -> bool:
    markup = Markup(specials, None, format)
    prompt, called = markup.marked(prompt), markup.marked(called)
    if format.opener:
        reply = called.rpartition(_QUESTION["content"])[2]
    else:  # The call must open the reply.
        reply = called[next(end for end in range(len(prompt), -1, -1) if called.startswith(prompt[:end])) :]
    if format.listed and not reply.partition(markup.marked(format.opener))[2].lstrip().startswith("["):
        return False
    reader = ReplyReader(markup, Thinking.IN_CONTENT, Callables({_NAME: _PARAMETERS}))
    calls = Reply.of(reader.feed(reply) + reader.finish()).calls
    return [call.arguments for call in calls] == ['{"word": "draft"}']


def _is_used(marker: str, template: ChatTemplate, added_tokens: Collection[str]) -> bool:
    return marker in template.source or marker in added_tokens


def _thought_format(template: ChatTemplate) -> ThoughtFormat | None:
    """The first format whose markers the template has in its source, or writes around a thought."""
    chats = [_QUESTION, _ANSWER | _THOUGHT], [_QUESTION, _calling("draft") | _THOUGHT]
    evidence = template.source + "".join(_rendered(template, chat) for chat in chats)
    return next((each for each in THOUGHT_FORMATS if each.opener in evidence and each.closer in evidence), None)
