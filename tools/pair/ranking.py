"""Ranking candidate drafters of any kind for one target, by the speed to expect on the user's prompts."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from statistics import geometric_mean

import torch

from foredraft.cluster.config import LOOKUP_DRAFTER
from foredraft.cluster.placement.hardware import usable_cores
from foredraft.decoding.batch import pages_for
from foredraft.decoding.control.controller import Controller
from foredraft.decoding.control.costs import CostTable
from foredraft.decoding.errors import ForedraftError, InvalidRequestError, StartupError
from foredraft.decoding.request import MAX_DRAFT_TOKENS, Mode, Request, Sampling, Speculation
from foredraft.decoding.target.scheduler import Scheduler
from foredraft.models.drafters.features import FeatureStore
from foredraft.models.drafters.kinds import open_drafter, taps_of
from foredraft.models.drafters.source import Setting
from foredraft.models.loading import load_target, resolve_device
from foredraft.models.runner import Runner
from foredraft.models.sampling.sampler import Sampler, warm_up
from foredraft.models.timing import time_passes
from foredraft.text.configs.drafters import Kind
from foredraft.text.hub import fetch_pair, kind_of
from foredraft.text.tokenizer import Tokenizer
from foredraft.tools.engine import cache_for
from foredraft.tools.pair.rehearsal import Rehearsal, Run
from foredraft.tools.prompts import Prompt
from foredraft.tools.terminal import note

_TIMED_ALONE = 12  # Tokens of each reply, which the target writes alone just before a candidate drafts all of it.


@dataclass(frozen=True)
class Contest:
    target: str
    candidates: tuple[str, ...]
    prompts: tuple[Prompt, ...]
    raw: bool
    temperatures: tuple[float, ...]
    max_tokens: int
    seed: int


@dataclass(frozen=True)
class Figures:
    """Of one candidate at one temperature, over all prompts."""

    temperature: float
    tokens_per_pass: float
    tokens_per_second: float
    speedup: float  # Over the target alone.


@dataclass(frozen=True)
class Standing:
    drafter: str
    figures: list[Figures] = field(default_factory=list)
    error: str | None = None  # Why it cannot draft for this target.

    @property
    def speedup(self) -> float:
        return geometric_mean(each.speedup for each in self.figures) if self.figures else 0.0


class Ranking:
    """Holds one target in memory, and one candidate at a time."""

    def __init__(self, contest: Contest, device: str | None, threads: int | None) -> None:
        self._contest = contest
        self.device, self._threads = resolve_device(device or "auto"), threads or usable_cores()
        self.shares_device = self.device == "cpu" or torch.cuda.device_count() < 2
        fetch_pair(contest.target, None)
        self._tokenizer = Tokenizer.load(contest.target)
        try:
            self._prompts = [self._encode(self._tokenizer, prompt) for prompt in contest.prompts]
        except InvalidRequestError as error:
            raise ForedraftError(f"{error} (--raw applies no template)") from None
        self._target: Runner | None = None
        warm_up()

    def standings(self) -> Iterator[Standing]:
        """Measure each candidate in turn. One that cannot be loaded for this target gets the reason."""
        for candidate in self._contest.candidates:
            note(f"measuring {candidate}")
            name = None if candidate == LOOKUP_DRAFTER else candidate
            try:
                rehearsal, own_prompts = self._rehearsal(name), self._own_prompts(name)
            except StartupError as error:
                yield Standing(candidate, error=str(error))
            else:
                figures = [self._figures(rehearsal, own_prompts, each) for each in self._contest.temperatures]
                yield Standing(candidate, figures)
                del rehearsal  # Its models go before the next are loaded.

    def _rehearsal(self, name: str | None) -> Rehearsal:
        contest = self._contest
        fetch_pair(contest.target, name)
        source, target = open_drafter(name, contest.target, self.device, self._threads), self._target_for(name)
        length = max(map(len, self._prompts)) + contest.max_tokens
        if length > (context := target.shape.context_length):
            cure = "lower --max-tokens or --max-prompt-chars"
            raise ForedraftError(f"the longest prompt and its reply overrun the context of {context}: {cure}")
        pages, vocab_size = pages_for(length) + 2 * MAX_DRAFT_TOKENS, target.shape.vocab_size  # With runners-up.
        controller = Controller(CostTable(time_passes(target)), self.shares_device)
        read_features = target.read if isinstance(target, FeatureStore) else None
        scheduler = Scheduler(cache_for(target, pages, 1), controller, 1, vocab_size, read_features=read_features)
        return Rehearsal(target, scheduler, source, source.start(Setting(vocab_size, 2 * pages, Sampler, 0)))

    def _target_for(self, name: str | None) -> Runner:
        """The target, loaded anew if this drafter or the last one taps it."""
        taps = taps_of(name, self._contest.target)
        if self._target is None or taps or isinstance(self._target, FeatureStore):
            self._target = None
            model = load_target(self._contest.target, self.device, threads=self._threads, taps=taps)
            self._target = (
                FeatureStore(model.runner, model.feature_width, taps.have_any_range) if taps else model.runner
            )
        return self._target

    def _own_prompts(self, name: str | None) -> Sequence[tuple[int, ...]]:
        """The prompts as a language model would read them by itself. Only one with another tokenizer does."""
        if name is None or kind_of(name) is not Kind.MODEL:
            return [()] * len(self._prompts)
        own = Tokenizer.load(name)
        with suppress(InvalidRequestError):  # It has no chat template.
            return [self._encode(own, prompt) for prompt in self._contest.prompts]
        return [tuple(own.encode(self._tokenizer.decode(prompt))) for prompt in self._prompts]

    def _encode(self, tokenizer: Tokenizer, prompt: Prompt) -> tuple[int, ...]:
        chat = [{"role": "user", "content": prompt.text}]
        return tuple(tokenizer.encode(prompt.text) if self._contest.raw else tokenizer.encode_chat(chat))

    def _figures(self, rehearsal: Rehearsal, own_prompts: Sequence[tuple[int, ...]], temperature: float) -> Figures:
        contest, alone, drafted = self._contest, list[Run](), list[Run]()
        for index, (prompt, own_prompt) in enumerate(zip(self._prompts, own_prompts, strict=True)):
            request = Request(
                id=f"{temperature}-{index}",
                prompt=prompt,
                max_tokens=contest.max_tokens,
                sampling=Sampling(contest.seed, temperature),
                end_tokens=self._tokenizer.eos_ids,
                drafter_prompt=own_prompt,
                cache_salt=str(temperature),
            )
            plain = Speculation(Mode.OFF)
            alone.append(
                rehearsal.run(replace(request, max_tokens=min(_TIMED_ALONE, contest.max_tokens), speculation=plain))
            )
            drafted.append(rehearsal.run(request))
        tokens, passes = sum(len(run.tokens) for run in drafted), sum(run.passes for run in drafted)
        return Figures(temperature, tokens / passes, _rate(drafted), _rate(drafted) / _rate(alone))


def _rate(runs: Sequence[Run]) -> float:
    """Tokens a second, after each reply's first."""
    if not (seconds := sum(run.seconds for run in runs)):
        raise ForedraftError("every reply ends with its first token, so there is no speed to measure")
    return sum(len(run.tokens) - 1 for run in runs) / seconds
