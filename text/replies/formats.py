"""How each family of models marks its thought and its tool calls.

Reading a reply, writing a call and constraining one all derive from these. Each is made of *markers*: text as the
chat template writes it, in which `$name` stands for a tool's name, `$key` for an argument's, and `$id` for a word that
means nothing to us. Whitespace in a marker may be missing from a reply.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace


@dataclass(frozen=True)
class ThoughtFormat:
    opener: str
    closer: str
    framing: tuple[str, ...] = ()  # What stands between the parts of a reply, and belongs to none of them.
    padding: str = ""  # What the model has learnt to write before the closer.

    def markers(self) -> Iterator[str]:
        yield from (self.opener, self.closer, *self.framing)


@dataclass(frozen=True)
class CallObject:
    """The whole call is one JSON object, with the tool's name and its arguments."""

    name_key: str = "name"
    arguments_key: str = "arguments"


@dataclass(frozen=True)
class JsonArguments:
    """The arguments are one JSON object."""


@dataclass(frozen=True)
class TaggedArguments:
    """Each value stands between two markers. A string has no quotes, so the tool's schema must say what is one."""

    opener: str
    closer: str
    string_opener: str | None = None  # For a string, where that has an opener of its own.

    @property
    def padding(self) -> str:
        """What stands on both sides of a value."""
        return "\n" if self.closer.startswith("\n") else ""


@dataclass(frozen=True)
class ListedArguments:
    """The values are literals, with commas between them."""

    opener: str
    raw_quote: str | None = None  # Around a string that has no escapes. Without one, strings are Python's.
    sorted: bool = False  # The model has learnt to write them in the order of their keys.


@dataclass(frozen=True)
class CallFormat:
    """A section of calls is `opener`, then each call's head, arguments and tail, then `closer`.

    With no opener, calls must open the reply. With no closer, a section is one call or one list.
    """

    name: str
    opener: str
    closer: str = ""
    arguments: CallObject | JsonArguments | TaggedArguments | ListedArguments = CallObject()
    heads: tuple[str, ...] = ()  # The ways to write one. A `CallObject` has none.
    tail: str = ""
    listed: bool = False  # The calls stand in square brackets, with commas between them.
    repeats: bool = False  # A section may have several calls, though it is no list.

    def markers(self) -> Iterator[str]:
        yield from (self.opener, self.closer, self.tail, *self.heads)
        if isinstance(self.arguments, TaggedArguments | ListedArguments):
            yield from (each for each in vars(self.arguments).values() if isinstance(each, str))


def _think_tags(tag: str) -> ThoughtFormat:
    return ThoughtFormat(f"<{tag}>", f"</{tag}>", padding="\n")


THINK_TAGS = _think_tags("think")

THOUGHT_FORMATS = (
    ThoughtFormat(  # gpt-oss
        "<|channel|>analysis<|message|>",
        "<|end|>",
        ("<|start|>assistant", "<|channel|>final", "<|channel|>commentary", "<|constrain|> json", "<|message|>"),
    ),
    ThoughtFormat("<|channel>thought", "<channel|>"),  # Gemma 4
    ThoughtFormat("[THINK]", "[/THINK]"),  # Mistral
    ThoughtFormat(" to=self<|message|>", "<|eom|>", ("<|start|>assistant", " to=$name<|message|>")),  # Muse
    ThoughtFormat("<|START_THINKING|>", "<|END_THINKING|>", ("<|START_RESPONSE|>", "<|START_TEXT|>")),  # Command
    ThoughtFormat("<|think|>", "<|end|>", ("<|begin|>assistant", "<|content|>")),  # Solar
    ThoughtFormat("<|content_thinking|>", "<|end_message|>", ("<|message_model|>", "<|content_text|>")),  # Inkling
    ThoughtFormat("<|inner_prefix|>", "<|inner_suffix|>"),  # Apertus
    ThoughtFormat("Here are my reasoning steps:", "[BEGIN FINAL RESPONSE]"),  # Apriel
    ThoughtFormat(  # Kimi K3
        "<|open|>think<|sep|>",
        "<|close|>think<|sep|>",
        (
            *(f"<|{side}|>{part}<|sep|>" for part in ("response", "tools") for side in ("open", "close")),
            "<|close|>message<|sep|>",
        ),
    ),
    *map(_think_tags, ("seed:think", "mm:think", "ifm|think", "think:opensource")),
    THINK_TAGS,
)


def _function_tags(name: str, tag: str, padding: str) -> CallFormat:
    arguments = TaggedArguments(f"<parameter=$key>{padding}", f"{padding}</parameter>\n")
    return CallFormat(name, f"<{tag}>\n", f"</{tag}>", arguments, ("<function=$name>\n",), "</function>\n")


def _key_value_tags(tag: str = "{}") -> TaggedArguments:
    key, value = tag.format("arg_key"), tag.format("arg_value")
    return TaggedArguments(f"<{key}>$key</{key}>\n<{value}>", f"</{value}>\n")


def _invoke_tags(name: str, section: str, prefix: str) -> CallFormat:
    arguments = TaggedArguments(f'<{prefix}parameter name="$key">', f"</{prefix}parameter>\n")
    head, tail = f'<{prefix}invoke name="$name">\n', f"</{prefix}invoke>\n"
    return CallFormat(name, f"<{section}>\n", f"</{section}>", arguments, (head,), tail, repeats=True)


def _dsml(name: str, section: str) -> CallFormat:
    opener = '<｜DSML｜parameter name="$key" string="{}">'
    arguments = TaggedArguments(opener.format("false"), "</｜DSML｜parameter>\n", opener.format("true"))
    return replace(_invoke_tags(name, f"｜DSML｜{section}", "｜DSML｜"), arguments=arguments)


def _json_section(name: str, opener: str, closer: str, head: str, tail: str) -> CallFormat:
    return CallFormat(name, opener, closer, JsonArguments(), (head,), tail, repeats=True)


_DEEPSEEK_SECTION = "<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>"

HERMES = CallFormat("Hermes", "<tool_call>\n", "\n</tool_call>")  # Also Qwen2.5, Qwen3, Granite 4 and SmolLM3.
BARE = CallFormat("Llama 3", "", arguments=CallObject(arguments_key="parameters"))
GRANITE_3 = CallFormat("Granite 3", "<|tool_call|>", listed=True)
LFM = CallFormat(
    "LFM", "<|tool_call_start|>", "<|tool_call_end|>", ListedArguments("$key="), ("$name(",), ")", listed=True
)
KIMI_K2 = _json_section(
    "Kimi K2",
    "<|tool_calls_section_begin|>",
    "<|tool_calls_section_end|>",
    "<|tool_call_begin|>functions.$name:$id<|tool_call_argument_begin|>",
    "<|tool_call_end|>",
)

# A template's format is the first of these that reads back a call which it has written.
CALL_FORMATS = (
    HERMES,
    _function_tags("Qwen3.5", "tool_call", "\n"),
    _function_tags("Seed", "seed:tool_call", ""),
    CallFormat(
        "Gemma 4",
        "<|tool_call>",
        "<tool_call|>",
        ListedArguments("$key:", '<|"|>', sorted=True),
        ("call:$name{",),
        tail="}",
    ),
    CallFormat(
        "Harmony",
        " to=functions.",
        arguments=JsonArguments(),
        heads=(
            "$name<|channel|>commentary json<|message|>",
            "$name<|channel|>commentary <|constrain|>\njson<|message|>",
            "$name <|constrain|>\njson<|message|>",
            "$name $id<|message|>",
            "$name<|message|>",
        ),
    ),
    CallFormat("GLM", "<tool_call>", "", _key_value_tags(), ("$name\n",), "</tool_call>"),
    CallFormat("Mistral", "[TOOL_CALLS]", "", JsonArguments(), ("$name[ARGS]", "$name[CALL_ID]$id[ARGS]")),
    CallFormat("Mistral Nemo", "[TOOL_CALLS]", listed=True),
    _dsml("DeepSeek V4", "tool_calls"),
    _dsml("DeepSeek V3.2", "function_calls"),
    _json_section(
        "DeepSeek V3.1", *_DEEPSEEK_SECTION, "<｜tool▁call▁begin｜>$name<｜tool▁sep｜>", "<｜tool▁call▁end｜>"
    ),
    _json_section(
        "DeepSeek V3",
        *_DEEPSEEK_SECTION,
        "<｜tool▁call▁begin｜>function<｜tool▁sep｜>$name\n```json\n",
        "\n```<｜tool▁call▁end｜>",
    ),
    LFM,
    GRANITE_3,
    KIMI_K2,
    CallFormat(
        "Kimi K3",
        '<|open|>call tool="',
        arguments=TaggedArguments(
            '<|open|>argument key="$key" type="$id"<|sep|>',
            "<|close|>argument<|sep|>",
            string_opener='<|open|>argument key="$key" type="string"<|sep|>',
        ),
        heads=('$name" index="$id"<|sep|>',),
        tail="<|close|>call<|sep|>",
    ),
    _invoke_tags("MiniMax M2", "minimax:tool_call", ""),
    _invoke_tags("Muse", "atem:function_calls", "atem:"),
    CallFormat("Apriel", "<tool_calls>", "</tool_calls>", listed=True),
    CallFormat("MiniMax M1", "<tool_calls>\n", "\n</tool_calls>", repeats=True),
    CallFormat("Nemotron", "<TOOLCALL>", "</TOOLCALL>", listed=True),
    CallFormat("Command", "<|START_ACTION|>", "<|END_ACTION|>", CallObject("tool_name", "parameters"), listed=True),
    CallFormat("Apertus", "<|tools_prefix|>", "<|tools_suffix|>", JsonArguments(), ('{"$name": ',), "}", listed=True),
    CallFormat("GigaChat", "<|function_call|>"),
    CallFormat("Functionary", "<function=", "", JsonArguments(), ("$name>",), "</function>"),
    CallFormat(
        "MiniCPM",
        '<function name="',
        "",
        TaggedArguments('<param name="$key">', "</param>"),
        ('$name">',),
        "</function>",
    ),
    CallFormat(
        "K2 Horizon",
        "<ifm|tool_calls>\n",
        "</ifm|tool_calls>",
        _key_value_tags("ifm|{}"),
        ("<ifm|tool_call>$name\n",),
        "</ifm|tool_call>\n",
        repeats=True,
    ),
    CallFormat(
        "Hunyuan 3",
        "<tool_calls:opensource>\n",
        "</tool_calls:opensource>",
        _key_value_tags("{}:opensource"),
        ("<tool_call:opensource>$name<tool_sep:opensource>\n",),
        "</tool_call:opensource>\n",
        repeats=True,
    ),
    _json_section(
        "Solar",
        "<|tool_calls|>",
        "<|calls|>",
        "<|tool_call:begin|>$id<|tool_call:name|>$name<|tool_call:args|>",
        "<|tool_call:end|>",
    ),
    BARE,
)

# Some templates of these show the tools, but leave it to their caller to write a past call into the message.
WRITTEN_BY_CALLER = (LFM, GRANITE_3, KIMI_K2, HERMES)
