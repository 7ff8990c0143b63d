"""The actor that wraps one training rank."""

import os
import sys
import time
import traceback
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import ray
from ray import cloudpickle

from orchestrator.actors.dashboard import hidden_task
from orchestrator.actors.link import context_on_ray, log_to_stdout
from orchestrator.errors import CheckpointError


@dataclass(frozen=True)
class DriverContext:
    """What a rank takes over from the driver, as a child process would."""

    environment: dict[str, str]
    directory: str | None
    import_path: list[str]


@dataclass(frozen=True)
class RemoteError:
    """An exception that ended a rank's function."""

    error: bytes | None  # pickled apart, as not every exception can be
    summary: str
    trace: str
    at: float
    is_secondary: bool  # a CheckpointError may only report what another rank did

    @classmethod
    def of(cls, error: BaseException) -> "RemoteError":
        pickled = None
        with suppress(Exception):
            pickled = cloudpickle.dumps(error)
        summary = "".join(traceback.format_exception_only(error)).strip()
        trace = "".join(traceback.format_exception(error))
        return cls(pickled, summary, trace, time.time(), isinstance(error, CheckpointError))

    def rebuild(self, where: str) -> BaseException:
        error: BaseException = RuntimeError(self.summary)
        with suppress(Exception):
            error = cloudpickle.loads(self.error or b"")
        if isinstance(error, SystemExit):  # raised in the driver, it would end the caller too
            error = RankExit(f"{where} exited with status {error.code}", error.code)
        error.__cause__ = RankTraceback(f"on {where}:\n{self.trace}")
        return error


class RankTraceback(Exception):
    """Shows where a rank raised, as the cause of the exception that the caller gets."""


class RankFailed(Exception):
    """Carries a `RemoteError` out of a rank's task, which the dashboard then shows as failed."""

    def __str__(self) -> str:
        return str(self.args[0].trace)


class RankExit(CheckpointError):
    def __init__(self, message: str, code: object = 1) -> None:
        super().__init__(message)
        self.status = code if isinstance(code, int) else 1


class Rank:
    """Trains on the main thread, as scripts that handle signals expect. While it does, the
    Checkpointer's own threads keep in touch with the coordinator."""

    def __init__(self, run: str, rank: int, driver_context: DriverContext) -> None:
        self._name = f"{run} rank {rank}"
        self._rank = rank
        os.environ.update(driver_context.environment)
        if driver_context.directory:
            os.chdir(driver_context.directory)
        sys.path[:0] = [entry for entry in driver_context.import_path if entry not in sys.path]
        log_to_stdout()

    def __repr__(self) -> str:
        return self._name

    @hidden_task
    def gpus(self) -> list[str]:
        return [str(gpu) for gpu in ray.get_runtime_context().get_accelerator_ids()["GPU"]]

    @hidden_task
    def prepare(self, environment: dict[str, str], defaults: dict[str, str]) -> int | None:
        """Take torchrun's variables. Rank 0 returns the port of the group's store."""
        os.environ.update(defaults | dict(os.environ) | environment)
        from orchestrator.actors import process_group  # torch reads the variables on import

        self._store = process_group.host_store() if self._rank == 0 else None
        return self._store.port if self._store else None

    @hidden_task
    def join(self, port: int, on_gpu: bool, coordinator: Any, nodes: tuple[str, ...]) -> None:
        from orchestrator.actors import process_group

        os.environ["MASTER_PORT"] = str(port)
        process_group.form(on_gpu)
        self._context = context_on_ray(coordinator, self._rank, nodes)

    def run(self, call: bytes) -> Any:
        try:
            with self._context.activate():
                try:
                    function, arguments, keywords = cloudpickle.loads(call)
                    return function(*arguments, **keywords)
                except SystemExit as exit:
                    if exit.code:
                        raise
        except BaseException as error:
            raise RankFailed(RemoteError.of(error)) from None
        finally:
            sys.stdout.flush()
            sys.stderr.flush()


RankActor: Any = ray.remote(Rank)
