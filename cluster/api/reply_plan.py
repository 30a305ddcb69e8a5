"""What a chat's options come to for one model: how it is rendered, what its reply may be, and how that is read."""

import json
import re
from collections.abc import Sequence
from dataclasses import replace

from foredraft.cluster.api.chat import Chat, Tool, ToolChoice
from foredraft.cluster.api.query import JsonSchema, Query, Regex
from foredraft.text.chat.template import Rendering
from foredraft.text.grammars.budget import Budget
from foredraft.text.grammars.constraints import (
    json_schema_grammar,
    lark_grammar,
    read_schema,
    regex_grammar,
    with_budget,
)
from foredraft.text.grammars.reply import Calls, ReplyGrammar, call_schema
from foredraft.text.replies.calls import Callables
from foredraft.text.replies.formats import BARE, CallObject
from foredraft.text.replies.markup import Markup
from foredraft.text.replies.parameters import Schema
from foredraft.text.replies.reader import ReplyReader, Thinking
from foredraft.text.tokenizer import Tokenizer

# For a reply with no max_tokens: what its thought adds to the default, and what the thought must leave of that.
DEFAULT_THOUGHT_TOKENS, ANSWER_TOKENS = 8192, 1024

_SWITCHES = ("enable_thinking", "thinking")  # The variables by which templates turn the thought on and off.
_LEVELS = {"none": "low", "minimal": "low", "xhigh": "high", "max": "high"}  # Templates know low, medium and high.
_BUDGETS = {"minimal": 256, "low": 1024, "medium": 4096}  # What an effort means to a template that has no levels.
_PROMPT_END_TOKENS = 64  # Enough to hold any marker of a thought.

Constraint = JsonSchema | Regex | None


def shown_tools(chat: Chat) -> list[Tool]:
    return [] if chat.tool_choice and chat.tool_choice.mode == "none" else list(chat.tools)


def shown_input(query: Query) -> str | Sequence[int] | Chat:
    return shown_chat(query.input, query.constraint) if isinstance(query.input, Chat) else query.input


def shown_chat(chat: Chat, constraint: Constraint) -> Chat:
    """The chat as the model sees it. A model that may call tools is told of the schema for its answer.

    A grammar alone cannot tell it that an answer is due, and it would go on calling.
    """
    may_call = chat.tools and chat.tool_choice == ToolChoice("auto")
    if not (may_call and isinstance(constraint, JsonSchema) and chat.messages):
        return chat
    instruction = f"When you need no more tools, answer with JSON alone, in this schema: {constraint.text}"
    first, *rest = chat.messages
    if first["role"] in ("system", "developer"):
        return replace(chat, messages=[{**first, "content": f"{first['content']}\n\n{instruction}"}, *rest])
    return replace(chat, messages=[{"role": "system", "content": instruction}, first, *rest])


def rendering_of(chat: Chat, tokenizer: Tokenizer) -> Rendering:
    """How the chat is rendered. The caller's own variables win over those that its reasoning options imply."""
    effort, budget = chat.reasoning.effort, chat.reasoning.budget
    implied: dict[str, object] = {}
    if effort is not None or budget is not None:
        implied = dict.fromkeys(_SWITCHES, effort != "none" and budget != 0)
    if effort is not None:
        implied["reasoning_effort"] = _LEVELS.get(effort, effort)
    return Rendering(
        {name: value for name, value in implied.items() if _reads(tokenizer, name)} | dict(chat.template_kwargs),
        not chat.continue_final_message if chat.add_generation_prompt is None else chat.add_generation_prompt,
        chat.continue_final_message,
        chat.date,
    )


def constraint_grammar(constraint: Constraint) -> str | None:
    """The grammar of a reply that is nothing but its constraint. It may take seconds."""
    match constraint:
        case JsonSchema(text):
            return json_schema_grammar(text)
        case Regex(pattern):
            return regex_grammar(pattern)
    return None


class ReplyPlan:
    """The plan for the replies to one chat. It follows from its arguments alone, so an audit comes to the same."""

    def __init__(self, chat: Chat, constraint: Constraint, prompt: tuple[int, ...], tokenizer: Tokenizer) -> None:
        self._chat, self._constraint, self._tokenizer = chat, constraint, tokenizer
        self._markup = tokenizer.markup
        self._thought_state = self._state_after(prompt)
        self._separates = bool(chat.reasoning.separate and self._markup.thought)
        self._thinking = self._thought_state if self._separates else Thinking.IN_CONTENT
        if self._thinking is Thinking.MAY_OPEN and not self._markup.expects_thought:
            self._thinking = Thinking.CLOSED
        self._calls = self._allowed_calls()

    @property
    def thinks_apart(self) -> bool:
        """Whether a thought may come, and would be separated."""
        return self._thinking in (Thinking.MAY_OPEN, Thinking.OPEN)

    @property
    def thought_tokens(self) -> int:
        """What the thought adds to the default length of the reply."""
        budget = self._chat.reasoning.budget
        if not self.thinks_apart:
            return 0
        return DEFAULT_THOUGHT_TOKENS if budget is None else budget

    @property
    def constrains_first_byte(self) -> bool:
        return self._constrains_answer and not self.thinks_apart

    def reader(self) -> ReplyReader:
        """A reader for one choice."""
        calls, markup = self._calls, self._markup
        if calls is None:
            return ReplyReader(markup, self._thinking, None)
        if self._forces_bare_object:
            markup = Markup(self._tokenizer.specials, None, BARE)
        return ReplyReader(markup, self._thinking, Callables(calls.parameters, calls.only_one, self._chat.stream_calls))

    @property
    def needs_grammar(self) -> bool:
        """Whether `compile` has work to do."""
        return self._constrains_answer or bool(self._calls and self._calls.strict)

    def compile(self) -> str | None:
        """The reply's grammar, without its budget. It may take seconds."""
        calls, tokenizer = self._calls, self._tokenizer
        if calls and self._forces_bare_object:
            return json_schema_grammar(json.dumps(call_schema(calls.parameters, CallObject()), ensure_ascii=False))
        if not calls and not self._separates:
            return constraint_grammar(self._constraint)
        writer = ReplyGrammar(self._markup, tokenizer.added, tokenizer.specials.ids, tokenizer.eos_ids)
        source = writer.write(self._thinking, calls, self._answer())
        return lark_grammar("the tools or the response format" if calls else "the response format", source)

    def budgeted(self, grammar: str | None, default_length: int | None) -> str | None:
        """The grammar with the thought's budget, if any. `default_length` is max_tokens, if the server chose that."""
        thought, reasoning = self._markup.thought, self._chat.reasoning
        if thought is None or self._thought_state is Thinking.CLOSED or self.constrains_first_byte:
            return grammar
        limits = [0 if reasoning.effort == "none" else reasoning.budget]
        if reasoning.budget is None and not _reads(self._tokenizer, "reasoning_effort"):
            limits.append(_BUDGETS.get(reasoning.effort or ""))
        # A budget that the context cuts short must leave room too.
        if default_length is not None and self.thinks_apart:
            limits.append(default_length - min(ANSWER_TOKENS, default_length // 2))
        tokens = min((limit for limit in limits if limit is not None), default=None)
        if tokens is None:
            return grammar
        is_open = self._thought_state is Thinking.OPEN
        return with_budget(grammar, Budget(tokens, thought.opener, thought.closer, is_open, thought.padding))

    @property
    def _constrains_answer(self) -> bool:
        return self._constraint is not None or bool(self._calls and self._calls.required)

    @property
    def _forces_bare_object(self) -> bool:
        """Whether a forced call is its JSON object alone, as in release 0.1.0, whose replies keep their tokens."""
        calls, format = self._calls, self._markup.calls
        is_object = (
            format is not None and isinstance(format.arguments, CallObject) and format.arguments.name_key == "name"
        )
        return bool(calls and calls.required and is_object and not self._chat.reasoning.separate)

    def _allowed_calls(self) -> Calls | None:
        chat, choice = self._chat, self._chat.tool_choice
        tools = shown_tools(chat)
        if not tools or (choice is None and self._constraint is not None):
            return None
        only_one = not chat.parallel_calls
        if choice is None or choice.mode == "auto":
            strict = {tool.name for tool in tools if tool.strict}
            return Calls({tool.name: tool.parameters for tool in tools}, strict, only_one=only_one)
        named = {tool.name: tool.parameters for tool in tools if choice.name in (None, tool.name)}
        calls = Calls(named, strict=named.keys(), required=True, only_one=only_one)
        return replace(calls, only_one=True) if choice.name else calls

    def _answer(self) -> Schema | str | None:
        match self._constraint:
            case JsonSchema(text):
                return read_schema(text)
            case Regex(pattern):
                regex_grammar(pattern)  # It must be sound by itself, or it could reach into the grammar around it.
                return pattern
        return None

    def _state_after(self, prompt: tuple[int, ...]) -> Thinking:
        """Whether the prompt has opened the thought, has closed it, or leaves that to the reply."""
        thought, chat = self._markup.thought, self._chat
        if thought is None:
            return Thinking.CLOSED
        spelled = b"".join(map(self._tokenizer.token_bytes, prompt[-_PROMPT_END_TOKENS:])).decode(errors="replace")
        begun = chat.messages[-1]["content"].strip() if chat.continue_final_message else ""
        opener, closer = thought.opener.strip(), thought.closer
        if begun:
            return Thinking.OPEN if begun.startswith(opener) and closer not in begun else Thinking.CLOSED
        if spelled.rstrip().endswith(opener):
            return Thinking.OPEN
        return Thinking.CLOSED if spelled.rstrip().endswith(closer) else Thinking.MAY_OPEN


def _reads(tokenizer: Tokenizer, variable: str) -> bool:
    return re.search(rf"\b{variable}\b", tokenizer.template.source) is not None
