"""A rank's log of what it has imported, which a standby on its node follows.

Each line is JSON: a module's name, or the surroundings in which the next ones were imported.
"""

import json
import os
import site
import sys
import sysconfig
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

from orchestrator.util.shared_memory import Reference, SharedMemory
from orchestrator.util.threads import spawn

_QUIET_SECONDS = 1.0
_LIBRARY_FOLDERS = (
    *site.getsitepackages(),
    site.getusersitepackages(),
    sysconfig.get_path("stdlib"),
)


class Surroundings(NamedTuple):
    """What a script may have set up before an import."""

    environment: dict[str, str]  # the variables that it has changed
    import_path: list[str]
    arguments: list[str]
    directory: str


class ImportLog:
    """A finder that finds nothing, but sees every import begin.

    A standby has no process group. Libraries are written to be imported before there is one, but
    the job's own modules would take its absence for a fact. So they are left out once there is one.
    """

    def __init__(self) -> None:
        self.given = dict(os.environ)  # by the node and the launcher
        self._memory = SharedMemory.create(0)
        self._size = 0
        self._begun: list[tuple[str, Surroundings]] = []
        self._with_group: set[str] = set()
        self._seen: tuple[Any, Surroundings] | None = None
        self.reference = self._memory.reference
        sys.meta_path.insert(0, self)
        spawn(self._write_for_ever)

    def find_spec(self, name: str, *others: Any, **keywords: Any) -> None:
        if _has_process_group():
            self._with_group.add(name)
        self._begun.append((name, self._surroundings()))

    def _surroundings(self) -> Surroundings:
        try:
            directory = os.getcwd()
        except OSError:  # it was deleted, which an import does not mind
            directory = os.sep
        now = (dict(os.environ._data), [*sys.path], [*sys.argv], directory)  # type: ignore[attr-defined]
        if not self._seen or self._seen[0] != now:
            changed = {n: v for n, v in os.environ.copy().items() if self.given.get(n) != v}
            path, arguments = [*map(str, sys.path)], [*map(str, sys.argv)]
            self._seen = now, Surroundings(changed, path, arguments, directory)
        return self._seen[1]

    def _write_for_ever(self) -> None:
        """Only imports that have ended are written: one that has not may be the training itself."""
        taken, unfinished = 0, dict[str, Surroundings]()
        while True:
            count = len(self._begun)
            time.sleep(_QUIET_SECONDS)
            if count != len(self._begun):
                continue  # a module would else come before the one that is importing it
            unfinished.update(self._begun[taken:count])
            taken, lines, last = count, list[Any](), None
            for name in [name for name in unfinished if _is_imported(name)]:
                surroundings = unfinished.pop(name)
                if name in self._with_group and not _is_installed(name):
                    continue
                lines += [name] if surroundings is last else [surroundings, name]
                last = surroundings
            self._memory.write(self._size, data := b"".join(map(_encode, lines)))
            self._size += len(data)


class ImportLogReader:
    def __init__(self, log: Reference) -> None:
        self._memory = SharedMemory.open(log)
        self._file = os.fdopen(self._memory.descriptor, "rb", closefd=False)
        self._surroundings: Surroundings

    def new_imports(self) -> Iterator[tuple[str, Surroundings]]:
        """The imports that have not been given yet."""
        while (line := self._file.readline()).endswith(b"\n"):
            if isinstance(entry := json.loads(line), str):
                yield entry, self._surroundings
            else:
                self._surroundings = Surroundings(*entry)
        self._file.seek(-len(line), os.SEEK_CUR)


def attributes_of(name: str) -> dict[str, Any]:
    """Those of an imported module. A plain lookup would make a lazy module load."""
    try:
        attributes: dict[str, Any] = object.__getattribute__(sys.modules.get(name), "__dict__")
    except AttributeError:
        return {}
    return attributes


def _is_imported(name: str) -> bool:
    spec = attributes_of(name).get("__spec__")
    return spec is not None and not getattr(spec, "_initializing", False)


def _is_installed(name: str) -> bool:
    """Whether it is a library's, and not one of the job's own modules."""
    file = attributes_of(name).get("__file__")
    return not file or name.startswith("orchestrator.") or str(file).startswith(_LIBRARY_FOLDERS)


def _has_process_group() -> bool:
    """It must not import anything, and torch may be halfway through its own import."""
    is_initialized = vars(sys.modules.get("torch.distributed", sys)).get("is_initialized")
    return bool(is_initialized and is_initialized())


def _encode(entry: object) -> bytes:
    return json.dumps(entry).encode() + b"\n"
