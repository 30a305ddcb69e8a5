"""What a run collects. Every figure follows from it, so a saved run can be reported again with other costs."""

from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field, TypeAdapter, ValidationError

from foredraft.decoding.errors import ForedraftError
from foredraft.tools.files import read_text
from foredraft.tools.pair.plan import BASELINE, Plan, Setting

Timings = Annotated[dict[int, Annotated[float, Field(gt=0, allow_inf_nan=False)]], Field(min_length=2)]


class Mark(StrEnum):
    """A token's origin, in one character."""

    ACCEPTED = "="
    RELAXED = "~"
    CORRECTED = "x"
    ALONE = "."


KEPT = Mark.ACCEPTED + Mark.RELAXED


@dataclass
class Reply:
    prompt: int  # An index into the plan's.
    seed: int
    setting: Setting
    token_ids: list[int]
    origins: Annotated[str, Field(pattern=f"^[{''.join(Mark)}]+$")]  # A `Mark` for each token.
    text: str = ""
    stopped: bool = False  # It ended by itself, not at `max_tokens`.
    # Sums over its positions. The last two stay 0 at temperature 0, where nothing is left to chance.
    logprob: float = 0.0  # From the target's raw logits.
    theory: float = 0.0  # The chance that the proposal is kept.
    overlap: float = 0.0


@dataclass(frozen=True)
class Costs:
    hardware: str
    target: Timings  # Seconds, by the rows in a pass.
    drafter: Timings | None  # None for ngram lookup.
    round_trip: float = 0.001  # Seconds to the drafter and back. A file that lacks it was reckoned with these.


@dataclass(frozen=True)
class Results:
    plan: Plan
    fingerprint: str  # Of the target that wrote the replies.
    costs: Costs
    replies: list[Reply]
    format: Literal["foredraft-pair"] = "foredraft-pair"
    version: Literal[1] = 1

    @property
    def complete(self) -> bool:
        return len(self.replies) == len(self.plan.prompts) * self.plan.repeats * len(self.plan.settings())


def read_results(path: Path) -> Results:
    complaint = f"{path} is not what `foredraft pair --json` saves"
    try:
        results = TypeAdapter(Results).validate_json(read_text(path))
    except ValidationError as invalid:
        error = invalid.errors()[0]
        raise ForedraftError(f"{complaint}: {'.'.join(map(str, error['loc'])) or 'the file'}: {error['msg']}") from None
    plan = results.plan
    found = sorted((reply.prompt, reply.seed, str(reply.setting)) for reply in results.replies)
    trials = {(prompt, seed) for prompt, seed, _ in found if 0 <= prompt < len(plan.prompts)}
    wanted = sorted((*trial, str(setting)) for trial in trials for setting in plan.settings())
    if not found or found != wanted or BASELINE not in plan.rules:
        raise ForedraftError(f"{complaint}: its replies do not match its plan")
    return results
