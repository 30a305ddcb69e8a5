"""Where an actor has landed."""

import ray

from foredraft.actors.reports import Site
from foredraft.decoding.errors import first_line


def survey() -> Site:
    context = ray.get_runtime_context()
    gpu = next(iter(context.get_accelerator_ids()["GPU"]), None)
    return Site(context.get_node_id(), ray.util.get_node_ip_address(), gpu, None if gpu is None else _gpu_problem())


def _gpu_problem() -> str | None:
    import torch

    try:
        torch.ones(1, device="cuda").add(1).item()
    except Exception as error:  # A CPU build, an old driver and an unsupported card each raise something else.
        return first_line(error)
    return None
