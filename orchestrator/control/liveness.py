"""Tells when a node has lost power or its network, which closes no socket.

The other node's kernel answers these checks, so a process that holds the GIL does not fail them.
"""

import errno
import math
import os
import selectors
import socket
import time
from collections import Counter
from collections.abc import Collection
from contextlib import ExitStack, suppress
from ipaddress import ip_address
from itertools import cycle, islice

from orchestrator.util.units import parse_timeout

NODE_TIMEOUT = "ORCHESTRATOR_NODE_TIMEOUT"

HostPort = tuple[str, int]

_DEFAULT_SECONDS = 7
_PROBE_SECONDS = 1.0
_PROBES_A_SECOND = 16  # so that a large job's nodes do not all call one another each second


def node_timeout() -> int:
    """Return for how many seconds a node may be out of reach before it counts as lost."""
    typed = os.environ.get(NODE_TIMEOUT, "").strip()
    return math.ceil(parse_timeout(NODE_TIMEOUT, typed)) if typed else _DEFAULT_SECONDS


def is_loopback(host: str) -> bool:
    with suppress(ValueError):  # it is a name
        return ip_address(host).is_loopback
    return False


def keep_alive(connected: socket.socket) -> None:
    """Have the kernel break this connection if its peer is lost while no data is under way."""
    interval = math.ceil(node_timeout() / 10)
    connected.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, True)
    connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, interval)
    connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, interval)
    connected.setsockopt(
        socket.IPPROTO_TCP, socket.TCP_KEEPCNT, math.ceil(node_timeout() / interval)
    )


def is_cut_off(error: BaseException | None) -> bool:
    """Return whether a connection broke in silence, and was not closed or reset by its peer."""
    return isinstance(error, OSError) and not isinstance(error, ConnectionError)


def format_cut_off() -> str:
    return (
        f"has been out of reach for {node_timeout()} s, so its node has lost power or its "
        f"network. If such gaps are expected, set {NODE_TIMEOUT} to more seconds."
    )


def unreachable(servers: Collection[HostPort]) -> set[HostPort]:
    """Return the servers that accept no connection within a second."""
    failed = set(servers)
    with ExitStack() as probes, selectors.DefaultSelector() as selector:
        for server in failed:
            family = socket.AF_INET6 if ":" in server[0] else socket.AF_INET
            probe = probes.enter_context(socket.socket(family))
            probe.setblocking(False)
            with suppress(socket.gaierror):
                if probe.connect_ex(server) in (0, errno.EINPROGRESS):
                    selector.register(probe, selectors.EVENT_WRITE, (probe, server))
        deadline = time.monotonic() + _PROBE_SECONDS
        while selector.get_map() and (ready := selector.select(deadline - time.monotonic())):
            for probe, server in (key.data for key, _ in ready):
                selector.unregister(probe)
                if not probe.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
                    failed.remove(server)
    return failed


def wait_for_loss(servers: Collection[HostPort], seconds: int) -> set[HostPort]:
    """Wait until a server has been out of reach for that long, and return those that are too.

    It counts probes and reads no clock, so a pause of this process is held against no server.
    """
    turns, failures = cycle(servers), Counter[HostPort]()
    while max(failures.values(), default=0) < seconds:
        began = time.monotonic()
        asked = servers if failures else {*islice(turns, _PROBES_A_SECOND)}
        with suppress(OSError):  # this process is out of descriptors, which says nothing of them
            failures = Counter({server: failures[server] + 1 for server in unreachable(asked)})
        time.sleep(max(began + _PROBE_SECONDS - time.monotonic(), 0))
    return {server for server, count in failures.items() if count > seconds / 2}
