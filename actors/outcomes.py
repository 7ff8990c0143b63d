"""How an attempt has ended on each rank."""

import time
import traceback
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from ray import cloudpickle
from ray.exceptions import RayActorError, RayError

from orchestrator.control.world import World
from orchestrator.errors import ROLLED_BACK, CheckpointError


class Returned(NamedTuple):
    value: Any
    has_stopped: bool  # early, because it was asked to
    is_cut_short: bool = False  # by us, so there is no value
    is_resized: bool = False


@dataclass(frozen=True)
class RemoteError:
    """An exception that ended a rank's function."""

    error: bytes | None  # pickled apart, as not every exception can be
    summary: str
    trace: str
    at: float
    is_secondary: bool  # a CheckpointError may only report what another rank did
    has_stopped: bool

    @classmethod
    def of(cls, error: BaseException, has_stopped: bool) -> "RemoteError":
        pickled = None
        with suppress(Exception):
            pickled = cloudpickle.dumps(error)
        summary = "".join(traceback.format_exception_only(error)).strip()
        trace = "".join(traceback.format_exception(error))
        is_secondary = isinstance(error, CheckpointError)
        return cls(pickled, summary, trace, time.time(), is_secondary, has_stopped)

    def rebuild(self, where: str) -> BaseException:
        error: BaseException = RuntimeError(self.summary)
        with suppress(Exception):
            error = cloudpickle.loads(self.error or b"")
        if isinstance(error, SystemExit):  # raised in the driver, it would end the caller too
            how = "saying" if isinstance(error.code, str) else "with status"
            error = RankExit(f"{where} exited {how} {error.code!r}", error.code)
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


Outcome = Returned | RemoteError | RayError


@dataclass(frozen=True)
class Ending:
    """Of an attempt."""

    error: BaseException | None
    at: float  # when the driver first heard of it
    values: tuple[Any, ...] = ()
    has_stopped: bool = False
    is_resized: bool = False
    is_rolled_back: bool = False

    @classmethod
    def of(cls, outcomes: Mapping[int, Outcome], world: World, at: float) -> "Ending":
        returned = [each for _, each in sorted(outcomes.items()) if isinstance(each, Returned)]
        is_cut_short = any(each.is_cut_short for each in returned)
        error = _first_cause(outcomes, world)
        if not error and (is_cut_short or len(returned) < world.size):
            error = CheckpointError("the job was stopped before its end")
        has_stopped = any(getattr(each, "has_stopped", False) for each in outcomes.values())
        is_resized = any(each.is_resized for each in returned)
        is_rolled_back = any(
            ROLLED_BACK in getattr(each, "trace", "") for each in outcomes.values()
        )
        values = tuple(each.value for each in returned)
        return cls(error, at, values, has_stopped, is_resized, is_rolled_back)

    def results(self) -> list[Any]:
        if self.error:
            raise self.error
        return list(self.values)


def _first_cause(outcomes: Mapping[int, Outcome], world: World) -> BaseException | None:
    """A death or an exception on one rank makes the others fail too; report where it began."""
    if dead := {rank: each for rank, each in outcomes.items() if isinstance(each, RayActorError)}:
        error = CheckpointError(f"{world.name([*dead])} died")
        error.__cause__, *_ = dead.values()
        return error
    for each in outcomes.values():
        if isinstance(each, RayError):
            return each
    raised = {rank: each for rank, each in outcomes.items() if isinstance(each, RemoteError)}
    if not raised:
        return None
    rank = min(raised, key=lambda rank: (raised[rank].is_secondary, raised[rank].at))
    return raised[rank].rebuild(world.name([rank]))
