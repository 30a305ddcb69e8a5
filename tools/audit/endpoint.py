"""Asking an OpenAI-compatible endpoint for one completion, through rate limits and errors."""

import asyncio
import contextlib
import random
import time
from email.utils import parsedate_to_datetime
from typing import Any

import aiohttp
from aiohttp.http import HttpProcessingError
from pydantic import BaseModel, Field, ValidationError

from foredraft.decoding.errors import ForedraftError
from foredraft.tools.endpoints import authorization, complaint
from foredraft.tools.terminal import note

TRIES = 6
FIRST_PAUSE_SECONDS = 1.0
_LONGEST_PAUSE_SECONDS = 120.0
_LARGEST_REPLY_BYTES = 2**22


class EndpointError(ForedraftError):
    """A request got no usable reply."""


class RefusedError(EndpointError):
    """The endpoint would refuse the same request again."""

    def __init__(self, url: str, status: int, reason: str) -> None:
        super().__init__(f"HTTP {status} from {url}: {reason}")
        self.status, self.reason = status, reason


class _PassingError(EndpointError):
    """Another try may succeed."""


class _Function(BaseModel):
    name: str
    arguments: Any = ""


class _ToolCall(BaseModel):
    function: _Function


class _Message(BaseModel):
    content: str | None = None
    tool_calls: list[_ToolCall] | None = None


class _Choice(BaseModel):
    text: str | None = None
    message: _Message | None = None
    finish_reason: str | None = None


class _Usage(BaseModel):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None


class Completion(BaseModel):
    choices: list[_Choice] = Field(min_length=1)
    usage: _Usage | None = None

    @property
    def text(self) -> str:
        choice = self.choices[0]
        return (choice.message.content if choice.message else choice.text) or ""


class Endpoint:
    """An endpoint and the budget of requests for it. A second try counts too, and a 4xx refusal does not."""

    def __init__(self, url: str, key: str | None, budget: int, timeout: float) -> None:
        self.budget = budget
        self._url, self._key, self._timeout = url, key, timeout
        self._quiet_until = 0.0
        self._answered = False
        self._session = aiohttp.ClientSession(
            headers=authorization(key),
            connector=aiohttp.TCPConnector(limit=0, force_close=True),
            timeout=aiohttp.ClientTimeout(total=timeout),
        )

    async def aclose(self) -> None:
        await self._session.close()

    async def complete(self, body: dict[str, Any]) -> Completion:
        url = self._url + ("/chat/completions" if "messages" in body else "/completions")
        tries = 0
        while True:
            self.budget -= 1
            while (wait := self._quiet_until - time.monotonic()) > 0:
                await asyncio.sleep(wait)
            try:
                return await self._post(url, body)
            except _PassingError as error:
                tries += 1
                if tries == TRIES or self.budget <= 0:
                    raise
                note(f"{error}; trying again")
                self._keep_quiet(FIRST_PAUSE_SECONDS * 2 ** (tries - 1) * random.uniform(0.5, 1))

    async def _post(self, url: str, body: dict[str, Any]) -> Completion:
        try:
            # A redirect could take the key to another host.
            async with self._session.post(url, json=body, allow_redirects=False) as response:
                content = await self._read(response)
        except aiohttp.ClientConnectorError as error:
            kind = _PassingError if self._answered else EndpointError
            raise kind(f"cannot connect to {url}: {error.os_error}") from None
        except TimeoutError:
            raise _PassingError(f"no reply from {url} in {self._timeout:g} s") from None
        except (aiohttp.ClientError, HttpProcessingError) as error:
            raise _PassingError(
                f"no whole HTTP reply from {url}: {complaint(str(error).encode(), self._key)}"
            ) from None
        self._answered = True
        if (status := response.status) == 200:
            return _parse(content, url)
        reason = complaint(content, self._key) or "no reason given"
        if 400 <= status < 500:  # It was refused unread.
            self.budget += 1
        if status not in (408, 429) and (status < 500 or status == 501):
            raise RefusedError(url, status, "a redirect, which is not followed" if status // 100 == 3 else reason)
        if (pause := _seconds(response.headers.get("Retry-After", ""))) > _LONGEST_PAUSE_SECONDS:
            raise EndpointError(f"HTTP {status} from {url}, which asks for a pause of {pause:.0f} s: {reason}")
        self._keep_quiet(pause)
        raise _PassingError(f"HTTP {status} from {url}: {reason}")

    async def _read(self, response: aiohttp.ClientResponse) -> bytes:
        content = b""
        async for chunk in response.content.iter_any():
            if len(content := content + chunk) > _LARGEST_REPLY_BYTES:
                raise EndpointError(f"the reply from {response.url} is larger than {_LARGEST_REPLY_BYTES} bytes")
        return content

    def _keep_quiet(self, seconds: float) -> None:
        """Pause all requests, since a rate limit is on all of them."""
        self._quiet_until = max(self._quiet_until, time.monotonic() + seconds)


def _parse(content: bytes, url: str) -> Completion:
    try:
        completion = Completion.model_validate_json(content)
    except ValidationError as invalid:
        error = invalid.errors()[0]
        cause = f"{'.'.join(map(str, error['loc']))}: {error['msg']}" if error["loc"] else "not a JSON object"
        raise EndpointError(f"a malformed reply from {url}: {cause}") from None
    if completion.choices[0].message is None and completion.choices[0].text is None:
        raise EndpointError(f"a malformed reply from {url}: its choice has neither text nor a message")
    return completion


def _seconds(retry_after: str) -> float:
    """The pause that a Retry-After header asks for, in seconds or by a date."""
    with contextlib.suppress(ValueError):
        return float(retry_after)
    with contextlib.suppress(ValueError):
        return parsedate_to_datetime(retry_after).timestamp() - time.time()
    return 0.0
