"""The one interface by which the drafter's loop knows every kind of drafter."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from foredraft.decoding.drafter.planner import Planner, Step
from foredraft.decoding.pages import PagePool
from foredraft.decoding.request import Request
from foredraft.models.memory import drafter_cache, empty_cache
from foredraft.models.runner import Runner


class Setting(NamedTuple):
    """What a drafter learns once the target is up."""

    vocab_size: int
    pages_of_target: int
    make_sampler: Callable[[Request], Any]
    incarnation: int


class DraftSource(Protocol):
    page_bytes: int  # Of its cache.

    def start(self, setting: Setting) -> Planner:
        """Time the model, make its cache, and return the planner of its steps. That has its traits."""

    def propose(self, step: Step, background: bool, meanwhile: Callable[[], None]) -> list[Any]:
        """Run a step, and return what its planner records. The other arguments are those of a `Batch`."""


def reserve_cache(runner: Runner, device: str, setting: Setting) -> PagePool:
    return empty_cache(runner, drafter_cache(runner, device, setting.pages_of_target))
