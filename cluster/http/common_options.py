"""The options that every route which generates takes, most of them Foredraft's own."""

from typing import TYPE_CHECKING, Any, Literal

from pydantic import BaseModel, create_model

from foredraft.cluster.http.bodies import Body, check_goes_with
from foredraft.decoding.request import SAMPLING_OPTIONS, Exact, Margin, Mode, Rejection, Rule, Speculation, TopK

if TYPE_CHECKING:  # A type checker cannot follow a base class that is made at run time.
    SamplingFields = BaseModel
else:
    SamplingFields = create_model(
        "SamplingFields", **{name: (option.type | None, None) for name, option in SAMPLING_OPTIONS.items()}
    )


class SpeculationOptions(Body):
    mode: Literal["auto", "off", "serial", "pipelined"] = "auto"
    max_draft_tokens: int | None = None
    rule: Literal["exact", "rejection", "top_k", "margin"] = "exact"
    k: int | None = None
    delta: float | None = None
    prediction: str = ""

    def translated(self) -> Speculation:
        check_goes_with("speculation.k", self.k, "rule", self.rule, "top_k")
        check_goes_with("speculation.delta", self.delta, "rule", self.rule, "margin")
        rule: Rule = Rejection() if self.rule == "rejection" else Exact()
        if self.k is not None:
            rule = TopK(self.k)
        if self.delta is not None:
            rule = Margin(self.delta)
        return Speculation(Mode(self.mode), self.max_draft_tokens, rule)


class CommonOptions(Body, SamplingFields):
    """The fields below, and one for each sampling option."""

    model: str | None = None
    stream: bool = False
    min_tokens: int = 0
    ignore_eos: bool = False
    speculation: SpeculationOptions = SpeculationOptions()
    cache_salt: str = ""
    receipt: bool = False
    expected_fingerprint: str = ""

    def query_fields(self) -> dict[str, Any]:
        """The fields of a `Query` that these options decide. The prediction is not among them: it has two places."""
        return {
            "model": self.model,
            "sampling": self._sampling(),
            "min_tokens": self.min_tokens,
            "ignore_eos": self.ignore_eos,
            "speculation": self.speculation.translated(),
            "cache_salt": self.cache_salt,
            "receipt": self.receipt,
            "expected_fingerprint": self.expected_fingerprint,
        }

    def _sampling(self) -> dict[str, float]:
        """The options that are set, with other servers' spellings of "no top-k" and "greedy" put as ours."""
        sampling = self.model_dump(include=set(SAMPLING_OPTIONS), exclude_none=True)
        if sampling.get("top_k") == -1:
            sampling["top_k"] = 0
        if sampling.get("top_p") == 0:
            sampling |= {"top_p": 1.0, "temperature": 0.0}
        return sampling
