"""The Serve application: one deployment, whose replica holds both fronts and supervises the two model actors."""

import asyncio
import os
from typing import TYPE_CHECKING

from ray import serve

from foredraft.cluster import grpc_services, ray_internals
from foredraft.cluster.auth import ApiKey
from foredraft.cluster.config import Config
from foredraft.cluster.grpc_front import GrpcFront
from foredraft.cluster.grpc_status import keep_aborts_out_of_the_log
from foredraft.cluster.loopback import HOST_VARIABLE
from foredraft.cluster.placement import replica_options
from foredraft.decoding.errors import StartupError

if TYPE_CHECKING:
    from fastapi import FastAPI

    from foredraft.text.tokenizer import Tokenizer

GRPC_SERVICES = f"{grpc_services.__name__}.{grpc_services.add_to_server.__name__}"
LOGGING = {"log_level": "WARNING", "enable_access_log": False}

_SPARE_CALLS = 1024
_CLOSE_SECONDS = 10


def build(config: Config) -> serve.Application:
    """The application builder for a Serve config, whose `args` are the fields of `Config`."""
    if misplaced := config.model_fields_set & {"host", "grpc_port", "http_port"}:
        raise StartupError(f"{min(misplaced)} cannot be in args: a Serve config has http_options and grpc_options")
    return application(config)


def application(config: Config) -> serve.Application:
    deployment = serve.deployment(
        serve.ingress()(Replica),
        name="Decoder",
        # The engine bounds the queue. Serve must let more calls through, or a full engine could answer no health
        # check and refuse no request; its own queue fills only while there is no replica.
        max_ongoing_requests=config.max_running + config.max_queued + _SPARE_CALLS,
        max_queued_requests=_SPARE_CALLS,
        graceful_shutdown_timeout_s=config.drain_seconds + _CLOSE_SECONDS,
        max_constructor_retry_count=1,  # A wrong model stays wrong.
        logging_config=LOGGING,
        **replica_options(config),
    )
    return deployment.bind(config)


class Replica(GrpcFront):
    """Whatever imports torch is imported in a method, so that only the replica's own process pays for it."""

    async def __init__(self, config: Config) -> None:  # type: ignore[misc]
        from foredraft.cluster.engine import Engine

        if HOST_VARIABLE in os.environ:
            ray_internals.confine_replica()
        keep_aborts_out_of_the_log()
        api_key = ApiKey.from_environment()
        self._engine = Engine(config)
        # The actors load while the tokenizers do. If either fails, they die with this process.
        _, tokenizer = await asyncio.gather(self._engine.start(), asyncio.to_thread(_load_tokenizer, config))

        from foredraft.cluster.service import Service

        super().__init__(Service(config, tokenizer, self._engine), self._engine, api_key)

    def __serve_build_asgi_app__(self) -> "FastAPI":
        from foredraft.cluster.openai.app import build_app

        return build_app(lambda: self._service, self._api_key)

    async def check_health(self) -> None:
        self._engine.check()

    async def timeline(self) -> dict[str, object]:
        return await self._engine.timeline()

    async def __del__(self) -> None:
        if hasattr(self, "_engine"):  # Serve calls this even if the constructor failed.
            await self._engine.close()


def _load_tokenizer(config: Config) -> "Tokenizer":
    from foredraft.text.tokenizer import Tokenizer, check_same_tokenizer

    tokenizer = Tokenizer.load(config.target)
    if config.draft_model:
        check_same_tokenizer(tokenizer, Tokenizer.load(config.draft_model))
    return tokenizer
