"""From a GGUF model's vocabulary back to its tokenizer, its stop tokens and its settings for generation."""

import re
from enum import IntEnum
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from foredraft.decoding.errors import StartupError
from foredraft.text.gguf.model import GgufModel
from foredraft.text.gguf.splitting import Splitting, read_splitting

_SPACE = "▁"  # As SentencePiece spells it.
_PADDING = re.compile(r"\[PAD\d+\]")
# The converter keeps only one of a model's stop tokens, and often not the one that ends a turn. Those go by spelling.
_STOPS = (
    *("<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end|>"),
    *("<eos>", "<end_of_turn>", "<turn|>", "<|tool_response>", "[|endofturn|]", "<|return|>", "<|call|>"),
)
# Files mark these as text, although they are special in the original.
_GEMMA_CONTROLS = (
    *("<start_of_turn>", "<end_of_turn>", "<|channel>", "<channel|>", '<|"|>'),
    *("<|tool_call>", "<tool_call|>", "<|tool_response>", "<tool_response|>"),
)
# By the name in generation_config.json, the key under `general.sampling`.
_SAMPLING = {
    "temperature": "temp",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "penalty_repeat",
}


class _Type(IntEnum):
    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4  # Matched whole in a text, like a control token, but part of the text.


class Vocabulary:
    """The tokens of a GGUF model, with their types."""

    def __init__(self, model: GgufModel) -> None:
        self._model = model
        self._architecture = model.get("general.architecture", str)
        self._tokens: list[str] = model.list_of("tokenizer.ggml.tokens", str)
        # The converter pads the list to the embedding's rows. Those ids spell nothing, as in the original.
        kept = [
            (index, token, kind)
            for index, (token, kind) in enumerate(
                zip(self._tokens, self._for_each_token("token_type", int), strict=True)
            )
            if kind == _Type.NORMAL or not _PADDING.fullmatch(token)
        ]
        self._ids = {token: index for index, token, _ in kept}
        self._types = {token: kind for _, token, kind in kept}
        if len(self._ids) < len(kept):
            raise StartupError(f"{model.name} is damaged: its vocabulary has a token twice")
        if self._architecture.startswith("gemma"):
            self._types |= {token: _Type.CONTROL for token in _GEMMA_CONTROLS if token in self._ids}

    def tokenizer_arguments(self) -> dict[str, Any]:
        """The arguments of transformers' `PreTrainedTokenizerFast`."""
        splitting = read_splitting(self._model)
        backend = self._byte_level(splitting) if splitting else self._sentencepiece()
        backend.add_tokens(self._added_tokens(splitting))
        backend.post_processor = self._frame(splitting.adds_bos if splitting else True)
        roles = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
        named = {argument: self._token(role) for argument, role in roles.items()}
        return {"tokenizer_object": backend, "chat_template": self._chat_template(), **named}

    def generation(self) -> dict[str, Any]:
        """What generation_config.json had."""
        stops = [self._token(role) for role in ("eos", "eot", "eom")]
        stops += [token for token in _STOPS if self._types.get(token) == _Type.CONTROL]
        if "<|return|>" in stops:  # In gpt-oss, <|end|> only ends the reasoning, and the answer follows.
            stops = [token for token in stops if token != "<|end|>"]
        sampling = {name: self._model.get(f"general.sampling.{key}", float, None) for name, key in _SAMPLING.items()}
        return sampling | {"eos_token_id": [self._ids[token] for token in stops if token]}

    def _byte_level(self, splitting: Splitting) -> Any:
        backend = Tokenizer(models.BPE(self._ids, self._listed_merges(), ignore_merges=splitting.takes_whole_words))
        if self._get("normalizer.nfc", bool, splitting.composes_accents):
            backend.normalizer = normalizers.NFC()
        steps: list[Any] = [pre_tokenizers.Digits(individual_digits=True)] if splitting.isolates_digits else []
        if splitting.pattern:
            steps.append(pre_tokenizers.Split(Regex(splitting.pattern), "isolated"))
        steps.append(pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=not splitting.pattern))
        backend.pre_tokenizer = pre_tokenizers.Sequence(steps)
        backend.decoder = decoders.ByteLevel()
        return backend

    def _sentencepiece(self) -> Any:
        unknown = next((token for token, kind in self._types.items() if kind == _Type.UNKNOWN), self._token("unknown"))
        is_gemma4 = self._get("model", str) == "gemma4"  # The same pieces, but with a list of merges and no scores.
        merges = self._listed_merges() if is_gemma4 else self._implied_merges()
        backend = Tokenizer(models.BPE(self._ids, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True))
        # A file names a scheme if its tokenizer.json did. Otherwise every stretch between special tokens gets a space.
        scheme = self._get("metaspace.prepend_scheme", str, None)
        adds_space = self._get("add_space_prefix", bool, not is_gemma4) and scheme != "never"
        if adds_space and scheme:
            backend.pre_tokenizer = pre_tokenizers.Metaspace(_SPACE, prepend_scheme=scheme, split=False)
        else:
            prefix = [normalizers.Prepend(_SPACE)] if adds_space else []
            backend.normalizer = normalizers.Sequence([*prefix, normalizers.Replace(" ", _SPACE)])
        steps = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
        backend.decoder = decoders.Sequence([*steps, decoders.Strip(" ", left=1)] if adds_space else steps)
        return backend

    def _listed_merges(self) -> list[Any]:
        merges = [tuple(merge.split(" ")) for merge in self._model.list_of("tokenizer.ggml.merges", str)]
        for pair in merges:
            if len(pair) != 2 or not (pair[0] in self._ids and pair[1] in self._ids and pair[0] + pair[1] in self._ids):
                merge = " ".join(pair)
                raise StartupError(
                    f"{self._model.name} is damaged: its merge {merge!r} joins no two tokens into a third"
                )
        return merges

    def _implied_merges(self) -> list[tuple[str, str]]:
        """Every way to join two pieces into a third. SentencePiece makes the piece with the best score first."""
        scores = self._for_each_token("scores", float)
        pieces = {token: scores[self._ids[token]] for token, kind in self._types.items() if kind == _Type.NORMAL}
        if len(set(pieces.values())) > 1:
            ranked = sorted(pieces, key=lambda piece: -pieces[piece])
        else:  # Converted without tokenizer.model. Ids follow the scores, but Llama and Mistral join spaces last.
            ranked = sorted(pieces, key=lambda piece: not piece.strip(_SPACE))
        lengths = sorted({len(piece) for piece in pieces}, reverse=True)  # To try every cut would take quadratic time.
        halves = ((piece[:cut], piece[cut:]) for piece in ranked for cut in lengths if 0 < cut < len(piece))
        return [(left, right) for left, right in halves if left in pieces and right in pieces]

    def _added_tokens(self, splitting: Splitting | None) -> list[Any]:
        """The tokens that are matched whole. The file does not say that Phi-3's swallow the whitespace after them."""
        is_phi3 = self._architecture == "phi3" and not splitting
        return [
            AddedToken(
                token,
                special=kind != _Type.USER_DEFINED,
                normalized=False,
                rstrip=is_phi3 and token not in ("<unk>", "<s>", "<|endoftext|>"),
            )
            for token, kind in self._types.items()
            if kind in (_Type.UNKNOWN, _Type.CONTROL, _Type.USER_DEFINED)
        ]

    def _frame(self, adds_bos: bool) -> Any:
        """What puts the BOS before a raw prompt, and for a few models the EOS after it."""
        template, specials = ["$A"], []
        for role, is_default, place in (("bos", adds_bos, 0), ("eos", False, 2)):
            if self._get(f"add_{role}_token", bool, is_default) and (token := self._token(role)):
                template.insert(place, role)
                specials.append({"id": role, "ids": [self._ids[token]], "tokens": [token]})
        return processors.TemplateProcessing(single=template, special_tokens=specials)

    def _chat_template(self) -> str | dict[str, str] | None:
        """The template, or all of them by name if there are several, such as one for tools."""
        default = self._model.get("tokenizer.chat_template", str, None)
        names = self._model.list_of("tokenizer.chat_templates", str, [])
        others = {name: self._model.get(f"tokenizer.chat_template.{name}", str) for name in names}
        return {"default": default, **others} if default and others else default

    def _token(self, role: str) -> str | None:
        """The spelling of the token in that role, if there is one. Some files say that there is none with -1."""
        index = self._get(f"{role}_token_id", int, -1)
        return self._tokens[index] if 0 <= index < len(self._tokens) and self._tokens[index] in self._ids else None

    def _for_each_token(self, key: str, kind: type) -> list[Any]:
        if len(values := self._model.list_of(f"tokenizer.ggml.{key}", kind)) != len(self._tokens):
            raise StartupError(f"{self._model.name} is damaged: its tokenizer.ggml.{key} is not one for each token")
        return values

    def _get(self, key: str, kind: type, *default: Any) -> Any:
        return self._model.get(f"tokenizer.ggml.{key}", kind, *default)
