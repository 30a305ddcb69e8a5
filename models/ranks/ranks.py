"""A `Group` over torch.distributed: NCCL for tensors on a GPU, and Gloo for everything else."""

import ipaddress
import os
import pickle
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from foredraft.models.group import Group
from foredraft.models.ranks.rendezvous import CONNECT_TIMEOUT

# A follower waits for its next pass as long as the server is idle, and any rank for another's download.
# It is the supervisor that notices a stall.
_PATIENCE = timedelta(days=3650)
_NCCL_PATIENCE = timedelta(days=1)
_FRAME_BYTES = 8192  # A message up to this size takes one broadcast, and a longer one two.
_LENGTH_BYTES = 8


class Ranks(Group):
    """One rank's connection to the others.

    Every rank makes one at the same time. `addresses` are those that the ranks listen on, in their order.
    """

    def __init__(self, store: dist.Store, rank: int, addresses: Sequence[str], device: str) -> None:
        size, address = len(addresses), addresses[rank]
        self.rank, self.size = rank, size
        self._gloo = _connect_gloo(dist.PrefixStore("gloo", store), rank, size, address)
        self._nccl = _connect_nccl(dist.PrefixStore("nccl", store), rank, size, address) if device == "cuda" else None

    def gather(self, part: torch.Tensor) -> torch.Tensor:
        """As `Group.gather`. On a GPU only the stream waits, not the host, so a CUDA graph can capture it."""
        parts = part.new_empty((self.size, *part.shape))
        if part.numel():
            backend: Any = self._nccl if part.is_cuda else self._gloo
            backend._allgather_base(parts.view(-1), part.contiguous().view(-1)).wait()
        return parts

    def send(self, message: object) -> None:
        """From rank 0 to all the others, which call `receive`."""
        payload = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
        framed = bytearray(len(payload).to_bytes(_LENGTH_BYTES) + payload).ljust(_FRAME_BYTES, b"\0")
        self._broadcast(framed, 0, _FRAME_BYTES)
        self._broadcast(framed, _FRAME_BYTES, len(framed))

    def receive(self) -> Any:
        framed = bytearray(_FRAME_BYTES)
        self._broadcast(framed, 0, _FRAME_BYTES)
        framed = framed.ljust(_LENGTH_BYTES + int.from_bytes(framed[:_LENGTH_BYTES]), b"\0")
        self._broadcast(framed, _FRAME_BYTES, len(framed))
        return pickle.loads(framed[_LENGTH_BYTES:])

    def _broadcast(self, buffer: bytearray, start: int, end: int) -> None:
        if start < end:
            self._gloo.broadcast(torch.from_numpy(np.frombuffer(buffer, np.uint8)[start:end]), 0).wait()


def _connect_gloo(store: dist.Store, rank: int, size: int, address: str) -> Any:
    """A Gloo group that listens on `address`.

    init_process_group cannot be told an address, and would listen on whatever the host's name resolves to.
    """
    gloo: Any = dist.ProcessGroupGloo
    options = gloo._Options()
    options._devices, options._threads, options._timeout = [gloo.create_device(hostname=address)], 1, CONNECT_TIMEOUT
    backend = gloo(store, rank, size, options)
    backend.set_timeout(_PATIENCE)
    return backend


def _connect_nccl(store: dist.Store, rank: int, size: int, address: str) -> Any:
    if interface := _interface_of(address):
        os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={interface}")
    # Ray shows each rank its own GPU alone. Naming it makes NCCL connect now, which it could not inside a capture.
    gpu = torch.device("cuda", torch.cuda.current_device())
    dist.init_process_group("nccl", store=store, rank=rank, world_size=size, timeout=_NCCL_PATIENCE, device_id=gpu)
    return dist.group.WORLD


def _interface_of(address: str) -> str | None:
    if ipaddress.ip_address(address).is_loopback:
        return "lo"  # NCCL runs only on Linux.
    import psutil  # `make test-gpu` does without it.

    for name, entries in psutil.net_if_addrs().items():
        if any(entry.address == address for entry in entries):
            return name
    return None
