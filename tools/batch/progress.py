"""How far a batch has come, on standard error: a bar on a terminal, and else a line now and then."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, Progress

from foredraft.tools.batch.journal import Journal
from foredraft.tools.terminal import note

_BAR_SECONDS, _LINE_SECONDS = 0.25, 10.0


@asynccontextmanager
async def showing_progress(journal: Journal) -> AsyncIterator[None]:
    began, done_before, total = time.monotonic(), journal.done, len(journal.jobs)
    console = Console(stderr=True)

    def describe() -> str:
        described = f"{journal.done} of {total} lines done, {len(journal.failures)} failed"
        if journal.done == done_before:
            return described
        seconds_left = (time.monotonic() - began) / (journal.done - done_before) * (total - journal.done)
        return f"{described}, about {timedelta(seconds=round(seconds_left))} left"

    async def draw_bar() -> None:
        with Progress(BarColumn(), "{task.description}", console=console, transient=True, auto_refresh=False) as bar:
            task = bar.add_task("", total=total)
            while True:
                bar.update(task, completed=journal.done, description=describe(), refresh=True)
                await asyncio.sleep(_BAR_SECONDS)

    async def write_lines() -> None:
        while True:
            note(describe())
            await asyncio.sleep(_LINE_SECONDS)

    showing = asyncio.create_task(draw_bar() if console.is_interactive else write_lines())
    try:
        yield
    finally:
        showing.cancel()
        await asyncio.wait([showing])
