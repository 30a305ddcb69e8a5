"""From the evidence to a verdict."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import exp, log

from foredraft.tools.audit.causes import Effect, best_fit
from foredraft.tools.audit.cheats import Cheat
from foredraft.tools.audit.choices import TINY, Choices
from foredraft.tools.audit.evidence import Evidence
from foredraft.tools.audit.reference import Reading
from foredraft.tools.audit.verdict import Verdict


@dataclass(frozen=True)
class Finding:
    verdict: Verdict
    p_value: float
    level: float
    rounding: float
    cause: Cheat | None  # Given only if the p-value is within the level.
    doubt: str | None  # Why the verdict is inconclusive.
    ruled_out: dict[Cheat, bool]
    effects: list[Effect]
    replies: int
    unsure_replies: int


def judge(readings: Sequence[Reading], level: float, rounding: float, trust_template: bool = False) -> Finding:
    evidence = Evidence.of(readings, rounding)
    log_p_value, ruled_out = evidence.log_p_value(), evidence.ruled_out()
    unsure = sum(not reading.sure for reading in readings)
    cause = None
    if log_p_value <= log(level):
        cause = _cause(readings, evidence, level)
        doubt = _doubt_of_the_prompts(readings) or (None if trust_template else _doubt_of_the_template(readings, cause))
    elif all(ruled_out.values()):
        doubt = None
    else:
        doubt = _doubt_of_the_prompts(readings) or _lack_of_evidence(len(readings), unsure)
    temperatures = sorted({reading.sample.temperature for reading in readings if reading.choices})
    return Finding(
        verdict=Verdict.INCONCLUSIVE if doubt else Verdict.INCONSISTENT if cause else Verdict.CONSISTENT,
        p_value=max(exp(log_p_value), TINY),
        level=level,
        rounding=rounding,
        cause=cause,
        doubt=doubt,
        ruled_out=ruled_out,
        effects=[
            Effect.of(temperature, [r.choices for r in readings if r.choices and r.sample.temperature == temperature])
            for temperature in temperatures
        ],
        replies=len(readings),
        unsure_replies=unsure,
    )


def _cause(readings: Sequence[Reading], evidence: Evidence, level: float) -> Cheat:
    """The cheat that fits best, by the greedy replies if they accuse, and else by the sampled ones.

    Greedy replies show weights and acceptance most plainly, and only sampled ones show a sampler's settings.
    """
    log_p_values = {greedy: evidence[evidence.greedy == greedy].log_p_value() for greedy in set(evidence.greedy)}
    bar = max(log(level), min(log_p_values.values()))
    fits = {
        greedy: best_fit(
            Choices.join([r.choices for r in readings if r.choices and (r.sample.temperature == 0) == greedy]), greedy
        )
        for greedy, log_p_value in log_p_values.items()
        if log_p_value <= bar
    }
    return fits.get(True) or fits[False]


def _doubt_of_the_prompts(readings: Sequence[Reading]) -> str | None:
    for reading in readings:
        if (theirs := reading.sample.prompt_tokens) is None:
            return "the endpoint reports no usage, so there is no telling which tokens its model read and wrote"
        if theirs != reading.prompt_tokens:
            return (
                f"the endpoint counts {theirs} tokens in a prompt of {reading.prompt_tokens}: "
                "it has another chat template, a system prompt of its own or another tokenizer"
            )
    return None


def _doubt_of_the_template(readings: Sequence[Reading], cause: Cheat) -> str | None:
    if cause.cuts_the_tail or all(isinstance(reading.sample.prompt, str) for reading in readings):
        return None
    return (
        "another chat template of the same length could have this effect: "
        "use --api completions, or --trust-template if you know it to be the reference's"
    )


def _lack_of_evidence(replies: int, unsure: int) -> str:
    if 2 * unsure > replies:
        return f"{unsure} of {replies} replies do not have the reported count of tokens, so they prove nothing"
    return "there are too few words to rule out every stated cheat: raise --requests"
