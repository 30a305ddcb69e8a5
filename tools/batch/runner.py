"""Working through a batch, with many requests open at once."""

from contextlib import aclosing

from foredraft.tools.batch.journal import Journal
from foredraft.tools.batch.progress import showing_progress
from foredraft.tools.batch.results import unsent
from foredraft.tools.batch.sender import Endpoint, Sender
from foredraft.tools.workers import run_workers


def record_faults(journal: Journal) -> None:
    """Gives each line that cannot be sent its result, which takes no server."""
    for job in journal.pending():
        if job.fault:
            journal.record(job, unsent(job))


async def answer_pending(journal: Journal, endpoint: Endpoint, concurrency: int) -> None:
    """Sends every job that has no result. Each that ends makes room for the next, so a long reply holds up no other."""
    pending = journal.pending()
    unclaimed = iter(pending)

    async def work() -> None:
        for job in unclaimed:
            journal.record(job, await sender.send(job))

    async with aclosing(Sender(endpoint)) as sender:
        await sender.greet()
        async with showing_progress(journal):
            await run_workers(min(concurrency, len(pending)), work)
