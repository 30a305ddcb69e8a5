"""The two models, loaded and timed as the server's actors load and time them."""

from statistics import median

import torch

from foredraft.cluster.config import LOOKUP_DRAFTER
from foredraft.cluster.placement.hardware import usable_cores
from foredraft.decoding.control.estimates import MESSAGING_SECONDS
from foredraft.decoding.errors import ForedraftError
from foredraft.models.loading import load_drafter, load_target, resolve_device
from foredraft.models.timing import time_passes
from foredraft.text.configs.drafters import Kind
from foredraft.text.hub import fetch_pair, kind_of
from foredraft.text.tokenizer import Tokenizer
from foredraft.text.translation import have_same_tokens
from foredraft.tools.pair.plan import Plan
from foredraft.tools.pair.records import Costs
from foredraft.tools.terminal import note

TIMING_ROUNDS = 3


class Pair:
    def __init__(self, plan: Plan, device: str | None, threads: int | None) -> None:
        self.device = resolve_device(device or "auto")
        self._threads = threads or usable_cores()
        draft_model = None if plan.drafter == LOOKUP_DRAFTER else plan.drafter
        self.tokenizer = Tokenizer.load(plan.target)
        if draft_model is not None:
            _check_has_same_tokens(draft_model, self.tokenizer)
        fetch_pair(plan.target, draft_model)

        note(f"loading {plan.target}" + (f" and {draft_model}" if draft_model else ""))
        target = load_target(plan.target, self.device, threads=self._threads)
        if target.warning:
            note(f"warning: {target.warning}")
        self.target, self.fingerprint = target.runner, target.fingerprint
        self.drafter = load_drafter(draft_model, self.device, self._threads) if draft_model else None
        self.runners = [self.target, self.drafter] if self.drafter else [self.target]

    def time_passes(self) -> Costs:
        """Time both models. They take turns, so that a slow moment of the machine falls on both."""
        note("timing passes")
        rounds = [[time_passes(runner) for runner in self.runners] for _ in range(TIMING_ROUNDS)]
        target, *drafter = (
            {rows: median(table[rows] for table in tables if rows in table) for rows in sorted(set().union(*tables))}
            for tables in zip(*rounds, strict=True)
        )
        place = f"{self._threads} CPU threads" if self.device == "cpu" else torch.cuda.get_device_name()
        return Costs(
            f"{place}, {self.target.kernels} kernels", target, drafter[0] if drafter else None, MESSAGING_SECONDS
        )


def _check_has_same_tokens(name: str, target: Tokenizer) -> None:
    """Refuse a drafter that gives no distribution over the target's tokens from the text alone: rules need one."""
    cure = "give it to --candidates, which measures its speed"
    if (kind := kind_of(name)) is not Kind.MODEL:
        raise ForedraftError(f"{name} is {kind.value}, whose proposals depend on where a window begins: {cure}")
    if not have_same_tokens(target, Tokenizer.load(name)):
        raise ForedraftError(f"{name} has another tokenizer than the target: {cure}")
