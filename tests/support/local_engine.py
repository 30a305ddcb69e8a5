"""A real model behind the real service, in this process and with no Ray."""

import asyncio
from contextlib import contextmanager
from types import SimpleNamespace

from foredraft.cluster.api.service import Service
from foredraft.cluster.config import Config
from foredraft.decoding.drafter.planner import Planner
from foredraft.models.sampling.sampler import Sampler
from foredraft.tools.engine import DRAFTER_COSTS, LocalEngine, cache_for

PAGES = 128


class InProcessEngine:
    """It runs one call at a time. `tamper` may change each request on its way to the model."""

    def __init__(self, runner, fingerprint, drafter=None, tamper=lambda request: request, pages=PAGES):
        planner = drafter and Planner(cache_for(drafter, pages, 1), DRAFTER_COSTS, 4096, Sampler)
        self._engine, self._tamper = LocalEngine(runner, pages, 4, planner, drafter), tamper
        self.live = set()
        self.info = SimpleNamespace(
            **runner.shape._asdict(),
            fingerprint=fingerprint,
            former_fingerprints=(),
            sampler_version=1,
            invariant=True,
            device="cpu",
            dtype="float32",
            kernels=runner.kernels,
        )

    @contextmanager
    def reserve(self, places):
        yield

    def complete(self, request_id):
        self._engine.cancel(request_id)

    async def generate(self, requests, reservation=None):
        for request in map(self._tamper, requests):
            self._engine.submit(request, Sampler(request))
        try:
            while self._engine.busy:
                for progress in self._engine.step():
                    yield progress.delta
                await asyncio.sleep(0)
        finally:
            for request in requests:
                self.complete(request.id)


def local_service(tokenizer, engine, **settings):
    return Service(Config(**{"target": "tiny", "drafter": "tinier"} | settings), tokenizer, engine)
