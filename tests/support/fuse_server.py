"""A file system in memory, served over the kernel's FUSE protocol (linux/fuse.h).

The kernel is told to cache nothing, so a subclass of `Client` decides what is stale.
"""

import errno
import itertools
import os
import stat
import struct
import time

_REQUEST = struct.Struct("IIQQ16x")
_OPERATIONS = {
    1: "lookup", 3: "getattr", 4: "setattr", 9: "mkdir", 10: "unlink", 11: "rmdir", 12: "rename",
    13: "link", 14: "open", 15: "read", 16: "write", 17: "statfs", 18: "release", 20: "fsync",
    25: "flush", 26: "init", 27: "opendir", 28: "readdir", 29: "releasedir", 35: "create",
}  # fmt: skip
_UNANSWERED = {2, 36, 42}  # forget, interrupt, and forget in a batch
_MOST_BYTES = 128 << 10
_ATOMIC_TRUNCATE, _BIG_WRITES = 1 << 3, 1 << 5
_SETS_MODE, _SETS_SIZE = 1 << 0, 1 << 3


def fail(code):
    raise OSError(code, os.strerror(code))


class Node:
    """A file or a folder on the server, which all clients share."""

    by_number = {}  # noqa: RUF012

    def __init__(self, is_folder, parent=None):
        self.number = len(self.by_number) + 1
        self.by_number[self.number] = self
        self.is_folder, self.parent = is_folder, parent
        self.entries, self.data, self.links, self.modified = {}, bytearray(), 0, time.time_ns()


class Client:
    """One host's mount. As it stands, it is a local disk without symbolic links or modes."""

    def __init__(self):
        self.handles, self._numbers = {}, itertools.count(1)

    def find(self, folder, name):
        return folder.entries.get(name)

    def names(self, folder):
        return [*folder.entries]

    def attributes(self, node):
        return len(node.data), node.modified

    def put(self, folder, name, node):
        """Point a name at a node or, with None, delete the name."""
        if old := folder.entries.pop(name, None):
            old.links -= 1
        if node:
            folder.entries[name] = node
            node.links += 1
        folder.modified = time.time_ns()

    def create(self, folder, name, is_folder):
        if name in folder.entries:
            fail(errno.EEXIST)
        self.put(folder, name, node := Node(is_folder, folder))
        return node

    def link(self, node, folder, name):
        if name in folder.entries:
            fail(errno.EEXIST)
        self.put(folder, name, node)

    def remove(self, folder, name):
        if (folder.entries.get(name) or fail(errno.ENOENT)).entries:
            fail(errno.ENOTEMPTY)
        self.put(folder, name, None)

    def rename(self, folder, name, new_folder, new_name):
        node = folder.entries.get(name) or fail(errno.ENOENT)
        if new_name in new_folder.entries:
            self.remove(new_folder, new_name)
        self.put(new_folder, new_name, node)
        self.put(folder, name, None)

    def open(self, node, flags):
        if flags & os.O_TRUNC:
            node.data.clear()

    def read(self, node, offset, size):
        return node.data[offset : offset + size]

    def write(self, node, offset, data):
        node.data.extend(bytes(max(offset - len(node.data), 0)))
        node.data[offset : offset + len(data)] = data
        node.modified = time.time_ns()

    def chmod(self, node):
        pass

    def sync(self, node):
        pass

    def flush(self, node):
        """It is called for each `close`."""

    def release(self, node):
        """It is called once this host has the file open no more."""

    def new_handle(self, value):
        self.handles[number := next(self._numbers)] = value
        return struct.pack("Q8x", number)


def answer(device, client):
    """Read one request from the kernel, and reply to it."""
    request = os.read(device, 2 * _MOST_BYTES)
    _, code, unique, number = _REQUEST.unpack_from(request)
    if code in _UNANSWERED:
        return
    try:
        operation = _OPERATIONS.get(code) or fail(errno.ENOSYS)
        node, body = Node.by_number.get(number), request[_REQUEST.size :]
        error, reply = 0, _run(client, operation, node, body) or b""
    except OSError as failure:
        error, reply = -failure.errno, b""
    os.write(device, struct.pack("IiQ", 16 + len(reply), error, unique) + reply)


def _run(client, operation, node, body):
    def name(start=0, index=0):
        return os.fsdecode(body[start:].split(b"\0")[index])

    def numbers(layout):
        return struct.unpack_from(layout, body)

    match operation:
        case "init":
            flags = _ATOMIC_TRUNCATE | _BIG_WRITES
            return struct.pack("4I2H2I36x", 7, 31, _MOST_BYTES, flags, 64, 48, _MOST_BYTES, 1)
        case "statfs":
            return struct.pack("5Q3I28x", *[1 << 30] * 5, 4096, 255, 4096)
        case "lookup":
            return _entry(client, client.find(node, name()) or fail(errno.ENOENT))
        case "getattr":
            return bytes(16) + _attributes(client, node)
        case "setattr":
            changes, size = numbers("I12xQ")
            if changes & _SETS_MODE:
                client.chmod(node)
            if changes & _SETS_SIZE:
                client.write(node, size, b"")
                del node.data[size:]
            return bytes(16) + _attributes(client, node)
        case "mkdir":
            return _entry(client, client.create(node, name(8), True))
        case "create":
            file = client.create(node, name(16), False)
            return _entry(client, file) + client.new_handle(file)
        case "link":
            client.link(file := Node.by_number[numbers("Q")[0]], node, name(8))
            return _entry(client, file)
        case "unlink" | "rmdir":
            return client.remove(node, name())
        case "rename":
            return client.rename(node, name(8), Node.by_number[numbers("Q")[0]], name(8, 1))
        case "open":
            client.open(node, *numbers("I"))
            return client.new_handle(node)
        case "read":
            return client.read(node, *numbers("8xQI"))
        case "write":
            client.write(node, *numbers("8xQ"), body[40:])
            return struct.pack("I4x", len(body) - 40)
        case "fsync":
            return client.sync(node)
        case "flush":
            return client.flush(node)
        case "opendir":
            return client.new_handle(client.names(node))
        case "readdir":
            handle, start, size = numbers("QQI")
            return _listing(client.handles[handle], start, size)
        case "release" | "releasedir":
            del client.handles[numbers("Q")[0]]
            return None if node in client.handles.values() else client.release(node)


def _attributes(client, node):
    size, modified = client.attributes(node)
    seconds, rest = divmod(modified, 10**9)
    mode = stat.S_IFDIR | 0o755 if node.is_folder else stat.S_IFREG | 0o644
    times, links = [seconds] * 3 + [rest] * 3, max(node.links, 1)
    return struct.pack("6Q5I20x", node.number, size, size // 512, *times, mode, links)


def _entry(client, node):
    return struct.pack("Q32x", node.number) + _attributes(client, node)


def _listing(names, start, size):
    reply = b""
    for position, name in enumerate(map(os.fsencode, names[start:]), start + 1):
        entry = struct.pack("QQII", position, position, len(name), 0) + name + bytes(-len(name) % 8)
        if len(reply + entry) > size:
            break
        reply += entry
    return reply
