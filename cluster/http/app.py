"""The HTTP front: its routes, who may call them, and the shape of their errors."""

from fastapi import Depends, FastAPI, HTTPException, Request, Response
from starlette.exceptions import HTTPException as AnyHttpException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp

from foredraft.cluster.api.auth import ApiKey
from foredraft.cluster.api.callers import Callers
from foredraft.cluster.api.service import Service
from foredraft.cluster.api.tenants import CALLER
from foredraft.cluster.http import audit_routes, probes
from foredraft.cluster.http.anthropic import routes as messages_routes
from foredraft.cluster.http.completions import routes as completions_routes
from foredraft.cluster.http.dialects import dialect_of
from foredraft.cluster.http.errors import describe
from foredraft.cluster.http.responses import routes as responses_routes
from foredraft.cluster.http.transport import route_path
from foredraft.decoding.errors import ForedraftError


def build_app(service: Service, api_key: ApiKey) -> FastAPI:
    """The ASGI app with every route."""
    callers = Callers(api_key, service.config.api_keys_file)

    async def authorize(request: Request) -> None:
        tenant = callers.identify(request.headers.get("authorization"), request.headers.get("x-api-key"))
        if tenant is None:
            raise HTTPException(401, "the API key is missing or wrong", {"WWW-Authenticate": "Bearer"})
        CALLER.set(tenant)

    app = _App(service)
    app.include_router(probes.open_router())
    for routes in (completions_routes, responses_routes, messages_routes, audit_routes, probes):
        app.include_router(routes.router(service), dependencies=[Depends(authorize)])
    # Starlette raises again after the handler for `Exception`, so that only the unexpected reaches the log.
    for kind in (ForedraftError, AnyHttpException, ClientDisconnect, Exception):
        app.add_exception_handler(kind, _respond_to_error)
    return app


class _App(FastAPI):
    """Has CORS outermost. `add_middleware` would put it inside the handler of a 500, which no page could then read."""

    def __init__(self, service: Service) -> None:
        super().__init__(openapi_url=None)  # Which also turns off the docs pages, whose scripts come from a CDN.
        self._service = service

    def build_middleware_stack(self) -> ASGIApp:
        stack = super().build_middleware_stack()
        if not (origins := self._service.config.cors_origins):
            return stack
        return CORSMiddleware(
            stack,
            allow_origins=origins,
            allow_methods=("GET", "POST"),
            allow_headers=("*",),  # The SDKs add some with each release.
            allow_private_network=True,
            expose_headers=("Retry-After",),
        )


async def _respond_to_error(request: Request, error: Exception) -> Response:
    return dialect_of(route_path(request)).error_response(describe(error))
