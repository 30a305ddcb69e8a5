"""Spending a budget of requests on an endpoint."""

import contextlib
import json
import random
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import cycle, product
from typing import Any

from foredraft.tools.audit import formats
from foredraft.tools.audit.endpoint import Completion, Endpoint, EndpointError, RefusedError
from foredraft.tools.audit.openings import OPENINGS, as_a_question
from foredraft.tools.audit.samples import Call, Failure, FormatSample, Message, Record, Sample
from foredraft.tools.terminal import note
from foredraft.tools.workers import run_workers

# Left out, these fall to the endpoint's defaults, which are often not neutral.
_STANDARD = {"top_p": 1, "presence_penalty": 0, "frequency_penalty": 0}
_EXTENSIONS = {"top_k": 0, "min_p": 0, "repetition_penalty": 1, "repeat_penalty": 1}
_SYSTEM = Message(role="system", content="You are a helpful assistant.")  # It displaces a default one.
_MALFORMED, _NO_ROUTE = (400, 422), (404, 405, 501)
_FAILURES_IN_A_ROW = 5


@dataclass(frozen=True)
class Plan:
    url: str
    model: str
    seed: int
    requests: int
    format_checks: int
    max_tokens: int
    temperatures: Sequence[float]
    concurrency: int
    timeout: float
    api: str = "auto"
    prompts: Sequence[str] | None = None  # None stands for ours.
    extra_body: dict[str, Any] = field(default_factory=dict)  # A null takes a field out.


@dataclass(frozen=True)
class _Question:
    index: int
    prompt: str
    temperature: float
    seed: int


@dataclass(frozen=True)
class _FormatCheck:
    index: int
    task: str
    kind: Any
    seed: int


def _draw_up(plan: Plan) -> list[_Question | _FormatCheck]:
    """The requests to send. No prompt comes twice at one temperature, and no seed twice, so they are independent."""
    chance = random.Random(plan.seed)
    prompts = list(dict.fromkeys(plan.prompts or OPENINGS))
    orders = [chance.sample(prompts, len(prompts)) for _ in plan.temperatures]
    pairs = [pair for turn in zip(*orders, strict=True) for pair in zip(turn, plan.temperatures, strict=True)]
    if len(pairs) < (wanted := plan.requests - plan.format_checks):
        note(f"there are prompts for only {len(pairs)} of {wanted} requests, as each is asked once at a temperature")
    seeds = iter(chance.sample(range(2**31), plan.requests))
    jobs: list[_Question | _FormatCheck] = []
    for prompt, temperature in pairs[:wanted]:
        jobs.append(_Question(len(jobs), prompt, temperature, next(seeds)))
    for _, (task, kind) in zip(range(plan.format_checks), cycle(product(formats.TASKS, ("json", "tool")))):
        jobs.append(_FormatCheck(len(jobs), task, kind, next(seeds)))
    return jobs


async def collect(plan: Plan, key: str | None, keep: Callable[[Record], None]) -> None:
    """Ask the plan's questions, and `keep` each reply as it comes.

    Raises if the first request fails. Later failures are kept as such, and several in a row end the run.
    """
    first, *rest = _draw_up(plan)
    assert isinstance(first, _Question)
    jobs, failures = iter(rest), 0

    async def work() -> None:
        nonlocal failures
        while endpoint.budget > 0 and failures < _FAILURES_IN_A_ROW and (job := next(jobs, None)):
            try:
                keep(await (asker.ask(job) if isinstance(job, _Question) else asker.check_format(job)))
                failures = 0
            except EndpointError as error:
                keep(Failure(index=job.index, cause=str(error)))
                failures += 1

    async with contextlib.aclosing(Endpoint(plan.url, key, plan.requests, plan.timeout)) as endpoint:
        asker = _Asker(plan, endpoint)
        keep(await asker.negotiate(first))
        await run_workers(plan.concurrency, work)
    if failures >= _FAILURES_IN_A_ROW:
        note(f"warning: stopped after {failures} failures in a row")


class _Asker:
    def __init__(self, plan: Plan, endpoint: Endpoint) -> None:
        self._plan, self._endpoint = plan, endpoint
        self._chats = plan.api == "chat"
        self._refused: set[str] = set()

    async def negotiate(self, question: _Question) -> Sample:
        """Find the route and the neutral settings that the endpoint takes. Each refusal leaves fewer to try."""
        while True:
            try:
                return await self.ask(question)
            except RefusedError as error:
                sent = {*_STANDARD, *_EXTENSIONS, "seed"} - self._refused - self._plan.extra_body.keys()
                suspects = (sent & set(re.findall(r"\w+", error.reason))) or (sent & _EXTENSIONS.keys())
                if error.status in _MALFORMED and suspects:
                    self._refused |= suspects
                elif error.status in (*_MALFORMED, *_NO_ROUTE) and self._plan.api == "auto" and not self._chats:
                    self._chats, self._refused = True, set()
                else:
                    raise

    async def ask(self, question: _Question) -> Sample:
        prompt: str | list[Message] = question.prompt
        fields: dict[str, Any] = {"prompt": prompt}
        if self._chats:
            content = question.prompt if self._plan.prompts else as_a_question(question.prompt)
            prompt = [_SYSTEM, Message(role="user", content=content)]
            fields = {"messages": [message.model_dump() for message in prompt]}
        body = self._body(fields | {"max_tokens": self._plan.max_tokens}, question.temperature, question.seed)
        completion = await self._endpoint.complete(body)
        return Sample(
            index=question.index,
            prompt=prompt,
            temperature=question.temperature,
            seed=question.seed,
            omitted=[name for name in _STANDARD | _EXTENSIONS if name not in body],
            text=completion.text,
            finish_reason=completion.choices[0].finish_reason,
            **(completion.usage.model_dump() if completion.usage else {}),
        )

    async def check_format(self, check: _FormatCheck) -> FormatSample:
        body = self._body(formats.request(check.kind, check.task), max(self._plan.temperatures), check.seed)
        try:
            completion = await self._endpoint.complete(body)
        except RefusedError as error:
            return FormatSample(kind=check.kind, index=check.index, task=check.task, refusal=error.reason)
        return FormatSample(
            kind=check.kind,
            index=check.index,
            task=check.task,
            text=completion.text,
            calls=_calls(completion),
            finish_reason=completion.choices[0].finish_reason,
        )

    def _body(self, fields: dict[str, Any], temperature: float, seed: int) -> dict[str, Any]:
        body = {"model": self._plan.model, "temperature": temperature, "seed": seed} | _STANDARD | _EXTENSIONS
        body = {name: value for name, value in body.items() if name not in self._refused}
        return {name: value for name, value in (body | self._plan.extra_body | fields).items() if value is not None}


def _calls(completion: Completion) -> list[Call]:
    message = completion.choices[0].message
    functions = [call.function for call in (message and message.tool_calls) or []]
    return [
        Call(name=f.name, arguments=f.arguments if isinstance(f.arguments, str) else json.dumps(f.arguments))
        for f in functions
    ]
