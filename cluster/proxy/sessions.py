"""The second spelling of gRPC's session metadata. Serve routes by `session_id`, which some gateways refuse."""

from typing import Any, cast

from grpc.aio import ServicerContext


def with_serves_session_key(context: ServicerContext) -> ServicerContext:
    """The context, in which any `session-id` is called `session_id`."""
    if any(key == "session-id" for key, _ in context.invocation_metadata() or ()):
        return cast(ServicerContext, _Respelt(context))
    return context


class _Respelt:
    """Stands in for a context, whose own metadata cannot be changed."""

    def __init__(self, context: Any) -> None:
        self._context = context

    def invocation_metadata(self) -> tuple[tuple[str, str | bytes], ...]:
        given = self._context.invocation_metadata()
        return tuple(("session_id" if key == "session-id" else key, value) for key, value in given)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._context, name)
