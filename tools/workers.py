"""Keeping several requests open at once."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any


async def run_workers(count: int, work: Callable[[], Coroutine[Any, Any, None]]) -> None:
    """Run `count` copies of `work` to their end. The first to fail stops the others, and its error is raised."""
    try:
        async with asyncio.TaskGroup() as group:
            for _ in range(count):
                group.create_task(work())
    except ExceptionGroup as failures:  # What `except*` raises can come out wrapped in a new group.
        raise failures.exceptions[0] from None
