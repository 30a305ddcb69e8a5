"""A Serve replica: it holds both fronts, and supervises its own target and drafter."""

import asyncio
import gc
import os
import pickle
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from starlette.types import Scope

from foredraft.actors.site import naming_the_node
from foredraft.cluster import ray_internals
from foredraft.cluster.api.auth import ApiKey
from foredraft.cluster.config import Config
from foredraft.cluster.grpc.front import GrpcFront
from foredraft.cluster.grpc.status import keep_aborts_out_of_the_log
from foredraft.cluster.http import relayed
from foredraft.cluster.loopback import is_embedded
from foredraft.cluster.relay.courier import Couriers
from foredraft.cluster.relay.inbox import Relayed
from foredraft.cluster.scaling import autoscaling, routing
from foredraft.text.configs.drafters import Kind
from foredraft.text.hub import kind_of

if TYPE_CHECKING:
    from fastapi import FastAPI

    from foredraft.text.tokenizer import Tokenizer


class Replica(GrpcFront):
    """The class that Serve deploys: an engine, the service over it, and both fronts over that.

    Whatever is slow to import is imported in a method, so that only the replica's own process pays for it.
    """

    _may_have_peers = False

    async def __init__(self, config: Config, api_key: ApiKey | None) -> None:  # type: ignore[misc]
        from foredraft.cluster.engine.engine import Engine
        from foredraft.cluster.engine.launcher import RayLauncher

        if is_embedded():
            ray_internals.confine_replica()
        keep_aborts_out_of_the_log()
        if api_key is None or not api_key.required:
            api_key = ApiKey.from_environment()
        self._engine = Engine(config.with_full_names(), RayLauncher(config))
        # The actors load while the tokenizers do. If either fails, they die with this process.
        tokenizers = asyncio.to_thread(naming_the_node()(_load_tokenizers), config)
        _, (tokenizer, drafter_tokenizer) = await asyncio.gather(self._engine.start(), tokenizers)

        from foredraft.cluster.api.service import Service

        with naming_the_node():  # The files of keys are read here.
            service = Service(config, tokenizer, self._engine, drafter_tokenizer)
            super().__init__(service, self._engine, api_key, Couriers(ray_internals.RemoteProxy))

    def __serve_build_asgi_app__(self) -> "FastAPI":
        """The HTTP front. Serve asks for it once the constructor has returned."""
        from foredraft.cluster.http.app import build_app

        self._http_app = build_app(self._service, self._api_key)
        gc.freeze()  # Else each full collection walks all of transformers and FastAPI, and stalls every stream.
        return self._http_app

    async def answer_http(self, scope: Scope, request: Relayed) -> bytes:
        """An HTTP call from a proxy that has our guard. Any other proxy reaches the same app in Serve's own way."""
        async with self._couriers.open(request.reply_to) as outlet:
            return pickle.dumps(await relayed.answer(self._http_app, scope, request.body, outlet))

    async def check_health(self) -> None:
        """Raise if Serve should replace this replica."""
        self._engine.check_health()

    async def serving_among(self) -> tuple[bool, bool]:
        """For the proxies' health checks: whether this replica serves, and whether there may be others to ask."""
        return self._engine.serving, self._may_have_peers

    async def drain(self) -> None:
        await self._engine.drain(self._service.config.drain_seconds)

    async def timeline(self) -> dict[str, object]:
        return await self._engine.timeline()

    async def __del__(self) -> None:
        if hasattr(self, "_engine"):  # Serve calls this even if the constructor failed.
            await self._engine.close()


class ClusterReplica(Replica):
    """One of several, which Serve adds, routes between and retires."""

    _may_have_peers = True

    async def record_autoscaling_stats(self) -> dict[str, float]:
        return autoscaling.report(self._engine.load())

    async def record_routing_stats(self) -> dict[str, bool]:
        has_room = self._engine.load().open_requests < self._service.config.capacity
        return routing.report(self._engine.serving, has_room)


def _load_tokenizers(config: Config) -> tuple["Tokenizer", "Tokenizer | None"]:
    """Load the target's tokenizer, and the draft model's if that has another."""
    config = config.with_full_names()
    with _torch_hidden():
        from foredraft.text.tokenizer import Tokenizer
        from foredraft.text.translation import have_same_tokens

        tokenizer = Tokenizer.load(config.target, config.chat_template)
        if not config.draft_model or kind_of(config.draft_model) is not Kind.MODEL:
            return tokenizer, None
        drafter_tokenizer = Tokenizer.load(config.draft_model)
    return tokenizer, None if have_same_tokens(tokenizer, drafter_tokenizer) else drafter_tokenizer


@contextmanager
def _torch_hidden() -> Iterator[None]:
    """Make `import torch` fail for a while, unless it has been imported already.

    Tokenizers need no torch, but transformers imports it if its one look finds it: seconds, and hundreds of MB.
    """
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # Or it would say that torch is missing.
    hidden = sys.modules.get("torch") is None
    if hidden:
        sys.modules["torch"] = None  # type: ignore[assignment]
    try:
        yield
    finally:
        if hidden:
            del sys.modules["torch"]
