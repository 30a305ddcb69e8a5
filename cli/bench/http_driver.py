"""Timing a reply of any OpenAI-compatible server."""

import os
import time
from typing import Any

import aiohttp
from aiohttp.http import HttpProcessingError

from foredraft.cli.bench.errors import BenchError
from foredraft.cli.bench.events import complaint, read_sample
from foredraft.cli.bench.records import Request, Sample
from foredraft.cli.bench.sides import HttpSide


class HttpDriver:
    def __init__(self, side: HttpSide) -> None:
        self._side = side
        self._session = aiohttp.ClientSession(
            headers=_authorization(side),
            # A server may drop a connection that idles through the other sides' turns, so none is kept.
            connector=aiohttp.TCPConnector(limit=0, force_close=True),
            timeout=aiohttp.ClientTimeout(total=None),
        )

    async def measure(self, request: Request) -> Sample:
        url = self._side.url + ("/completions" if request.raw else "/chat/completions")
        sent = time.perf_counter()
        try:
            async with self._session.post(url, json=self._body(request), allow_redirects=False) as response:
                if response.status != 200:
                    raise BenchError(f"HTTP {response.status} from {url}: {complaint(await response.read())}")
                # Parsing waits for the end, so that it does not spread out events that came together.
                lines = [(time.perf_counter() - sent, line) async for line in response.content]
        except aiohttp.ClientConnectorError as error:
            raise BenchError(f"cannot connect to {url}: {error.os_error}") from None
        except (aiohttp.ClientError, HttpProcessingError) as error:
            raise BenchError(f"no whole HTTP reply from {url}: {' '.join(str(error).split())}") from None
        return read_sample(request, lines)

    async def close(self) -> None:
        await self._session.close()

    def _body(self, request: Request) -> dict[str, Any]:
        prompt = request.prompt
        body = self._side.body | {
            "temperature": request.temperature,
            "seed": request.seed,
            "top_p": 1,
            "max_tokens": request.max_tokens,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        body |= {"prompt": prompt.text} if request.raw else {"messages": [{"role": "user", "content": prompt.text}]}
        if request.ignore_eos:
            body["ignore_eos"] = True
        if self._side.fresh_salts:
            body["cache_salt"] = request.cache_salt
        if prompt.prediction and self._side.sends_predictions:
            body["prediction"] = {"type": "content", "content": prompt.prediction}
        return body


def _authorization(side: HttpSide) -> dict[str, str]:
    """There is no default variable, so that no server is sent a key that was meant for another."""
    if side.api_key_env is None:
        return {}
    key = os.environ.get(side.api_key_env, "").strip()
    if not (key and key.isascii() and key.isprintable()):
        raise BenchError(f"side {side.name}: the variable that api_key_env names must hold a key in printable ASCII")
    return {"Authorization": f"Bearer {key}"}
