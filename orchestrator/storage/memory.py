"""Files in this process's memory, read like a folder."""

import errno
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Protocol

from orchestrator.storage.base import Bytes, ReadOnlyLocation


class MemoryFile(Protocol):
    @property
    def size(self) -> int: ...

    def chunks(self) -> Iterable[Bytes]: ...


@dataclass(frozen=True, repr=False)
class MemoryPath(ReadOnlyLocation):
    files: Mapping[str, MemoryFile] = field(compare=False)  # by their whole paths

    def names(self) -> list[str]:
        prefix = f"{self.path}/"
        inside = (path.removeprefix(prefix) for path in self.files if path.startswith(prefix))
        return sorted({path.partition("/")[0] for path in inside})

    def size(self) -> int:
        return self._file.size

    def read_into(self, offset: int, out: memoryview) -> None:
        if offset + len(out) > self.size():
            raise self._cut_short(offset + len(out))
        for chunk in self._file.chunks():
            part = memoryview(chunk)[offset : offset + len(out)]
            out[: len(part)] = part
            out, offset = out[len(part) :], max(offset - len(chunk), 0)
            if not out:
                return

    @property
    def is_local(self) -> bool:
        return True

    @property
    def _file(self) -> MemoryFile:
        if self.path not in self.files:
            raise FileNotFoundError(errno.ENOENT, "No such file in memory", self.path)
        return self.files[self.path]
