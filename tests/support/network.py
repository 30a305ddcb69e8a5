"""Hosts made of namespaces, joined by a bridge that has no route out.

The process that makes a `Network` is its client host, so it must be in an empty network namespace of its own.
`python network.py COMMAND...` runs a command in one. Each other namespace is held by a process that ends with
this one, so even a crash leaves nothing behind.
"""

import contextlib
import itertools
import os
import shlex
import shutil
import socket
import statistics
import subprocess
import sys
import time
from pathlib import Path

# With the Debian package of each.
PROGRAMS = {
    "unshare": "util-linux",
    "nsenter": "util-linux",
    "setpriv": "util-linux",
    "ip": "iproute2",
    "nft": "nftables",
    "dpipe": "vde2",
    "wirefilter": "vde-wirefilter",
    "redis-server": "redis-server",
}
NAMES = ("client", "head", "target", "drafter", "spare", "redis")
ADDRESSES = {name: f"198.51.100.{number}" for number, name in enumerate(NAMES, 1)}  # A range kept for examples.

_ISOLATED = ("unshare", "--map-root-user", "--net")
_ECHO = """
import socket
with socket.socket(type=socket.SOCK_DGRAM) as port:
    port.bind(("", 7))
    print(flush=True)
    while True:
        port.sendto(*port.recvfrom(1))
"""


def is_isolated():
    """Whether this process has no way to any other host."""
    return [name for _, name in socket.if_nameindex()] == ["lo"]


def rerun_isolated(command):
    """Replaces this process with `command` in an empty network namespace, or exits with what the machine lacks."""
    os.environ["PATH"] += ":/usr/sbin:/sbin"
    if missing := sorted({package for program, package in PROGRAMS.items() if not shutil.which(program)}):
        sys.exit(f"the hosts cannot be made: install {', '.join(missing)}")
    trial = "ip link add name br0 type bridge && ip tuntap add name tap0 mode tap && nft add table bridge faults"
    if (tried := subprocess.run([*_ISOLATED, "sh", "-c", trial], capture_output=True, text=True)).returncode:
        cause = tried.stderr.strip().partition("\n")[0]
        sys.exit(f"the hosts cannot be made without the right to user namespaces, nftables and /dev/net/tun: {cause}")
    os.execvp(_ISOLATED[0], [*_ISOLATED, *command])


class Host:
    """Namespaces for the network, the mounts and the host's name."""

    def __init__(self, name):
        self.name, self.address = name, ADDRESSES.get(name)
        holder = ["unshare", "--net", "--mount", "--uts", "sh", "-ec", f"hostname {name}; echo; exec cat"]
        self._holder = subprocess.Popen(holder, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        assert self._holder.stdout.readline(), f"the namespaces of {name} could not be made"
        self.pid = self._holder.pid
        self.prefix = ["nsenter", f"--target={self.pid}", "--net", "--mount", "--uts"]  # Puts a command on this host.

    def run(self, script):
        return _run(script, self.prefix)

    @contextlib.contextmanager
    def running(self, *command):
        """A program that is killed, with its children, when the block or this process ends. Its output is a pipe."""
        tied = [*self.prefix, "setpriv", "--pdeathsig=KILL", "unshare", "--pid", "--kill-child", *command]
        with subprocess.Popen(tied, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as program:
            try:
                yield program
            finally:
                program.kill()

    def file(self, path):
        """Where this process finds what the host has at that absolute path."""
        return Path(f"/proc/{self.pid}/root{path}")

    def keep_files_apart(self, shared):
        """Gives it an empty /tmp, but for the folders in `shared`, an empty /dev/shm, and no name server."""
        self.run("mount -t tmpfs tmp /dev/shm")  # The new /tmp is put together there, while the old one is in sight.
        for folder in sorted(each for each in shared if each.is_relative_to("/tmp") and each.is_dir()):
            inside = Path("/dev/shm", folder.relative_to("/tmp"))
            self.run(shlex.join(["mount", "--mkdir", "--rbind", str(folder), str(inside)]))
        self.run("mount --rbind /dev/shm /tmp; mount -t tmpfs shm /dev/shm")
        names = "127.0.0.1 localhost\n" + "".join(f"{address} {name}\n" for name, address in ADDRESSES.items())
        for name, text in {"hosts": names, "resolv.conf": ""}.items():
            self.file(f"/dev/shm/{name}").write_text(text)
            self.run(f"mount --bind /dev/shm/{name} /etc/{name}")

    def close(self):
        self._holder.kill()
        self._holder.communicate()


class Network:
    def __init__(self, shared=()):
        """Every host sees the folders in `shared`, and this Python's code. The rest of /tmp is each host's own."""
        code = [Path(__file__).parents[2], sys.prefix, *filter(None, sys.path)]
        self._shared = {Path(folder).absolute() for folder in (*shared, *code)}

    def __enter__(self):
        assert is_isolated(), "this would change the machine's own network: use `make test-hosts`"
        with contextlib.ExitStack() as self._cleanup:
            self._switch = self._cleanup.enter_context(contextlib.closing(Host("switch")))
            self._switch.run("ip link add name br0 up type bridge; nft add table bridge faults")
            self._switch.run("nft add chain bridge faults forward '{ type filter hook forward priority 0; }'")
            self._switch.run(f"ip link add name client type veth peer name eth0 netns {os.getpid()}")
            self._cleanup.callback(_run, "ip link delete eth0")
            self._connect("client", prefix=())
            self._cleanup = self._cleanup.pop_all()
        return self

    def __exit__(self, *exception):
        self._cleanup.close()

    def add_host(self, name, round_trip_ms=0):
        """`name` is one of `NAMES`. Its cable adds about `round_trip_ms` to each exchange with another host."""
        host = self._cleanup.enter_context(contextlib.closing(Host(name)))
        host.keep_files_apart(self._shared)
        if round_trip_ms:
            self._lay_slow_cable(host, round_trip_ms)
        else:
            self._switch.run(f"ip link add name {name} type veth peer name eth0 netns {host.pid}")
        self._connect(name, host.prefix)
        return host

    def cut_off(self, host):
        """A block in which the host's packets vanish. ARP still answers, as in a cloud, so no sender gets an error."""
        return self._dropping(f"ip saddr {host.address}", f"ip daddr {host.address}")

    def losing(self, percent):
        """A block in which that share of all packets is lost."""
        return self._dropping(f"numgen random mod 100 lt {percent}")

    def dropped_packets(self):
        """How many the block that is open has dropped."""
        words = self._switch.run("nft list chain bridge faults forward").split()
        return sum(int(count) for word, count in itertools.pairwise(words) if word == "packets")

    def round_trip_ms(self, host, samples=200):
        """The median time in which `host` echoes a datagram."""
        times = []
        with host.running(sys.executable, "-c", _ECHO) as echo, socket.socket(type=socket.SOCK_DGRAM) as port:
            echo.stdout.readline()
            port.settimeout(10)
            for _ in range(samples):
                time.sleep(0.005)  # As between two passes: a process that is awake already answers sooner.
                began = time.perf_counter()
                port.sendto(b"?", (host.address, 7))
                port.recv(1)
                times.append(time.perf_counter() - began)
        return 1000 * statistics.median(times)

    @contextlib.contextmanager
    def _dropping(self, *matches):
        for match in matches:
            self._switch.run(f"nft add rule bridge faults forward {match} counter drop")
        try:
            yield
        finally:
            self._switch.run("nft flush chain bridge faults forward")

    def _lay_slow_cable(self, host, round_trip_ms):
        """Two taps with `wirefilter` between them, since not every kernel has netem. It counts whole milliseconds."""
        there, back = int(round_trip_ms) // 2, (int(round_trip_ms) + 1) // 2
        pipeline = f"dpipe vde_plug tap://{host.name} = wirefilter -d LR{there} -d RL{back} = vde_plug tap://eth0"
        wire = self._cleanup.enter_context(self._switch.running(*pipeline.split()))
        while not {"eth0", host.name} <= set(self._switch.run("ip -brief link").split()):
            assert wire.poll() is None, "wirefilter has exited"
        self._switch.run(f"ip link set eth0 netns {host.pid}")

    def _connect(self, name, prefix):
        self._switch.run(f"ip link set dev {name} master br0 up")
        _run(f"ip link set lo up; ip address add {ADDRESSES[name]}/24 dev eth0; ip link set eth0 up", prefix)


def _run(script, prefix=()):
    return subprocess.run([*prefix, "sh", "-ec", script], check=True, stdout=subprocess.PIPE, text=True).stdout


if __name__ == "__main__":
    rerun_isolated(sys.argv[1:])
