"""A model's tokenizer, with the settings that its checkpoint gives for generation."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from transformers import AutoTokenizer, PreTrainedTokenizerFast

from foredraft.decoding.errors import InvalidRequestError, StartupError, first_line
from foredraft.decoding.request import SAMPLING_OPTIONS
from foredraft.text.chat.history import Messages, fit
from foredraft.text.chat.masking import Chat, Masking
from foredraft.text.chat.probes import probe
from foredraft.text.chat.template import ChatTemplate, Rendering, Tools
from foredraft.text.encoder import Encoder
from foredraft.text.gguf.sources import fetch_gguf, peek_gguf
from foredraft.text.gguf.vocabulary import Vocabulary
from foredraft.text.hub import check_tokenizer_files, fetch
from foredraft.text.pieces import Pieces
from foredraft.text.replies.formats import CallFormat
from foredraft.text.repositories.folders import read_json
from foredraft.text.repositories.names import is_gguf
from foredraft.text.special_tokens import SpecialTokens

_NEXT_TURN = Rendering()


class Tokenizer:
    """Encodes prompts and chats, and spells tokens. It never changes once built, so any thread may use it."""

    def __init__(self, name: str, pretrained: Any, config: Mapping[str, Any], generation: Mapping[str, Any]) -> None:
        self.name = name
        self._pretrained = pretrained
        self._backend = pretrained.backend_tokenizer
        # A tokenizer.json may have these switched on.
        self._backend.no_truncation()
        self._backend.no_padding()

        pieces = Pieces(self._backend)
        self._pieces = pieces.by_id
        self.size = max(self._pieces) + 1
        self.first_space_is_a_marker = pieces.first_space_is_a_marker

        added = pretrained.added_tokens_decoder
        self.specials = SpecialTokens({token.content: index for index, token in added.items() if token.special})
        self._special_ids = frozenset(self.specials.ids.values())
        longest_token_bytes = max(map(len, self._pieces.values()))
        self._encoder = Encoder(self._backend, self.specials, longest_token_bytes, pretrained.unk_token_id)
        self.added = SpecialTokens({token.content: index for index, token in added.items()})  # Special or not.

        self.template = ChatTemplate(pretrained)
        self._masking = Masking(self.specials, self.template.source, self.added.ids)
        self.markup, self._quirks = probe(self.template, self.specials, self.added.ids)

        sources = (config, config.get("text_config") or {}, generation, {"eos_token_id": pretrained.eos_token_id})
        self.eos_ids = frozenset(index for source in sources for index in _as_ids(source.get("eos_token_id")))
        self.end_of_turn: int | None = pretrained.eos_token_id  # The likeliest of those to end a chat's reply.
        self.sampling_defaults = _sampling_defaults(generation)

    @classmethod
    def load(cls, name: str, chat_template: str | None = None) -> "Tokenizer":
        """The tokenizer of the model `name`. `chat_template` is the text of one to use in place of the model's."""
        pretrained: Any
        if is_gguf(name):
            with _loading(name):
                vocabulary = Vocabulary(peek_gguf(name) or fetch_gguf(name))
                pretrained = PreTrainedTokenizerFast(**vocabulary.tokenizer_arguments())
                config, generation = {}, vocabulary.generation()
        else:
            folder = fetch(name, weights=False)
            config, generation = read_json(folder / "config.json"), read_json(folder / "generation_config.json")
            check_tokenizer_files(name, folder)
            with _loading(name):
                pretrained = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        if chat_template is not None:
            pretrained.chat_template = chat_template
        with _loading(name):
            return cls(name, pretrained, config, generation)

    def encode(self, prompt: str, limit: int | None = None) -> list[int]:
        """A raw prompt, whose author may spell out special tokens, the BOS included.

        Here and below, a text past `limit` tokens may raise `TooManyTokensError` rather than be tokenised to its end.
        """
        self._encoder.check_length(prompt, limit)
        bos = self._pretrained.bos_token
        return self._encoder.encode(prompt, add_special_tokens=not (bos and prompt.startswith(bos)))

    def encode_output(self, text: str) -> list[int]:
        """Text as the model would write it, with no BOS."""
        return self._encoder.encode(text)

    def encode_text(self, text: str, limit: int | None = None) -> list[int]:
        """Text with no BOS, in which a special token that is spelled out stays text."""
        self._encoder.check_length(text, limit)
        return self._encoder.encode_masked(text, masked="", limit=limit)

    def encode_continuation(self, text: str) -> list[int]:
        """Text as the model would write it in mid-reply."""
        return self._encoder.encode_continuation(text)

    def encode_chat(
        self, messages: Messages, tools: Tools = (), limit: int | None = None, how: Rendering = _NEXT_TURN
    ) -> list[int]:
        """The prompt for the assistant's next turn. Only the template can put a special token into it."""
        if not self.template.source:
            raise InvalidRequestError(f"model {self.name!r} has no chat template: send a prompt instead of messages")
        if tools or any(message.get("tool_calls") for message in messages):
            self.require_call_format()

        def render(chat: Chat) -> str:
            messages, tools, variables = chat
            return self.template.render(fit(messages, self._quirks), tools, replace(how, variables=variables))

        chat = [list(map(dict, messages)), list(map(dict, tools)), dict(how.variables)]
        text = render(chat)
        self._encoder.check_length(text, limit)
        return self._encoder.encode_masked(*self._masking.render(chat, text, render), limit)

    def require_call_format(self) -> CallFormat:
        if self.markup.calls is None:
            cause = "shows the model no tools, or writes calls in a format that is not known"
            raise InvalidRequestError(f"tools are not supported: the chat template of {self.name!r} {cause}")
        return self.markup.calls

    def token_bytes(self, token: int) -> bytes:
        """What the token spells, special or not. The ids that only pad a model's vocabulary spell nothing."""
        return self._pieces.get(token, b"")

    def text_bytes(self, token: int) -> bytes:
        """What the token adds to a reply's text."""
        return b"" if token in self._special_ids else self.token_bytes(token)

    def decode(self, tokens: Iterable[int]) -> str:
        """The text that `tokens` add to whatever precedes them."""
        return b"".join(map(self.text_bytes, tokens)).decode(errors="replace")

    def settings(self) -> dict[str, Any]:
        """What a client needs to write prompts of its own, under the keys of tokenizer_config.json."""
        names = ("bos_token", "eos_token", "pad_token", "unk_token", "chat_template")
        return {name: getattr(self._pretrained, name) for name in names}

    def to_json(self) -> str:
        """In the format of tokenizer.json."""
        return self._backend.to_str()


@contextmanager
def _loading(name: str) -> Iterator[None]:
    try:
        yield
    except StartupError:
        raise
    except Exception as error:  # `tokenizers` raises bare Exceptions.
        raise StartupError(f"cannot load the tokenizer of {name!r}: {first_line(error)}") from error


def _as_ids(setting: int | list[int] | None) -> list[int]:
    return [setting] if isinstance(setting, int) else setting or []


def _sampling_defaults(generation: Mapping[str, Any]) -> dict[str, Any]:
    """Keyed by the fields of `Sampling`."""
    defaults = {
        name: option.type(float(generation[name]))
        for name, option in SAMPLING_OPTIONS.items()
        if option.in_generation_config and generation.get(name) is not None
    }
    if "top_k" in defaults:
        defaults["top_k"] = max(defaults["top_k"], 0)  # Some checkpoints turn it off with -1.
    # Only an explicit false asks for greedy decoding. Most checkpoints omit the key and mean nothing by it.
    if generation.get("do_sample") is False:
        defaults["temperature"] = 0.0
    return defaults
