"""Tuned kernels serve only once they have passed the self-check, and on every rank or none."""

from collections.abc import Callable
from typing import Any

import torch

from foredraft.decoding.errors import first_line
from foredraft.models import selfcheck
from foredraft.models.group import Group
from foredraft.models.runner import Runner, on_device

_PROBLEM_BYTES = 400


class _Rehearsal:
    """A group that talks to nobody until it is `live`. A rank whose kernel raises then leaves no other waiting."""

    def __init__(self, group: Group) -> None:
        self._group, self.rank, self.size, self.live = group, group.rank, group.size, False

    def sum(self, part: torch.Tensor) -> torch.Tensor:
        return self._group.sum(part) if self.live else part.clone()

    def join(self, part: torch.Tensor) -> torch.Tensor:
        return self._group.join(part) if self.live else torch.cat([part] * self.size, -1)


def try_kernels(
    build: Callable[[Any], Runner], reference: selfcheck.Reference, invariant: bool, group: Group | None
) -> Runner | str:
    """The runner that `build` makes from a group, or why it cannot be trusted. `invariant` is what it claims to be."""

    def check(runner: Runner, whole_model: bool) -> str | None:
        logits = selfcheck.probe_logits(runner, len(reference.logits))
        # Every check runs whatever the others found, so that the ranks stay in step.
        faults = {
            "their logits differ from transformers'": whole_model and not selfcheck.agrees(logits, reference),
            "their sampler differs from the host's": on_device(runner) and not selfcheck.ranks_as_the_host_does(runner),
            "their logits depend on the batch": invariant and not selfcheck.is_invariant(runner, logits),
        }
        return next((fault for fault, found in faults.items() if found), None)

    rehearsal = _Rehearsal(group) if group else None
    try:
        runner = build(rehearsal)
        problem = check(runner, whole_model=not group)
    except Exception as error:  # A compiler's, a driver's or a library's: the plain path may well do without it.
        problem = describe(error)
    problem = first_problem(problem, group)
    if rehearsal and not problem:
        rehearsal.live = True
        problem = first_problem(check(runner, whole_model=True), group)
    return problem or runner


def describe(error: BaseException) -> str:
    while error.__cause__:  # Triton's own first line is only a place in the source.
        error = error.__cause__
    return f"they failed with {type(error).__name__} ({first_line(error)})"


def first_problem(problem: str | None, group: Group | None) -> str | None:
    """That of the lowest rank that has one."""
    if not group:
        return problem
    own = (problem or "").encode()[:_PROBLEM_BYTES].ljust(_PROBLEM_BYTES)
    everyone = group.join(torch.tensor(list(own), dtype=torch.uint8)).view(group.size, -1)
    texts = (bytes(row).decode(errors="ignore").rstrip() for row in everyone.tolist())
    return next((f"{text} on rank {rank}" for rank, text in enumerate(texts) if text), None)
