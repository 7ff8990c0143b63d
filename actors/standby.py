"""A spare rank. It repeats the imports of a running one, and holds no accelerator."""

import gc
import importlib
import os
import re
import sys
import time
import traceback
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import ray

from orchestrator.actors.cluster import VISIBLE_GPUS, DriverContext
from orchestrator.actors.dashboard import hidden_task
from orchestrator.actors.imports import ImportLogReader, Surroundings, attributes_of
from orchestrator.actors.nodes import end_with_the_head
from orchestrator.actors.rank import Rank
from orchestrator.actors.variables import Variables
from orchestrator.errors import describe, format_list
from orchestrator.util.collector import without_collector
from orchestrator.util.shared_memory import Reference

_TURN_SECONDS = 0.2  # of importing, after which a takeover can have its turn
_READ_NATIVELY = {*VISIBLE_GPUS, "OMP_NUM_THREADS"}
# Packages that name torchrun's variables, but read none of them on import. A test checks that.
READ_ONLY_IN_CALLS = {"accelerate", "deepspeed", "orchestrator", "torch", "transformers"}


class ImportProgress(NamedTuple):
    imported: int  # in this turn
    is_behind: bool = False
    # An import that has failed leaves the process in doubt. The next standby leaves these out.
    refused: tuple[str, ...] = ()
    reason: str = ""


class Standby(Rank):
    def __init__(
        self,
        name: str,
        driver: DriverContext,
        variables: Variables,
        log: Reference,
        left_out: Collection[str],
    ) -> None:
        super().__init__(name, driver, logs_imports=True)
        end_with_the_head()
        self._of_node = dict(os.environ)
        self._set(variables.over(self._of_node))
        self._left_out = left_out
        self._reader: ImportLogReader | None = None
        with suppress(OSError):  # the rank is gone already, and torch is still worth importing
            self._reader = ImportLogReader(log)
        self._modules_of_any_rank = set(sys.modules)
        self._failure: str | None = None
        self._guard: Any = None  # torch is imported on the first turn

    @hidden_task
    @without_collector  # which takes a third of the time of large imports, from the ranks' cores
    def catch_up(self) -> ImportProgress:
        progress = self._import_some()
        gc.freeze()  # or it would walk all the new modules once it runs again
        return progress

    def _import_some(self) -> ImportProgress:
        from orchestrator.actors import process_group

        self._guard = self._guard or process_group.StandbyGuard()
        imported, deadline = 0, time.monotonic() + _TURN_SECONDS
        for name, surroundings in self._reader.new_imports() if self._reader else ():
            if name in sys.modules or self._is_left_out(name):
                continue
            try:
                with _within(surroundings), self._guard.refusing():
                    imported += bool(_can_find(name) and importlib.import_module(name))
            except BaseException as error:
                if hasattr(error, "ray_terminate_msg"):
                    raise
                reason = self._guard.refusal or describe(error)
                return self._refuse(imported, (name, *_interrupted_by(error)), reason)
            if self._guard.refusal:  # the module has caught the error, and may now be wrong
                return self._refuse(imported, (name,), self._guard.refusal)
            if time.monotonic() > deadline:
                return ImportProgress(imported, is_behind=True)
        return ImportProgress(imported)

    @hidden_task
    def take_over(self, name: str, variables: Variables) -> str | None:
        """Returns the reason if this process cannot become that rank."""
        wanted = variables.over(self._of_node)
        changed = {n for n in {*wanted, "MASTER_PORT"} if os.environ.get(n) != wanted.get(n)}
        modules = sys.modules.keys() - self._modules_of_any_rank
        if stale := changed & _READ_NATIVELY or _named_in(modules, changed):
            return f"an import may have read {format_list(sorted(stale))}, which has changed"
        self._set(wanted)
        self._name = name  # Ray reads it only once, but its logs heed this line
        print(f"{ray._private.ray_constants.LOG_PREFIX_ACTOR_NAME}{name}", flush=True)
        print(f"{ray._private.ray_constants.LOG_PREFIX_ACTOR_NAME}{name}", file=sys.stderr)
        return self._failure

    def _refuse(self, imported: int, modules: tuple[str, ...], reason: str) -> ImportProgress:
        self._failure = f"importing {modules[0]} failed"
        return ImportProgress(imported, False, modules, reason)

    def _is_left_out(self, name: str) -> bool:
        return any(f"{name}.".startswith(f"{package}.") for package in self._left_out)


StandbyActor: Any = ray.remote(Standby)


def _can_find(name: str) -> bool:
    """The rank may have had it from a finder of its own."""
    parent = name.rpartition(".")[0]
    if parent and not (parent in sys.modules or _can_find(parent)):
        return False
    if parent and not hasattr(importlib.import_module(parent), "__path__"):
        return False
    return name in sys.modules or find_spec(name) is not None


def _interrupted_by(error: BaseException) -> list[str]:
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    return [frame.f_globals["__name__"] for frame in frames if frame.f_code.co_name == "<module>"]


@contextmanager
def _within(surroundings: Surroundings) -> Iterator[None]:
    """It is undone afterwards, since the script will do it again. What the import does stays."""
    environment = os.environ.copy()
    changed = {n: v for n, v in surroundings.environment.items() if environment.get(n) != v}
    added = [entry for entry in surroundings.import_path if entry not in sys.path]
    arguments, directory = sys.argv, os.getcwd()
    os.environ.update(changed)
    sys.path[:0], sys.argv = added, list(surroundings.arguments)
    with suppress(OSError):
        os.chdir(surroundings.directory)
    try:
        yield
    finally:
        os.chdir(directory)
        sys.path[:], sys.argv = [entry for entry in sys.path if entry not in added], arguments
        for name in changed:
            if name in environment:
                os.environ[name] = environment[name]
            else:
                os.environ.pop(name, None)


def _named_in(modules: Collection[str], variables: Collection[str]) -> set[str]:
    """Those variables that the modules' source has in quotes, as it would to read them."""
    pattern = re.compile(f"[\"']({'|'.join(map(re.escape, variables))})[\"']".encode())
    found: set[bytes] = set()
    for name in modules if variables else ():
        file = str(attributes_of(name).get("__file__"))
        if name.partition(".")[0] not in READ_ONLY_IN_CALLS and file.endswith(".py"):
            with suppress(OSError):
                found.update(pattern.findall(Path(file).read_bytes()))
    return {name.decode() for name in found}
