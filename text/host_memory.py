"""How much memory this process may use: the machine's, or less if its container has a limit.

The launcher asks before a download, and the models when they size a cache. Like the hub, it is here so that both may
import it.
"""

from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

CGROUP = Path("/sys/fs/cgroup")  # A container sees its own group here.
# For cgroup v2 and v1: the file with the limit, and the lines of the memory.stat beside it that count memory which the
# kernel cannot take back. The rest is the page cache.
_LAYOUTS = {
    "memory.max": ("anon", "shmem"),
    "memory/memory.limit_in_bytes": ("total_rss", "total_shmem"),
}


class HostMemory(NamedTuple):
    """In bytes."""

    total: int
    free: int


def host_memory() -> HostMemory:
    machine = psutil.virtual_memory()
    total, free = machine.total, machine.available
    for name, held in _LAYOUTS.items():
        with suppress(OSError, ValueError, KeyError):  # No container, the other version, or a limit of "max".
            limit = int((CGROUP / name).read_text())
            total = min(total, limit)
            stats = dict(map(str.split, (CGROUP / name).with_name("memory.stat").read_text().splitlines()))
            free = min(free, limit - sum(int(stats[each]) for each in held))
    return HostMemory(total, free)
