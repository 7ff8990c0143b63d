"""NFS, gcsfuse and Mountpoint for S3, as their documents describe them with default settings.

Each cache lasts as long as its document allows. None has latency, network failures, permissions or
symbolic links. NFS lacks cached data, delayed writes, delegations and locks. gcsfuse lacks
hierarchical buckets and its file and list caches, and Mountpoint --allow-overwrite and its caches.

`python mount_clients.py KIND FOLDER...` mounts one server at each folder, until its input ends.
"""

import ctypes
import errno
import os
import select
import sys
import time
from contextlib import suppress

from fuse_server import Client, Node, answer, fail

libc = ctypes.CDLL(None, use_errno=True)
_DETACH = 2


class Caching(Client):
    """Remembers what a name stood for, or that it was absent. Its own changes show at once."""

    seconds = 60

    def __init__(self):
        super().__init__()
        self.known = {}

    def find(self, folder, name):
        node, since = self.known.get((folder, name), (None, -self.seconds))
        if time.monotonic() - since >= self.seconds:
            node = super().find(folder, name)
            if self.remembers(node):
                self.known[folder, name] = node, time.monotonic()
        return node

    def remembers(self, node):
        return True

    def forget(self, folder, name):
        self.known.pop((folder, name), None)

    def put(self, folder, name, node):
        self.forget(folder, name)
        super().put(folder, name, node)

    def create(self, folder, name, is_folder):
        self.forget(folder, name)
        return super().create(folder, name, is_folder)

    def remove(self, folder, name):
        self.forget(folder, name)
        super().remove(folder, name)


class Nfs(Caching):
    """From nfs(5). Only an `open` asks the server, and a file in use is renamed, not deleted."""

    def __init__(self):
        super().__init__()
        self.cached, self.in_use = {}, {}

    def attributes(self, node):
        values, since = self.cached.get(node, (None, -self.seconds))
        if time.monotonic() - since >= self.seconds:
            self.cached[node] = (values := super().attributes(node)), time.monotonic()
        return values

    def check(self, node):
        if not node.links:  # the kernel then looks the path up once more
            self.known = {key: each for key, each in self.known.items() if each[0] is not node}
            fail(errno.ESTALE)

    def find(self, folder, name):
        if (folder, name) not in self.known:
            self.check(folder)
        return super().find(folder, name)

    def names(self, folder):
        self.check(folder)
        for key in [key for key in self.known if key[0] is folder]:
            self.forget(*key)
        return super().names(folder)

    def create(self, folder, name, is_folder):
        self.check(folder)
        return super().create(folder, name, is_folder)

    def open(self, node, flags):
        self.check(node)
        self.cached.pop(node, None)
        super().open(node, flags)

    def read(self, node, offset, size):
        self.check(node)
        return super().read(node, offset, size)

    def write(self, node, offset, data):
        self.check(node)
        self.cached.pop(node, None)
        super().write(node, offset, data)

    def remove(self, folder, name):
        if (folder, name) in self.in_use:
            fail(errno.EBUSY)
        if (node := folder.entries.get(name)) and node in self.handles.values():
            hidden = f".nfs{node.number:016x}{len(self.in_use):08x}"
            self.put(folder, hidden, node)
            self.in_use[folder, hidden] = node
        super().remove(folder, name)

    def rename(self, folder, name, new_folder, new_name):
        self.check(new_folder)
        if (folder, name) in self.in_use:
            fail(errno.EBUSY)
        super().rename(folder, name, new_folder, new_name)

    def release(self, node):
        for key in [key for key, held in self.in_use.items() if held is node]:
            del self.in_use[key]
            self.put(*key, None)


class LateNfs(Nfs):
    """Not even a listing makes it look for a name again, until its cache has run out."""

    seconds = 0.3

    def names(self, folder):
        return [name for name in folder.entries if self.find(folder, name)]


class Bucket(Caching):
    """Other hosts see a new file only once it is uploaded, and a deleted one cannot be read."""

    when_deleted = errno.ESTALE

    def __init__(self):
        super().__init__()
        self.unsent = {}

    def find(self, folder, name):
        return self.unsent.get((folder, name)) or super().find(folder, name)

    def names(self, folder):
        for name in folder.entries:  # a listing says nothing of the names that it lacks
            self.forget(folder, name)
        return sorted({*folder.entries, *(name for at, name in self.unsent if at is folder)})

    def attributes(self, node):
        return (0, 0) if node.is_folder else super().attributes(node)

    def create(self, folder, name, is_folder):
        if is_folder:
            return super().create(folder, name, is_folder)
        self.unsent[folder, name] = Node(False, folder)
        return self.unsent[folder, name]

    def link(self, node, folder, name):
        fail(errno.EPERM)

    def read(self, node, offset, size):
        if not (node.links or node in self.unsent.values()):
            fail(self.when_deleted)
        return super().read(node, offset, size)

    def flush(self, node):
        for key in [key for key, file in self.unsent.items() if file is node]:
            self.upload(*key, self.unsent.pop(key))

    def upload(self, folder, name, node):
        self.put(folder, name, node)


class Gcsfuse(Bucket):
    """From docs/semantics.md of gcsfuse, for a flat bucket. Even an `open` trusts the cache."""

    def remembers(self, node):
        return not (node and node.is_folder)

    def upload(self, folder, name, node):
        if name in folder.entries:  # another host has closed its file first
            fail(errno.ESTALE)
        super().upload(folder, name, node)

    def rename(self, folder, name, new_folder, new_name):
        node = folder.entries.get(name) or fail(errno.ENOENT)
        if node.is_folder:
            fail(errno.EMFILE)
        super().rename(folder, name, new_folder, new_name)


class Mountpoint(Bucket):
    """From doc/SEMANTICS.md of Mountpoint, with --allow-delete. The last upload of a name wins."""

    seconds = 1
    when_deleted = errno.EIO

    def __init__(self):
        super().__init__()
        self.made = set()  # folders that are this host's alone, until a file in them is uploaded

    def remembers(self, node):
        return node and not node.is_folder

    def shows(self, node):
        is_written_in = any(folder is node for folder, _ in self.unsent)
        is_local = node in self.made or is_written_in
        return not node.is_folder or is_local or any(map(self.shows, node.entries.values()))

    def find(self, folder, name):
        return node if (node := super().find(folder, name)) and self.shows(node) else None

    def names(self, folder):
        self.known.clear()
        return [name for name in super().names(folder) if self.find(folder, name)]

    def create(self, folder, name, is_folder):
        node = (is_folder and folder.entries.get(name)) or super().create(folder, name, is_folder)
        self.made.add(node)
        return node

    def upload(self, folder, name, node):
        super().upload(folder, name, node)
        while node:
            self.made.discard(node)
            node = node.parent

    def remove(self, folder, name):
        node = self.find(folder, name) or fail(errno.ENOENT)
        if (folder, name) in self.unsent or (node.is_folder and node not in self.made):
            fail(errno.EPERM)
        if not node.is_folder:
            super().remove(folder, name)
        elif self.names(node):
            fail(errno.ENOTEMPTY)
        self.made.discard(node)

    def open(self, node, flags):
        if flags & (os.O_WRONLY | os.O_TRUNC) or node in self.unsent.values():
            fail(errno.EPERM)
        if not node.links:
            self.known.clear()
            fail(errno.ESTALE)  # the kernel then looks the path up once more

    def write(self, node, offset, data):
        if node not in self.unsent.values():
            fail(errno.EPERM)
        if offset != len(node.data):
            fail(errno.EINVAL)
        super().write(node, offset, data)

    def sync(self, node):
        self.flush(node)

    def rename(self, folder, name, new_folder, new_name):
        fail(errno.ENOSYS)

    def chmod(self, node):
        fail(errno.EPERM)


class MountpointWithoutDelete(Mountpoint):
    def remove(self, folder, name):
        fail(errno.EPERM)


def mount(source, target, kind="", flags=0, options=""):
    source, target, kind, options = map(os.fsencode, (source, target, kind, options))
    if libc.mount(source, target, kind, ctypes.c_ulong(flags), options):
        fail(ctypes.get_errno())


def serve(kind, folders):
    Node(is_folder=True).links = 1  # the kernel knows the root by its number, which is 1
    clients = {}
    try:
        for folder in folders:
            clients[device := os.open("/dev/fuse", os.O_RDWR)] = kind()
            options = f"fd={device},rootmode=40000,user_id={os.getuid()},group_id={os.getgid()}"
            mount(kind.__name__, folder, "fuse", options=options)
        print("mounted", flush=True)
        while sys.stdin not in (ready := select.select([sys.stdin, *clients], [], [])[0]):
            for device in ready:
                with suppress(FileNotFoundError):  # the caller was interrupted
                    answer(device, clients[device])
    finally:
        for device in clients:
            os.close(device)
        for folder in folders:
            libc.umount2(os.fsencode(folder), _DETACH)


if __name__ == "__main__":
    serve(globals()[sys.argv[1]], sys.argv[2:])
