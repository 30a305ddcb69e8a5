"""Two ranks in one process, with no sockets between them."""

import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import torch


def in_two_ranks(work):
    """Calls `work` with each rank's group, and returns the results by rank.

    The threads take turns, since transformers' loader and Triton's interpreter both keep global state.
    """
    turn, barrier, parts = threading.Lock(), threading.Barrier(2, timeout=250), [None, None]

    def run(rank):
        def gather(part):
            parts[rank] = part.clone()
            turn.release()
            try:
                barrier.wait()
                gathered = parts.copy()
                barrier.wait()
            finally:
                turn.acquire()
            return gathered

        calls = {"sum": lambda part: torch.add(*gather(part)), "join": lambda part: torch.cat(gather(part), -1)}
        with turn:
            return work(SimpleNamespace(rank=rank, size=2, **calls))

    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(run, range(2)))
