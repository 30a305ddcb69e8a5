"""Where an actor has landed."""

import socket
from collections.abc import Iterator
from contextlib import contextmanager

import ray

from foredraft.actors.reports import Site
from foredraft.decoding.errors import StartupError, first_line


def survey() -> Site:
    """Where this process runs, and whether its GPU works."""
    context = ray.get_runtime_context()
    gpu = next(iter(context.get_accelerator_ids()["GPU"]), None)
    return Site(context.get_node_id(), ray.util.get_node_ip_address(), gpu, None if gpu is None else _gpu_problem())


@contextmanager
def naming_the_node() -> Iterator[None]:
    """Have a `StartupError` say where it arose, since a file may be missing on only one of a cluster's nodes."""
    try:
        yield
    except StartupError as error:
        address = ray.util.get_node_ip_address()
        if address.startswith("127."):  # There is only this machine.
            raise
        raise StartupError(f"on node {socket.gethostname()} ({address}): {error}") from None


def _gpu_problem() -> str | None:
    import torch

    try:
        torch.ones(1, device="cuda").add(1).item()
    except Exception as error:  # A CPU build, an old driver and an unsupported card each raise something else.
        return first_line(error)
    return None
