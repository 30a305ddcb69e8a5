"""The fields that /v1/responses and /v1/messages (the routes that agents use) have in common."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any

from pydantic import Field
from pydantic_core import to_json

from foredraft.cluster.api.chat import Chat
from foredraft.cluster.api.query import JsonSchema, Query
from foredraft.cluster.http.bodies import Day
from foredraft.cluster.http.common_options import CommonOptions
from foredraft.cluster.http.tolerant import TolerantBody, refused

# Taking one of these for unknown would give another reply than the caller asked for.
ChatOnly = Annotated[None, refused("only /v1/chat/completions takes it", unless=(False, [], {}))]


class AgentOptions(TolerantBody, CommonOptions):
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    date: Day | None = None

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
            max_tokens=max_tokens,
            stop=stop,
            prediction=self.speculation.prediction,
            constraint=schema_constraint(schema),
            **self.query_fields(),
        )


def schema_constraint(schema: Mapping[str, Any] | None) -> JsonSchema | None:
    return None if schema is None else JsonSchema(to_json(schema).decode())
