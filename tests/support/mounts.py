"""Real FUSE mounts of `mount_clients`, and ranks that each have their own. Both need root."""

import ctypes
import subprocess
import sys
from contextlib import contextmanager

import mount_clients
import pytest
from helpers import NODES, on_threads
from mount_clients import fail, libc, mount

KINDS = ("Nfs", "Gcsfuse", "Mountpoint")
_NEW_MOUNT_NAMESPACE = 0x20000
_BIND, _RECURSIVE, _PRIVATE = 1 << 12, 1 << 14, 1 << 18


@contextmanager
def mounted(kind, home):
    """Yield three folders. Each is the same storage as another host sees it."""
    folders = [home / node for node in NODES]
    for folder in folders:
        folder.mkdir()
    arguments = [sys.executable, "-S", mount_clients.__file__, kind, *folders]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(arguments, **pipes, start_new_session=True) as server:
        try:
            assert server.stdout.readline(), "a mount needs root and /dev/fuse"
            yield folders
        finally:
            server.stdin.write(b"end")  # a forked child may hold the pipe open
    assert server.returncode == 0


def only_on(*kinds):
    """Give a test's fixture `hosts` these mounts, in place of all three."""
    return pytest.mark.parametrize("hosts", kinds, indirect=True)


def see_at(path, folder):
    """Have this thread, and those that it starts, find `folder` at `path`."""
    if libc.unshare(_NEW_MOUNT_NAMESPACE):
        fail(ctypes.get_errno())
    mount("none", "/", flags=_RECURSIVE | _PRIVATE)
    mount(folder, path, flags=_BIND)


def on_hosts(folders, function):
    """Like `on_threads`, but each rank finds its own folder at the path of the first.

    Ranks with the same folder are on one node. It raises what any rank has raised.
    """

    def as_rank(rank):
        see_at(folders[0], folders[rank])
        return function(rank)

    results = on_threads(len(folders), as_rank, tuple(folder.name for folder in folders))
    for error in (result for result in results if isinstance(result, Exception)):
        raise error
    return results
