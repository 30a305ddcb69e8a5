"""The service grpc.health.v1, which the proxy answers itself. It needs no key, because probes carry none."""

from collections.abc import Callable
from contextlib import aclosing, suppress

from grpc import StatusCode
from grpc.aio import ServicerContext
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse, HealthListResponse

from foredraft.cluster import limits
from foredraft.cluster.grpc.wire import parse
from foredraft.cluster.proxy.health import Health
from foredraft.cluster.proxy.waiting_room import WaitingRoom


class GrpcHealth:
    """Each method takes the request's bytes. One that does not stream returns those of the response."""

    def __init__(self, health_of: Callable[[str], Health], service_name: str) -> None:
        self._health_of = health_of
        self._service_name = service_name
        self._names = ("", service_name)
        self._watches = WaitingRoom(limits.MAX_WATCHES, limits.WATCH_SECONDS)

    async def Check(self, wire: bytes, context: ServicerContext) -> bytes:
        if parse(HealthCheckRequest, wire).service not in self._names:
            await context.abort(StatusCode.NOT_FOUND, f"the only service here is {self._service_name}")
        return _response(await self._health(context).check()).SerializeToString()

    async def List(self, wire: bytes, context: ServicerContext) -> bytes:
        response = _response(await self._health(context).check())
        return HealthListResponse(statuses=dict.fromkeys(self._names, response)).SerializeToString()

    async def Watch(self, wire: bytes, context: ServicerContext) -> None:
        """A watch that is over ends with OK, on which gRPC's health clients watch again."""
        is_known = parse(HealthCheckRequest, wire).service in self._names
        reported = None
        with suppress(TimeoutError):
            async with self._watches.stay(), aclosing(self._health(context).watch()) as changes:
                async for serving in changes:
                    response = _response(serving) if is_known else HealthCheckResponse(status="SERVICE_UNKNOWN")
                    if response != reported:
                        await context.write(response.SerializeToString())
                    reported = response

    def _health(self, context: ServicerContext) -> Health:
        """That of the application which the call's metadata names, as for any call through Serve."""
        return self._health_of(str(dict(context.invocation_metadata() or ()).get("application", "")))


def _response(serving: bool) -> HealthCheckResponse:
    return HealthCheckResponse(status="SERVING" if serving else "NOT_SERVING")
