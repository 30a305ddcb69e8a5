"""Rank 0 leads. It alone has a scheduler and a sampler, and the followers repeat each of its passes."""

from typing import NoReturn

import torch

from foredraft.decoding.batch import ONE_STATE, CacheSize, StateSizes
from foredraft.models.memory import NO_DRAFTING, DraftingBytes, target_cache
from foredraft.models.ranks.ranks import Ranks
from foredraft.models.runner import Batch, Result, Runner, Wrapper


class Leader(Wrapper):
    """The runner of a whole divided model."""

    def __init__(self, inner: Runner, ranks: Ranks) -> None:
        super().__init__(inner)
        self._ranks = ranks

    def run(self, batch: Batch) -> Result:
        self._ranks.send(("pass", batch.segments))
        return self.inner.run(batch)

    def reserve(self, pages: int, states: StateSizes = ONE_STATE, sliding_pages: int | None = None) -> None:
        self._ranks.send(("reserve", pages, states, sliding_pages))
        self.inner.reserve(pages, states, sliding_pages)

    def target_cache(
        self, device: str, max_running: int, asked: int | CacheSize | None, drafting: DraftingBytes = NO_DRAFTING
    ) -> CacheSize:
        """The size of the KV cache, by the rank that has the least room. `drafting` takes only from this rank's."""
        self._ranks.send(("budget", device, max_running, asked))
        return _smallest_cache(self.inner, self._ranks, device, max_running, asked, drafting)


def obey(runner: Runner, ranks: Ranks) -> NoReturn:
    """A follower's loop. It sleeps between passes, and raises once the leader has gone."""
    while True:
        match ranks.receive():
            case "pass", segments:
                runner.run(Batch(segments, discard=True))
            case "reserve", pages, states, sliding_pages:
                runner.reserve(pages, states, sliding_pages)
            case "budget", device, max_running, asked:
                _smallest_cache(runner, ranks, device, max_running, asked, NO_DRAFTING)


def _smallest_cache(
    runner: Runner, ranks: Ranks, device: str, max_running: int, asked: int | CacheSize | None, drafting: DraftingBytes
) -> CacheSize:
    if device == "cpu":  # These ranks draw on one machine's memory, where a page costs what it does on all of them.
        runner = Wrapper(runner)
        own_bytes = torch.tensor([runner.page_bytes, runner.sliding.page_bytes, *runner.state_bytes])
        runner.page_bytes, sliding_bytes, *state_bytes = ranks.gather(own_bytes).sum(0).tolist()
        runner.sliding, runner.state_bytes = runner.sliding._replace(page_bytes=sliding_bytes), StateSizes(*state_bytes)
    own = target_cache(runner, device, max_running, asked, drafting)
    counts = torch.tensor([own.pages, own.sliding_pages or own.pages, *own.states])
    pages, sliding_pages, *states = ranks.gather(counts).amin(0).tolist()
    return CacheSize(pages, StateSizes(*states), sliding_pages if sliding_pages < pages else None)
