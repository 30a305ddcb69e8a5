"""Sending one request of a batch, again if need be."""

import asyncio
import json
import random
import time
from collections.abc import Callable
from dataclasses import dataclass
from itertools import count

import aiohttp
from aiohttp.http import HttpProcessingError

from foredraft.decoding.errors import ForedraftError
from foredraft.tools.batch.jobs import Job
from foredraft.tools.batch.results import Result, answered
from foredraft.tools.endpoints import authorization, complaint

_FULL, _INTERNAL, _DOWN, _NOT_ADMITTED = 429, 500, (502, 503, 504), (401, 403)
_INTERNAL_TRIES = 3
_CONNECT_SECONDS = 10
_TRANSPORT_ERRORS = (aiohttp.ClientError, HttpProcessingError, TimeoutError)


@dataclass(frozen=True)
class Endpoint:
    base_url: str  # With its /v1.
    key: str | None = None
    patience: float = 300.0  # Seconds for which the server may be down. A replica's successor has to load its models.
    longest_pause: float = 5.0
    check_running: Callable[[], None] = lambda: None  # Raises if the server is known to be gone for good.


class Sender:
    """Sends jobs to one server. A failure that is the server's state never becomes a request's result."""

    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self._down_since: float | None = None
        self._session = aiohttp.ClientSession(
            headers={"Content-Type": "application/json", **authorization(endpoint.key)},
            connector=aiohttp.TCPConnector(limit=0),
            timeout=aiohttp.ClientTimeout(total=None, sock_connect=_CONNECT_SECONDS),
        )

    async def aclose(self) -> None:
        await self._session.close()

    async def greet(self) -> None:
        """Fails at once on a wrong address or key, which `send` would take for a server that is down."""
        url = f"{self._endpoint.base_url}/models"
        try:
            status, _ = await asyncio.wait_for(self._call("GET", url), 3 * _CONNECT_SECONDS)
        except aiohttp.ClientResponseError:
            raise ForedraftError(f"{url} does not answer in HTTP: name the HTTP port, and not gRPC's") from None
        except _TRANSPORT_ERRORS as error:
            raise ForedraftError(f"no HTTP server answers at {url}: {self._told(error)}") from None
        if status not in (200, _FULL, *_DOWN):
            raise ForedraftError(f"{url} answers with the status {status}, so it is no OpenAI-compatible server")

    async def send(self, job: Job) -> Result:
        url, internal_errors = self._endpoint.base_url + job.route.removeprefix("/v1"), 0
        for tries in count():
            try:
                status, content = await self._call("POST", url, job.body)
            except _TRANSPORT_ERRORS as error:
                self._note_outage(self._told(error))
            else:
                if status == _INTERNAL:
                    internal_errors += 1
                if status in _DOWN:
                    self._note_outage(complaint(content, self._endpoint.key))
                else:
                    self._down_since = None
                    tries_again = status == _FULL or (status == _INTERNAL and internal_errors < _INTERNAL_TRIES)
                    if not tries_again:
                        break
            await asyncio.sleep(random.uniform(0.5, 1) * min(0.1 * 2 ** min(tries, 10), self._endpoint.longest_pause))
        try:
            return answered(job, status, json.loads(content))
        except (ValueError, RecursionError):
            told = complaint(content, self._endpoint.key)
            if status == 200:
                raise ForedraftError(f"{url} does not answer in JSON: {told}") from None
            return answered(job, status, {"error": {"message": told}})

    async def _call(self, method: str, url: str, body: bytes | None = None) -> tuple[int, bytes]:
        async with self._session.request(method, url, data=body, allow_redirects=False) as response:
            content = await response.read()
        if response.status in _NOT_ADMITTED:
            raise ForedraftError(f"{url} refuses the caller: {complaint(content, self._endpoint.key)}")
        return response.status, content

    def _note_outage(self, cause: str) -> None:
        """Raises once the server has answered nobody for too long."""
        self._endpoint.check_running()
        if self._down_since is None:
            self._down_since = time.monotonic()
        if time.monotonic() - self._down_since >= self._endpoint.patience:
            raise ForedraftError(f"the server has been down for {self._endpoint.patience:g} s: {cause}")

    def _told(self, error: Exception) -> str:
        return complaint((str(error) or type(error).__name__).encode(), self._endpoint.key)
