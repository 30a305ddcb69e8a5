"""The HTTP front: its routes, the key that they need, and the shape of their errors."""

from fastapi import Depends, FastAPI, HTTPException, Request
from starlette.exceptions import HTTPException as AnyHttpException
from starlette.requests import ClientDisconnect

from foredraft.cluster.api.auth import ApiKey
from foredraft.cluster.api.service import Service
from foredraft.cluster.http import chat_routes, probes
from foredraft.cluster.http.errors import respond_to_error
from foredraft.decoding.errors import ForedraftError


def build_app(service: Service, api_key: ApiKey) -> FastAPI:
    """The ASGI app with every route."""

    async def authorize(request: Request) -> None:
        if not api_key.admits(request.headers.get("authorization")):
            raise HTTPException(401, "the API key is missing or wrong", {"WWW-Authenticate": "Bearer"})

    app = FastAPI(openapi_url=None)  # Which also turns off the docs pages, whose scripts come from a CDN.
    app.include_router(probes.open_router(service))
    for routes in (chat_routes, probes):
        app.include_router(routes.router(service), dependencies=[Depends(authorize)])
    # Starlette raises again after the handler for `Exception`, so that only the unexpected reaches the log.
    for kind in (ForedraftError, AnyHttpException, ClientDisconnect, Exception):
        app.add_exception_handler(kind, respond_to_error)
    return app
