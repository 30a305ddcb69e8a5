"""What is to be measured: every prompt under every setting."""

from dataclasses import dataclass
from math import inf

from foredraft.cluster.limits import MAX_RULE_K
from foredraft.decoding.request import Exact, Margin, Rejection, Rule, TopK
from foredraft.tools.prompts import Prompt

BASELINE = "exact"  # The rule that writes the target's own text. Every plan has it.


def parse_rule(text: str) -> Rule:
    try:
        match text.partition("="):
            case ("exact", "", ""):
                return Exact()
            case ("rejection", "", ""):
                return Rejection()
            case ("top_k", "=", k) if 1 <= int(k) <= MAX_RULE_K:
                return TopK(int(k))
            case ("margin", "=", delta) if 0 <= float(delta) < inf:
                return Margin(float(delta))
    except ValueError:
        pass
    raise ValueError(f"{text!r} is not exact, rejection, top_k=K (1 to {MAX_RULE_K}) or margin=DELTA (0 or more)")


@dataclass(frozen=True)
class Setting:
    temperature: float
    top_k: int  # The sampler's filter, not the rule of that name. 0 keeps every token.
    rule: str

    def __post_init__(self) -> None:
        parse_rule(self.rule)


@dataclass(frozen=True)
class Plan:
    target: str
    drafter: str
    prompts: tuple[Prompt, ...]
    raw: bool
    temperatures: tuple[float, ...]
    top_ks: tuple[int, ...]
    rules: tuple[str, ...]
    max_tokens: int
    repeats: int
    seed: int  # Of the first repeat. The noise is keyed by the prompt too, so prompts can share a seed.

    def settings(self) -> list[Setting]:
        """Every combination. A filter changes nothing at temperature 0, which is therefore run once."""
        samplings = dict.fromkeys((t, top_k if t else 0) for top_k in self.top_ks for t in self.temperatures)
        return [Setting(temperature, top_k, rule) for temperature, top_k in samplings for rule in self.rules]
