"""answer a file of requests in OpenAI's batch format"""

import argparse
import asyncio
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from foredraft.cli import servers, settings
from foredraft.cli.flags import ranged
from foredraft.cluster.api.auth import API_KEY_VARIABLE, ApiKey
from foredraft.cluster.config import Config
from foredraft.tools.batch.jobs import read_jobs
from foredraft.tools.batch.journal import Journal, open_journal
from foredraft.tools.endpoints import base_url
from foredraft.tools.files import check_outputs
from foredraft.tools.terminal import note

if TYPE_CHECKING:
    from foredraft.tools.batch.sender import Endpoint

SOME_FAILED = 3
_OPEN_PER_RUNNING = 2  # So that a request is already waiting whenever one ends.
_SETTINGS = (*servers.MODEL_SETTINGS, "max_running", "default_max_tokens", "separate_reasoning")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = f"Exit status: 0 all answered, {SOME_FAILED} some lines failed, 1 an error, 2 a wrong command line."
    add = parser.add_argument
    add("input", type=Path, metavar="FILE", help="JSONL, with a custom_id, a url and a body on each line")
    add("--output", "-o", type=Path, required=True, metavar="FILE", help="the results; if it exists, the batch resumes")
    add("--concurrency", type=ranged(int, 1, 4096), metavar="N", help="requests at once (default: twice max_running)")
    group = parser.add_argument_group("server", "Without --server, one is started for as long as the command runs.")
    group.add_argument("--server", metavar="URL", help="the HTTP address of a running server")
    settings.add_arguments(group, _SETTINGS)
    servers.add_timeline_argument(group)


def run(arguments: argparse.Namespace) -> int:
    from foredraft.tools.batch.runner import answer_pending, record_faults

    server = _choose_server(arguments)
    check_outputs({"output": arguments.output, "timeline": arguments.timeline}, {"input": arguments.input})
    max_running = server.max_running if isinstance(server, Config) else Config.model_fields["max_running"].default
    concurrency = arguments.concurrency or _OPEN_PER_RUNNING * max_running
    with open_journal(arguments.output, read_jobs(arguments.input)) as journal:
        if journal.done:
            note(f"resuming: {arguments.output} has {journal.done} of the {len(journal.jobs)} results")
        record_faults(journal)
        if journal.failures:
            note(f"warning: not every line can be sent: {_first_failure(journal)}")
        if journal.pending():
            with _endpoint(server, arguments) as endpoint:
                asyncio.run(answer_pending(journal, endpoint, concurrency))
        journal.put_in_order()
    note(_summary(journal, arguments.output))
    return SOME_FAILED if journal.failures else 0


def _choose_server(arguments: argparse.Namespace) -> Config | str:
    """The settings of a server to start, or the URL of one that runs."""
    if arguments.server is None:
        return servers.private_config(arguments)
    servers.refuse_settings(arguments)
    address = arguments.server if "://" in arguments.server else f"http://{arguments.server}"
    return base_url(address, "--server", API_KEY_VARIABLE)


@contextmanager
def _endpoint(server: Config | str, arguments: argparse.Namespace) -> Iterator["Endpoint"]:
    from foredraft.tools.batch.sender import Endpoint

    key = os.environ[API_KEY_VARIABLE].strip() if ApiKey.from_environment().required else None
    if isinstance(server, str):
        yield Endpoint(server, key)
        return
    with settings.named_as_given(arguments), servers.start(server, arguments.timeline) as started:
        yield Endpoint(f"{started.http_url}/v1", key, check_running=started.check_running)


def _summary(journal: Journal, output: Path) -> str:
    summary = f"{output}: {journal.done - len(journal.failures)} of {len(journal.jobs)} lines answered"
    return f"{summary}; the first failure: {_first_failure(journal)}" if journal.failures else summary


def _first_failure(journal: Journal) -> str:
    return journal.failures[min(journal.failures)]
