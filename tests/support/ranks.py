"""Two ranks in one process, with no sockets between them."""

import threading
from concurrent.futures import ThreadPoolExecutor

import torch

from foredraft.models.group import Group


class _Thread(Group):
    size = 2

    def __init__(self, rank, turn, barrier, parts):
        self.rank, self._turn, self._barrier, self._parts = rank, turn, barrier, parts

    def gather(self, part):
        self._parts[self.rank] = part.clone()
        self._turn.release()
        try:
            self._barrier.wait()
            gathered = self._parts.copy()
            self._barrier.wait()
        finally:
            self._turn.acquire()
        return torch.stack(gathered)


class Echo(Group):
    """The first of `size` ranks, whose others all send what it does. It notes the type of each part."""

    rank = 0

    def __init__(self, size):
        self.size, self.sent = size, []

    def gather(self, part):
        self.sent.append(part.dtype)
        return torch.stack([part] * self.size)


def in_two_ranks(work, patience=250):
    """Calls `work` with each rank's group, and returns the results by rank.

    The threads take turns, since transformers' loader and Triton's interpreter both keep global state.
    """
    turn, barrier, parts = threading.Lock(), threading.Barrier(2, timeout=patience), [None, None]

    def run(rank):
        with turn:
            return work(_Thread(rank, turn, barrier, parts))

    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(run, range(2)))
