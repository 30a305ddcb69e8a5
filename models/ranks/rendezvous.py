"""The key-value store through which the ranks find each other."""

import ipaddress
import os
import socket
import tempfile
from datetime import timedelta

import torch.distributed as dist

CONNECT_TIMEOUT = timedelta(minutes=10)

Venue = str | tuple[str, int]  # A file, or a host and a port.


def open_store(address: str, folder: str | None = None) -> tuple[dist.Store, Venue]:
    """Opens rank 0's store, and returns it with where the others find it.

    With a loopback `address` all ranks are on this machine, and meet in a file in `folder`. A file needs no port, and a
    TCPStore would ask the DNS for the name of even a loopback address.
    """
    if ipaddress.ip_address(address).is_loopback:
        descriptor, path = tempfile.mkstemp(prefix="ranks-", dir=folder)
        os.close(descriptor)
        return find_store(path), path
    # Unless it is given a socket, the store listens on every interface.
    listener = socket.create_server((address, 0), family=socket.AF_INET6 if ":" in address else socket.AF_INET)
    port = listener.getsockname()[1]
    store = dist.TCPStore(
        address, port, None, True, CONNECT_TIMEOUT, wait_for_workers=False, master_listen_fd=listener.detach()
    )
    return store, (address, port)


def find_store(venue: Venue) -> dist.Store:
    if isinstance(venue, str):
        return dist.FileStore(venue)
    return dist.TCPStore(*venue, timeout=CONNECT_TIMEOUT)
