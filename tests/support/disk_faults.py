"""Watches the system calls under one folder: fails them, or tells what a crash would leave."""

import os
import random
import stat
import threading
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

CHANGES = ("open", "write", "fsync", "mkdir", "replace", "link", "unlink", "rmdir")
READS = ("listdir", "stat", "preadv")


@contextmanager
def intercepted(root, names, hook):
    """Calls under `root` go to `hook(name, call, arguments)`, one at a time."""
    lock, inside = threading.RLock(), threading.local()

    def wrap(name, real):
        def call(*arguments, **keywords):
            target = keywords.get("dir_fd") or arguments[0]
            path = os.readlink(f"/proc/self/fd/{target}") if isinstance(target, int) else target
            if getattr(inside, "hook", False) or not str(path).startswith(str(root)):
                return real(*arguments, **keywords)
            with lock:
                inside.hook = True
                try:
                    return hook(name, lambda *given: real(*given, **keywords), arguments)
                finally:
                    inside.hook = False

        return call

    with patch.multiple(os, **{name: wrap(name, getattr(os, name)) for name in names}):
        yield


class CrashStates:
    """A tree is a file's bytes, or a dict of trees. Only what was synced is sure to survive."""

    def __init__(self, root):
        self._root = root
        self._rng = random.Random(0)
        self._is_torn = False
        self._held = {}  # open descriptors, so that no inode number is used twice
        self._now = {}  # by inode: bytes, or the inodes of a folder's entries
        self._look()
        self._synced = dict(self._now)
        self.states = {}  # each tree once, by its text

    def __call__(self, name, call, arguments):
        if name == "write":  # in two goes, so that a crash can tear it
            data = arguments[1]
            is_second_half, self._is_torn = self._is_torn, not self._is_torn
            arguments = arguments if is_second_half else (arguments[0], data[: len(data) // 2 + 1])
        result = call(*arguments)
        self._look()
        if name == "fsync":
            inode = os.fstat(arguments[0]).st_ino
            self._synced[inode] = self._now[inode]
        for tree in self.after_a_crash():
            self.states[repr(tree)] = tree
        return result

    def after_a_crash(self):
        """The process dies; then the power fails, and all, some or none of the rest is lost."""
        yield self._tree(self._top, lambda: True, lambda: True)
        yield self._tree(self._top, lambda: False, lambda: False)
        yield self._tree(self._top, lambda: True, lambda: False)
        for _ in range(2):
            yield self._tree(self._top, *[lambda: self._rng.random() < 0.5] * 2)

    def close(self):
        for descriptor in self._held.values():
            os.close(descriptor)

    def _look(self, path=None):
        status = os.stat(path or self._root)
        inode, path = status.st_ino, path or self._root
        if inode not in self._held:
            self._held[inode] = os.open(path, os.O_RDONLY)
        if stat.S_ISDIR(status.st_mode):
            self._now[inode] = {child.name: self._look(child) for child in path.iterdir()}
        else:
            self._now[inode] = path.read_bytes()
        self._top = inode
        return inode

    def _tree(self, inode, entry_lasts, data_lasts):
        now = self._now[inode]
        synced = self._synced.get(inode, type(now)())
        if isinstance(now, bytes):
            return now if data_lasts() else synced
        chosen = {n: (now if entry_lasts() else synced).get(n) for n in sorted({*now, *synced})}
        return {n: self._tree(i, entry_lasts, data_lasts) for n, i in chosen.items() if i}


def plant(tree, path: Path):
    if isinstance(tree, bytes):
        path.write_bytes(tree)
    else:
        path.mkdir()
        for name, child in tree.items():
            plant(child, path / name)
    return path
