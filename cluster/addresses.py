"""Hosts and ports: writing and reading them, and claiming a port."""

import contextlib
import ipaddress
import os
import socket

from foredraft.decoding.errors import StartupError

TLS_PREFIX = "tls://"  # Before the HOST:PORT of a gRPC port that speaks TLS.


def resolve(host: str) -> str:
    """The numeric address that `host` stands for, IPv4 if it has one."""
    try:
        found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        raise StartupError(f"cannot listen on {host!r}: no such host") from None
    ipv4 = [address for family, *_, address in found if family == socket.AF_INET]
    return str((ipv4[0] if ipv4 else found[0][-1])[0])


def is_loopback(host: str) -> bool:
    return ipaddress.ip_address(resolve(host)).is_loopback


def join_address(host: str, port: int) -> str:
    """HOST:PORT, with an IPv6 host in brackets."""
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def split_address(text: str) -> tuple[str, int] | None:
    """The host and the port of HOST:PORT, or None if the text is not of that form."""
    host, _, port = text.rpartition(":")
    valid = host and "/" not in host and port.isdecimal() and 0 < int(port) < 65536
    return (host.strip("[]"), int(port)) if valid else None


def free_ports(count: int) -> list[int]:
    """Distinct ports that are free on loopback at this moment."""
    with contextlib.ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


def reserve_port(host: str, port: int) -> socket.socket:
    """Hold a port for Serve's proxy, or say why it cannot be had.

    The proxy binds with SO_REUSEPORT, so it would silently share a port with another server. The socket returned
    takes no connections and lets the proxy in, but fails the probe of a server that starts after this one.
    """
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        socket.create_server((host, port), family=family).close()
    except OSError as error:
        raise StartupError(
            f"cannot listen on {join_address(host, port)}: {os.strerror(error.errno or 0).lower()}"
        ) from None
    holder = socket.socket(family)
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
    with contextlib.suppress(OSError):  # Another program's closed connections may linger; the proxy can bind over them.
        holder.bind((host, port))
    return holder
