"""A back end serves only once it has passed the checks at load, and on every rank or none."""

import gc
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from foredraft.decoding.errors import StartupError, first_line
from foredraft.models import selfcheck
from foredraft.models.backends.choice import Backend
from foredraft.models.backends.errors import UnsupportedError
from foredraft.models.group import Group, first_problem
from foredraft.models.program.program import Program
from foredraft.models.reference import Reference
from foredraft.models.runner import BackendRunner, Runner


class Chosen(NamedTuple):
    runner: BackendRunner
    backend: Backend
    problem: str | None  # What is wrong with the best back end, if this is not it.


class _Rehearsal(Group):
    """A group that talks to nobody until it is `live`. A rank whose kernel raises then leaves no other waiting."""

    def __init__(self, group: Group) -> None:
        self._group, self.rank, self.size, self.live = group, group.rank, group.size, False

    def gather(self, part: torch.Tensor) -> torch.Tensor:
        return self._group.gather(part) if self.live else torch.stack([part] * self.size)


def first_that_passes(
    name: str,
    backends: Sequence[Backend],
    attempt: Callable[[Backend], BackendRunner | str],
    allow_fallback: bool = True,
) -> Chosen:
    """The best back end whose `attempt` returns a runner, rather than why it cannot be trusted."""
    problems: list[str] = []
    for backend in backends:
        outcome = attempt(backend)
        if not isinstance(outcome, str):
            return Chosen(outcome, backend, problems[0] if problems else None)
        problems.append(f"{backend.title} are off, because {outcome}")
        if not allow_fallback:
            raise StartupError(f"cannot serve {name}: allow_fallback is off, and {problems[0]}")
        gc.collect()  # A GPU has no room for the weights twice.
    raise StartupError(f"nothing here computes {name} rightly: {'; '.join(problems)}")


def try_unchecked(backend: Backend, program: Program) -> BackendRunner | str:
    """A drafter's runner, or why the back end cannot run it.

    Its logits cannot change the text, so it needs no check. Its one pass compiles the kernels.
    """
    try:
        runner = backend.build(program, None)
        selfcheck.probe_logits(runner, length=1)
    except StartupError:  # Its weights are first read here, and another back end would find them as damaged.
        raise
    except Exception as error:  # As for the target.
        return _describe(error)
    return runner


def try_checked(
    backend: Backend,
    program: Program,
    length: int,
    reference: Reference | None,
    group: Group | None,
    narrowing: int = 0,
) -> BackendRunner | str:
    """A target's runner once it has passed the checks on a probe of `length` tokens, or else why it has not.

    All ranks get the same logits, so only one needs a `reference`. During the checks each sliding window has
    `narrowing` positions fewer, as it must have had for the reference.
    """

    def check(runner: Runner, expected: Reference | None) -> str | None:
        logits = selfcheck.probe_logits(runner, length)
        # Every check runs whatever the others found, so that the ranks stay in step.
        faults = {
            "their logits differ from transformers'": expected and not expected.agrees_with(logits),
            "their sampler differs from the host's": backend.samples_on_device and not selfcheck.samples_alike(runner),
            "their logits depend on the batch": backend.invariant and not selfcheck.is_invariant(runner, logits),
        }
        return next((fault for fault, found in faults.items() if found), None)

    rehearsal = _Rehearsal(group) if group else None
    try:
        runner = backend.build(program, rehearsal)
        runner.narrow_windows(narrowing)
        problem = check(runner, None if rehearsal else reference)
    except Exception as error:  # A compiler's, a driver's or a library's: the next back end may well do without it.
        problem = _describe(error)
    problem = first_problem(problem, group)
    if rehearsal and not problem:
        rehearsal.live = True
        problem = first_problem(check(runner, reference), group)
    if problem:
        return problem
    runner.narrow_windows(0)
    return runner


def _describe(error: BaseException) -> str:
    if isinstance(error, UnsupportedError):
        return str(error)
    while error.__cause__:  # Triton's own first line is only a place in the source.
        error = error.__cause__
    return f"they failed with {type(error).__name__} ({first_line(error)})"
