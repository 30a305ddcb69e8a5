"""From an endpoint's text back to tokens, and on to what the reference weights make of them.

A text has many spellings in tokens, and a model now and then writes one that the tokenizer would not. Leaving such
replies out would bias the rest, since they hold more than their share of rare tokens. So none is left out:

- Only a word's first token is eligible, and is judged among such tokens alone. A word starts a token in every
  spelling, and no end token, space or broken character, which an endpoint may drop, is ever expected.
- A spelling is *sure* if it has as many tokens as the endpoint reports. `evidence` says how the others count.
"""

import string
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from math import log

import numpy as np

from foredraft.cluster.config import Config
from foredraft.cluster.placement.hardware import usable_cores
from foredraft.decoding.batch import pages_for
from foredraft.decoding.errors import ForedraftError
from foredraft.decoding.request import Claim, Mode, Request, Sampling, Speculation
from foredraft.models.loading import load_target, resolve_device
from foredraft.models.runner import Runner
from foredraft.text.tokenizer import Tokenizer
from foredraft.tools.audit.choices import Choices
from foredraft.tools.audit.samples import Sample
from foredraft.tools.engine import LocalEngine, RecordingSampler

_PLAINLY_LIKELIER = log(20)
_BROKEN = "\ufffd"  # The bytes behind it are lost, and so is what follows.


@dataclass(frozen=True)
class Reading:
    """One reply, as the reference has scored it."""

    sample: Sample
    prompt_tokens: int  # As we count them.
    sure: bool
    choices: Choices | None  # None if no token was eligible.


class Reference:
    """The weights that the endpoint is held to."""

    def __init__(self, tokenizer: Tokenizer, runner: Runner) -> None:
        self._tokenizer, self._runner = tokenizer, runner
        pieces = [_whole_text(tokenizer.text_bytes(token)) for token in range(runner.shape.vocab_size)]
        self._words = np.array([piece[:1] == " " and bool(piece[1:2].strip()) for piece in pieces])
        self._words_and_marks = self._words | [bool(piece) and piece[0] in string.punctuation for piece in pieces]
        self._ends_in_a_letter = [piece[-1:].isalpha() for piece in pieces]

    @classmethod
    def load(cls, config: Config) -> "Reference":
        device = resolve_device(config.device)
        threads = config.target_threads or usable_cores()
        target = load_target(
            config.target,
            device,
            config.dtype,
            threads,
            context_length=config.context_length,
            quantization=config.quantization,
            kv_cache_dtype=config.kv_cache_dtype,
        )
        return cls(Tokenizer.load(config.target, config.chat_template), target.runner)

    def read(self, samples: Sequence[Sample]) -> list[Reading]:
        may_trim = not any(sample.text[:1].isspace() for sample in samples)
        # One cache serves all replies, since a GPU records its graphs anew for each cache.
        longest = max(map(self._most_tokens, samples), default=1)
        engine = LocalEngine(self._runner, pages_for(longest), max_running=1)
        return [self._read(engine, sample, may_trim) for sample in samples]

    def _most_tokens(self, sample: Sample) -> int:
        """The length of the prompt and the reply, whichever way that is spelled."""
        text = sample.text.partition(_BROKEN)[0]
        reply = max(len(self._spell(text)), len(self._spell(" " + text)))
        return min(len(self._encode_prompt(sample)) + reply, self._runner.shape.context_length)

    def _read(self, engine: LocalEngine, sample: Sample, may_trim: bool) -> Reading:
        prompt = self._encode_prompt(sample)
        if (room := self._runner.shape.context_length - len(prompt)) <= 0:
            raise ForedraftError(f"the prompt of sample {sample.index} fills the reference's context")
        text, broken, _ = sample.text.partition(_BROKEN)
        tokens, sure = self._spell(text), not broken
        if text and (may_trim or not tokens):
            tokens, plain = self._restore_space(engine, prompt, text)
            sure &= plain
        end_tokens = 0 if sample.finish_reason == "length" else 1  # Some endpoints count it and some do not.
        sure &= sample.completion_tokens in (len(tokens), len(tokens) + end_tokens)
        parts = list(self._choices(engine, prompt, tokens[:room], sample.temperature))
        return Reading(sample, len(prompt), sure, Choices.join(parts) if parts else None)

    def _encode_prompt(self, sample: Sample) -> list[int]:
        if not isinstance(sample.prompt, str):
            return self._tokenizer.encode_chat([message.model_dump() for message in sample.prompt])
        bare = self._tokenizer.encode_output(sample.prompt)  # Not every endpoint adds a BOS.
        return bare if len(bare) == sample.prompt_tokens else self._tokenizer.encode(sample.prompt)

    def _spell(self, text: str) -> list[int]:
        """The tokens that spell `text` exactly, or none if the tokenizer cannot."""
        for lead in ("", "\n"):  # SentencePiece puts a space before a text, but not after a newline.
            skipped = len(self._tokenizer.encode_output(lead))
            if self._tokenizer.decode(tokens := self._tokenizer.encode_output(lead + text)[skipped:]) == text:
                return tokens
        return []

    def _restore_space(self, engine: LocalEngine, prompt: list[int], text: str) -> tuple[list[int], bool]:
        """The likelier of `text` with a space before it and without, and whether it is plainly so."""
        spellings = [tokens for tokens in (self._spell(text), self._spell(" " + text)) if tokens]
        if len(spellings) < 2:
            return (spellings[0], True) if spellings else ([], False)
        (logits,) = self._logits(engine, prompt, spellings[0][:1])
        lead = float(logits[spellings[1][0]] - logits[spellings[0][0]])
        return spellings[1] if lead > 0 else spellings[0], abs(lead) >= _PLAINLY_LIKELIER

    def _choices(
        self, engine: LocalEngine, prompt: list[int], tokens: list[int], temperature: float
    ) -> Iterator[Choices]:
        """The reference's choices at each eligible token. The first never is one, as it may have lost a space."""
        if len(tokens) < 2:
            return
        rows = islice(self._logits(engine, prompt, tokens), 1, None)
        for previous, token, logits in zip(tokens[:-1], tokens[1:], rows, strict=True):
            eligible = self._words_and_marks if self._ends_in_a_letter[previous] else self._words
            if eligible[token] and (temperature or eligible[logits.argmax()]):
                yield Choices.of(logits, eligible, token, temperature)

    def _logits(self, engine: LocalEngine, prompt: list[int], reply: list[int]) -> Iterator[np.ndarray]:
        """The reference's logits for each position of `reply`, which the scheduler replays as it does a receipt."""
        greedy = Sampling(temperature=0)  # Any settings would do: only the raw logits are used.
        claim = Claim(tuple(reply), greedy)
        request = Request("", tuple(prompt), len(reply), greedy, Speculation(Mode.OFF), claim=claim)
        sampler = RecordingSampler(request)
        engine.submit(request, sampler)
        while engine.busy:
            failed = any(delta.error for _, delta in engine.step())
            rows = sampler.take_rows()
            if failed or not all(np.isfinite(row).all() for row in rows):
                raise ForedraftError("the reference's logits are not finite: try another --dtype")
            yield from rows


def _whole_text(piece: bytes) -> str:
    try:
        return piece.decode()
    except UnicodeDecodeError:
        return ""
