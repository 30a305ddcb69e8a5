"""The fields that /v1/responses and /v1/messages have in common, most of them Foredraft's own."""

import datetime
from collections.abc import Mapping, Sequence
from typing import Annotated, Any

from pydantic import Field, Strict
from pydantic_core import to_json

from foredraft.cluster.api.chat import Chat
from foredraft.cluster.api.query import JsonSchema, Query
from foredraft.cluster.http.bodies import SamplingFields, SpeculationOptions
from foredraft.cluster.http.queries import speculation_of
from foredraft.cluster.http.tolerant import TolerantBody, refused
from foredraft.decoding.request import SAMPLING_OPTIONS

# Taking one of these for unknown would give another reply than the caller asked for.
ChatOnly = Annotated[None, refused("only /v1/chat/completions takes it", unless=(False, [], {}))]


class CommonOptions(TolerantBody, SamplingFields):
    """It inherits a field for each sampling option."""

    model: str | None = None
    stream: bool = False
    min_tokens: int = 0
    ignore_eos: bool = False
    speculation: SpeculationOptions = SpeculationOptions()
    cache_salt: str = ""
    receipt: bool = False
    expected_fingerprint: str = ""
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    date: Annotated[datetime.date, Strict(False)] | None = None  # JSON has it as a string.

    n: Annotated[None, refused("this route gives one reply", unless=(1,))] = None
    logit_bias: ChatOnly = None
    logprobs: ChatOnly = None
    max_completion_tokens: ChatOnly = None
    prediction: ChatOnly = None
    reasoning_effort: ChatOnly = None
    response_format: ChatOnly = None
    stop: ChatOnly = None
    stop_token_ids: ChatOnly = None

    def query(
        self, chat: Chat, max_tokens: int | None, schema: Mapping[str, Any] | None, stop: Sequence[str] = ()
    ) -> Query:
        return Query(
            input=chat,
            model=self.model,
            sampling=self.model_dump(include=set(SAMPLING_OPTIONS), exclude_none=True),
            max_tokens=max_tokens,
            min_tokens=self.min_tokens,
            stop=stop,
            ignore_eos=self.ignore_eos,
            speculation=speculation_of(self.speculation),
            prediction=self.speculation.prediction,
            constraint=None if schema is None else JsonSchema(to_json(schema).decode()),
            cache_salt=self.cache_salt,
            receipt=self.receipt,
            expected_fingerprint=self.expected_fingerprint,
        )
