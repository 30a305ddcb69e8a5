"""The rules by which byte-level tokenizers cut a text into words. A GGUF file holds only the name of its rule."""

from typing import NamedTuple

from foredraft.decoding.errors import StartupError
from foredraft.text.gguf.model import GgufModel

_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"  # One space or sign may begin a word.
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_DIGIT, _THREE_DIGITS = r"\p{N}", r"\p{N}{1,3}"


def _by_letters(number: str, letter: str = r"\p{L}") -> str:
    signs = rf" ?[^\s{letter}\p{{N}}]+[\r\n]*"
    return "|".join([_CONTRACTION, f"{_LEAD}[{letter}]+", number, signs, _SPACES])


def _by_case(number: str, ending: str = "") -> str:
    words = [f"{_LEAD}{_UPPER}*{_LOWER}+{ending}", f"{_LEAD}{_UPPER}+{_LOWER}*{ending}"]
    return "|".join([*words, number, r" ?[^\s\p{L}\p{N}]+[\r\n/]*", _SPACES])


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
    **dict.fromkeys(("gpt-2", "phi-2", "exaone4", "granite-docling"), Splitting()),
    **dict.fromkeys(("smollm", "refact", "starcoder"), Splitting(isolates_digits=True)),
    **dict.fromkeys(("llama-bpe", "llama3", "llama-v3", "lfm2"), _LLAMA3),
    **dict.fromkeys(("smaug-bpe", "glm4"), _LLAMA3._replace(adds_bos=False)),
    "dbrx": Splitting(_by_letters(_THREE_DIGITS)),
    **dict.fromkeys(("qwen2", "deepseek-r1-qwen"), Splitting(_by_letters(_DIGIT), composes_accents=True)),
    "qwen35": Splitting(_by_letters(_DIGIT, letter=r"\p{L}\p{M}"), composes_accents=True),
    **dict.fromkeys(("tekken", "pixtral"), Splitting(_by_case(_DIGIT), takes_whole_words=True, adds_bos=True)),
    "gpt-4o": Splitting(_by_case(_THREE_DIGITS, ending=f"{_CONTRACTION}?")),
}
# Under `tokenizer.ggml`.
_REFUSED_OPTIONS = (
    *("normalizer.lowercase", "normalizer.strip_accents", "remove_extra_whitespaces"),
    *("dna_auto_tags", "suppress_tokens"),
)


def read_splitting(model: GgufModel) -> Splitting | None:
    """A byte-level tokenizer's rule, or None for SentencePiece and Gemma 4, which have no words. Refuses any other."""
    kind, rule = model.get("tokenizer.ggml.model", str), model.get("tokenizer.ggml.pre", str, "default")
    if kind not in ("gpt2", "llama", "gemma4"):
        supported = "'gpt2' (byte-level), 'llama' (SentencePiece) and 'gemma4'"
        raise StartupError(f"{model.name} has a tokenizer of the type {kind!r}; supported are {supported}")
    for option in _REFUSED_OPTIONS:
        if model.get(f"tokenizer.ggml.{option}", object, False):
            raise StartupError(f"{model.name} sets tokenizer.ggml.{option}, which is not supported")
    if kind == "gemma4" or (kind == "llama" and rule == "default"):
        return None
    if rule == "default":
        raise StartupError(f"{model.name} does not say how its text is split (tokenizer.ggml.pre): convert it again")
    if kind == "llama" or rule not in _RULES:
        supported = "'default'" if kind == "llama" else ", ".join(sorted(_RULES))
        raise StartupError(f"{model.name} sets tokenizer.ggml.pre to {rule!r}; supported are {supported}")
    # Granite's experts have Refact's vocabulary but do not isolate digits, which the converter's probe cannot tell.
    if rule == "refact" and model.get("general.architecture", str) == "granitemoe":
        return Splitting()
    return _RULES[rule]
