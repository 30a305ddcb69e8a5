"""The rules by which byte-level tokenizers cut a text into words. A GGUF file holds only the name of its rule."""

from typing import NamedTuple

from foredraft.decoding.errors import StartupError
from foredraft.text.gguf.model import GgufModel

_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"  # One space or sign may begin a word.
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SIGNS = r" ?[^\s\p{L}\p{N}]+"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_DIGIT, _THREE_DIGITS = r"\p{N}", r"\p{N}{1,3}"


def _by_letters(number: str) -> str:
    return "|".join([_CONTRACTION, _LEAD + r"\p{L}+", number, _SIGNS + r"[\r\n]*", _SPACES])


def _by_case(number: str, ending: str = "") -> str:
    words = [f"{_LEAD}{_UPPER}*{_LOWER}+{ending}", f"{_LEAD}{_UPPER}+{_LOWER}*{ending}"]
    return "|".join([*words, number, _SIGNS + r"[\r\n/]*", _SPACES])


class Splitting(NamedTuple):
    pattern: str | None = None  # What a word is. None stands for GPT-2's pattern.
    isolates_digits: bool = False  # Before the pattern is applied.
    takes_whole_words: bool = False  # A word that is a token is that token, whatever the merges would make of it.
    # What holds where the file does not say, as older ones do not.
    composes_accents: bool = False
    adds_bos: bool = False


_LLAMA3 = Splitting(_by_letters(_THREE_DIGITS), takes_whole_words=True, adds_bos=True)

# By `tokenizer.ggml.pre`.
_RULES = {
    **dict.fromkeys(("gpt-2", "phi-2", "exaone4"), Splitting()),
    **dict.fromkeys(("smollm", "refact", "starcoder"), Splitting(isolates_digits=True)),
    **dict.fromkeys(("llama-bpe", "llama3", "llama-v3"), _LLAMA3),
    "smaug-bpe": _LLAMA3._replace(adds_bos=False),
    "dbrx": Splitting(_by_letters(_THREE_DIGITS)),
    **dict.fromkeys(("qwen2", "deepseek-r1-qwen"), Splitting(_by_letters(_DIGIT), composes_accents=True)),
    **dict.fromkeys(("tekken", "pixtral"), Splitting(_by_case(_DIGIT), takes_whole_words=True, adds_bos=True)),
    "gpt-4o": Splitting(_by_case(_THREE_DIGITS, ending=f"{_CONTRACTION}?")),
}


def read_splitting(model: GgufModel) -> Splitting | None:
    """The rule of a byte-level tokenizer, or None for SentencePiece, which has no words. Refuses any other."""
    kind, rule = model.get("tokenizer.ggml.model", str), model.get("tokenizer.ggml.pre", str, "default")
    if kind not in ("gpt2", "llama"):
        supported = "'gpt2' (byte-level) and 'llama' (SentencePiece)"
        raise StartupError(f"{model.name} has a tokenizer of the type {kind!r}; supported are {supported}")
    for option in ("normalizer.lowercase", "normalizer.strip_accents", "remove_extra_whitespaces", "dna_auto_tags"):
        if model.get(f"tokenizer.ggml.{option}", object, False):
            raise StartupError(f"{model.name} sets tokenizer.ggml.{option}, which is not supported")
    if kind == "llama" and rule == "default":
        return None
    if rule == "default":
        raise StartupError(f"{model.name} does not say how its text is split (tokenizer.ggml.pre): convert it again")
    if kind == "llama" or rule not in _RULES:
        supported = "'default'" if kind == "llama" else ", ".join(sorted(_RULES))
        raise StartupError(f"{model.name} sets tokenizer.ggml.pre to {rule!r}; supported are {supported}")
    return _RULES[rule]
