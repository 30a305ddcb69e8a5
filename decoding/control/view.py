"""What the controller may know of a running request."""

from typing import Protocol, TypeVar

from foredraft.decoding.decay import DecayingMean
from foredraft.decoding.output import Stats
from foredraft.decoding.protocol import Draft, DraftParams
from foredraft.decoding.request import Mode, Request


class SequenceView(Protocol):
    """A part of the target's `Sequence`, which describes each member. The controller changes only `acceptance`."""

    request: Request
    mode: Mode
    needs_proposals: bool
    tokens: list[int]
    stats: Stats
    acceptance: DecayingMean
    draft: Draft | None
    draft_params: DraftParams
    waiting_since: float

    @property
    def prefilling(self) -> bool: ...

    @property
    def remaining(self) -> int: ...


SequenceT = TypeVar("SequenceT", bound=SequenceView)
