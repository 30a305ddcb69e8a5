"""Timing a reply of any OpenAI-compatible server."""

import time
from typing import Any

import aiohttp
from aiohttp.http import HttpProcessingError

from foredraft.decoding.errors import ForedraftError
from foredraft.tools.bench.events import read_sample
from foredraft.tools.bench.records import Request, Sample
from foredraft.tools.bench.sides import HttpSide
from foredraft.tools.endpoints import authorization, complaint, read_key


class HttpDriver:
    def __init__(self, side: HttpSide) -> None:
        self._side = side
        self._key = read_key(side.api_key_env, f"api_key_env of side {side.name}")
        self._session = aiohttp.ClientSession(
            headers=authorization(self._key),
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
                    reason = complaint(await response.read(), self._key)
                    raise ForedraftError(f"HTTP {response.status} from {url}: {reason}")
                # Parsing waits for the end, so that it does not spread out events that came together.
                lines = [(time.perf_counter() - sent, line) async for line in response.content]
        except aiohttp.ClientConnectorError as error:
            raise ForedraftError(f"cannot connect to {url}: {error.os_error}") from None
        except (aiohttp.ClientError, HttpProcessingError) as error:
            raise ForedraftError(
                f"no whole HTTP reply from {url}: {complaint(str(error).encode(), self._key)}"
            ) from None
        return read_sample(request, lines, self._key)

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
