"""A storage back end with only the methods that one must supply."""

import errno
from contextlib import contextmanager
from dataclasses import dataclass, field
from unittest.mock import patch

from orchestrator.storage import Location


@dataclass(frozen=True, repr=False)
class DictPath(Location):
    files: dict = field(default_factory=dict, compare=False)

    def names(self):
        inside = [path for path in list(self.files) if path.startswith(f"{self.path}/")]
        return sorted({path[len(self.path) + 1 :].partition("/")[0] for path in inside})

    def size(self):
        if self.path not in self.files:
            raise FileNotFoundError(errno.ENOENT, "No such file", self.path)
        return len(self.files[self.path])

    def read_into(self, offset, out):
        if offset + len(out) > self.size():
            raise self._cut_short(offset + len(out))
        out[:] = self.files[self.path][offset : offset + len(out)]

    def write(self, chunks):
        self.files[self.path] = b"".join(map(bytes, chunks))

    def claim(self):
        is_new = self.path not in self.files
        self.files.setdefault(self.path, b"")
        return is_new

    def remove(self):
        for path in list(self.files):
            if f"{path}/".startswith(f"{self.path}/"):
                del self.files[path]


@contextmanager
def stored_in(root):
    """While this is active, a Checkpointer's paths lie under `root`."""
    with (
        patch("orchestrator.run.opening.locate_for_writing", root.__truediv__),
        patch("orchestrator.save.exporting.locate_for_writing", root.__truediv__),
    ):
        yield
