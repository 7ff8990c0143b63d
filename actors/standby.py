"""A spare rank. It repeats the imports of a running one, and holds no accelerator."""

import importlib
import os
import site
import sys
import time
import traceback
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from typing import Any, NamedTuple, NoReturn
from unittest.mock import patch

import ray

from orchestrator.actors.dashboard import hidden_task
from orchestrator.actors.driver import DriverContext
from orchestrator.actors.imports import ImportLogReader, Surroundings
from orchestrator.actors.rank import Rank
from orchestrator.actors.variables import Variables
from orchestrator.errors import describe, format_list
from orchestrator.util.shared_memory import Reference

_TURN_SECONDS = 0.2  # of importing, after which a takeover can have its turn
_READ_NATIVELY = {"CUDA_VISIBLE_DEVICES", "OMP_NUM_THREADS"}


class Progress(NamedTuple):
    imported: int  # in this turn
    is_behind: bool = False
    # An import that has failed leaves the process in doubt. The next standby leaves these out.
    refused: tuple[str, ...] = ()
    reason: str = ""


class _OnlyInARank(BaseException):
    """Passes the `except Exception` of the module that is being imported."""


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
        self._of_node = dict(os.environ)
        self._set(variables.over(self._of_node))
        self._left_out = left_out
        self._reader: ImportLogReader | None = None
        with suppress(OSError):  # the rank is gone already, and torch is still worth importing
            self._reader = ImportLogReader(log)
        self._read = set(_READ_NATIVELY)  # the variables on which the imports depend
        self._failure: str | None = None

    @hidden_task
    def catch_up(self) -> Progress:
        with _noting_reads(self._read):
            importlib.import_module("orchestrator.actors.process_group")
            imported, deadline = 0, time.monotonic() + _TURN_SECONDS
            for name, surroundings in self._reader.news() if self._reader else ():
                if name in sys.modules or self._is_left_out(name):
                    continue
                try:
                    with _within(surroundings), _without_devices_or_peers():
                        imported += bool(_can_find(name) and importlib.import_module(name))
                except BaseException as error:
                    if hasattr(error, "ray_terminate_msg"):
                        raise
                    reason = str(error) if isinstance(error, _OnlyInARank) else describe(error)
                    self._failure = f"importing {name} failed"
                    return Progress(imported, False, (name, *_interrupted_by(error)), reason)
                if time.monotonic() > deadline:
                    return Progress(imported, is_behind=True)
            return Progress(imported)

    @hidden_task
    def take_over(self, name: str, variables: Variables) -> str | None:
        """Returns why it cannot."""
        wanted = variables.over(self._of_node)
        changed = {name for name, value in wanted.items() if os.environ.get(name) != value}
        if stale := (changed | {"MASTER_PORT"}) & self._read:
            return f"an import has read {format_list(sorted(stale))}, which has changed"
        self._set(wanted)
        self._name = name  # Ray reads it only once, but its logs heed this line
        print(f"{ray._private.ray_constants.LOG_PREFIX_ACTOR_NAME}{name}", flush=True)
        print(f"{ray._private.ray_constants.LOG_PREFIX_ACTOR_NAME}{name}", file=sys.stderr)
        return self._failure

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


@contextmanager
def _without_devices_or_peers() -> Iterator[None]:
    import torch
    from torch.distributed.distributed_c10d import _WorldMeta

    def use_gpu() -> NoReturn:
        raise _OnlyInARank("it uses the GPU")

    def world(_: object) -> None:
        # Libraries are written to be imported before there is a group. The job's own modules
        # would take its absence for a fact.
        frames = (frame.f_code for frame, _ in traceback.walk_stack(None))
        module = next((code for code in frames if code.co_name == "<module>"), None)
        if module and not module.co_filename.startswith(tuple(site.getsitepackages())):
            raise _OnlyInARank("it uses the process group")

    with (
        patch.object(torch.cuda, "_lazy_init", use_gpu),
        patch.object(_WorldMeta, "WORLD", property(world)),
    ):
        yield


@contextmanager
def _noting_reads(read: set[str]) -> Iterator[None]:
    """Of single environment variables. To copy them all is to depend on none."""
    listed: dict[str, str] = {}

    class Noting(os._Environ):  # type: ignore[type-arg]
        def __iter__(self) -> Iterator[str]:
            for name in super().__iter__():
                listed[name] = name
                yield name

        def __getitem__(self, name: str) -> Any:
            if listed.get(name) is not name:
                read.add(name)
            return super().__getitem__(name)

    os.environ.__class__ = Noting
    try:
        yield
    finally:
        os.environ.__class__ = os._Environ
