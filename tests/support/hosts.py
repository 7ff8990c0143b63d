"""Several hosts on this machine, made of Linux namespaces.

Each has its own address, name, processes, uptime and disk, and can be cut off or lose power. The
test's process is the host `head`, in a network that leads nowhere else: see `enter_own_network`.
All other folders are shared, as over NFS.
"""

import os
import subprocess
import sys
from contextlib import suppress
from itertools import count
from pathlib import Path

import psutil

HEAD = "10.9.0.1"
_INSIDE = "TESTS_HAVE_OWN_NETWORK"
_NOBODY = "02:00:00:00:00:00"  # a hardware address that no host has
_KINDS = ("--net", "--mount", "--uts", "--ipc", "--pid")
_numbers = count(2)


def enter_own_network():
    """Start this program again as the host `head`. All that it starts ends with it."""
    if _INSIDE not in os.environ:
        # As the first process, a shell reaps the orphans.
        unshare = ["unshare", *_KINDS, "--fork", "--mount-proc", "--kill-child"]
        unshare += ["--map-root-user"] if os.getuid() else []
        command = [*unshare, "sh", "-c", '"$@"; exit', "-", sys.executable, *sys.orig_argv[1:]]
        os.execvpe("unshare", command, os.environ | {_INSIDE: "1"})
    for name in ("RAY_ADDRESS", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "GLOO_SOCKET_IFNAME"):
        os.environ.pop(name, None)  # these would keep Ray and gloo on loopback
    os.environ["PATH"] += ":/usr/sbin:/sbin"
    _shell(f"""
        ip link add name eth0 address 02:09:00:00:00:01 type bridge
        {_set_up("head", HEAD)}
    """)


def _set_up(name, address):
    """Commands for a new host. Ray and gloo find their address by a route and by the name."""
    return f"""
        echo {name} > /proc/sys/kernel/hostname
        ip link set lo up
        ip address add {address}/16 dev eth0
        ip link set eth0 up
        ip route add default dev eth0
        mkdir -p /tmp/ray
        for folder in /dev/shm /tmp/ray; do mount -t tmpfs own $folder; done
        printf '127.0.0.1 localhost\\n{address} {name}\\n' > /dev/shm/hosts
        echo 'hosts: files' > /dev/shm/nsswitch.conf
        grep -v ^hosts: /etc/nsswitch.conf >> /dev/shm/nsswitch.conf
        for file in hosts nsswitch.conf; do mount --bind /dev/shm/$file /etc/$file; done
    """


def _shell(script, prefix=()):
    subprocess.run([*prefix, "sh", "-ec", script], check=True)


class Host:
    def __init__(self, home):
        """`home / "local"` is the host's own disk. From outside, that is `disk`."""
        number = next(_numbers)
        self.name, self.address = f"host{number}", f"10.9.{number // 200}.{number % 200 + 2}"
        self.disk, self._port = home / f"disk-{number}", f"port{number}"
        for folder in (self.disk, home / "local"):
            folder.mkdir(exist_ok=True)
        clock = ["--time", f"--monotonic={1000 * number}"]
        init = ["sh", "-c", "echo; while :; do sleep infinity & wait; done"]
        self._unshare = subprocess.Popen(
            ["unshare", *_KINDS, *clock, "--fork", "--mount-proc", "--kill-child", *init],
            stdout=subprocess.PIPE,
        )
        with self._unshare.stdout as ready:
            ready.readline()
        (self._init,) = psutil.Process(self._unshare.pid).children()
        self._namespace = _pid_namespace(self._init)
        _shell(
            f"ip link add {self._port} up master eth0 type veth peer eth0 netns {self._init.pid}"
        )
        self._run(_set_up(self.name, self.address))
        subprocess.run(self.command("mount", "--bind", self.disk, home / "local"), check=True)

    def command(self, *words, cwd=None):
        enter = ["nsenter", f"--target={self._init.pid}", *_KINDS, "--time"]
        return [*enter, "env", f"--chdir={cwd or Path.cwd()}", *map(str, words)]

    def processes(self):
        """Return all that run on this host, under the ids that they have outside it."""
        return [each for each in psutil.process_iter() if _pid_namespace(each) == self._namespace]

    def process(self, pid):
        """Return the process that has this id on the host, or None."""
        for process in self.processes():
            with suppress(OSError):
                status = Path(f"/proc/{process.pid}/status").read_text()
                if int(status.partition("NSpid:")[2].splitlines()[0].split()[-1]) == pid:
                    return process
        return None

    def cut(self, other=None):
        """Drop its packets in silence: all of them, or those to and from another host."""
        if other is None:
            _shell(f"ip link set {self._port} nomaster")
        for one, two in ((self, other), (other, self)) if other else ():
            one._run(f"ip neighbour replace {two.address} lladdr {_NOBODY} dev eth0")

    def heal(self):
        _shell(f"ip link set {self._port} master eth0")
        self._run("ip neighbour flush dev eth0 nud permanent")

    def throttle(self, bytes_a_second):
        """Limit its link in both directions."""
        shaper = f"root tbf rate {bytes_a_second:.0f}bps burst 1mb latency 50ms"
        _shell(f"tc qdisc replace dev {self._port} {shaper}")
        self._run(f"tc qdisc replace dev eth0 {shaper}")

    def power_off(self):
        """End all its processes, with no goodbye on the wire."""
        if self._unshare.poll() is None:
            _shell(f"ip link delete {self._port}")
            self._unshare.kill()
            self._unshare.wait()
            self._init.wait()
            self._namespace = "none"

    def resolve_own_name_as_debian_does(self):
        self._run(f"printf '127.0.0.1 localhost\\n127.0.1.1 {self.name}\\n' > /etc/hosts")

    def _run(self, script):
        _shell(script, self.command())


def _pid_namespace(process):
    with suppress(OSError):  # it has ended
        return os.readlink(f"/proc/{process.pid}/ns/pid")
    return None
