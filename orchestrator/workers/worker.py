"""What a driver runs in its workers. Each function is one task of the user's actor."""

import os
import threading
from collections.abc import Callable
from contextlib import closing, suppress
from functools import partial
from typing import Any, NamedTuple

import torch.distributed as dist

from orchestrator.context import RankContext
from orchestrator.control.messages import Hello
from orchestrator.errors import CheckpointError, describe, format_names
from orchestrator.options import Options
from orchestrator.rank import RankCheckpointer
from orchestrator.save.saver import Saver
from orchestrator.state.given import Named
from orchestrator.storage import new_token
from orchestrator.workers.attaching import attached

_GROUP_KEY = "orchestrator/process-group"


class Seat(NamedTuple):
    """A process's place in its default process group."""

    group: str  # a random name that the members share
    rank: int
    size: int

    @classmethod
    def here(cls) -> "Seat":
        if not (dist.is_available() and dist.is_initialized()):
            return cls(new_token(), 0, 1)
        store = dist.distributed_c10d._get_default_store()
        group = store.compare_set(_GROUP_KEY, "", new_token()).decode()
        return cls(group, dist.get_rank(), dist.get_world_size())


class Report(NamedTuple):
    """What a worker tells its driver before the Checkpointer opens."""

    names: tuple[str, ...]
    seat: Seat
    is_concurrent: bool
    optimizers: int


class Call(NamedTuple):
    """A call of the driver's, once that has checked the arguments."""

    method: Callable[..., object]  # of `RankCheckpointer` or of `Saver`
    arguments: tuple[object, ...]
    plans_started: int  # before it, which is the same on all ranks
    tokenizer: dict[str, bytes] | None  # its files, if they have changed


class Worker:
    """This process's part in one Checkpointer."""

    def __init__(self, context: RankContext, options: Options) -> None:
        self.context, self._options = context, options
        self._rank: RankCheckpointer | None = None
        self._turn = threading.Lock()

    def run(self, method: Callable[..., object], *arguments: object) -> None:
        """In a concurrent actor, the driver's next call may come before the last has returned."""
        with self._turn:
            method(self, *arguments)

    def open(self) -> None:
        try:
            self._rank = RankCheckpointer(self.context, self._options, attached.given)
            self._rank.saver.open()
            loops = (t for t in threading.enumerate() if t.name.startswith("AsyncIO"))  # of Ray's
            self._rank.session.training_threads |= {t.name: t.ident or 0 for t in loops}
        except Exception as error:
            self._give_up("Checkpointer", error)

    def follow(self, call: Call) -> None:
        """Make the driver's call. The driver raises what fails in a plan, and hears of the rest."""
        if not (rank := self._rank):
            return
        method, name, started = call.method, call.method.__name__, rank.session.plans_started
        try:
            if started != call.plans_started:
                raise CheckpointError(
                    "it has missed one of the driver's calls. Open a new Checkpointer."
                )
            if added := attached.given.keys() - self.context.workers.keys():
                raise CheckpointError(
                    f"it has attached {format_names(added)} since the Checkpointer was opened. "
                    "Open a new one."
                )
            if call.tokenizer is not None:
                rank.workspace.tokenizer.files = call.tokenizer
            is_savers = method is getattr(Saver, name, None)
            method(rank.saver_for(name) if is_savers else rank, *call.arguments)
        except Exception as error:
            if started == rank.session.plans_started or not isinstance(error, CheckpointError):
                self._give_up(name, error)

    def watch_gradients(self) -> None:
        if self._rank:
            self._rank.workspace.state.watch_gradients()

    def close(self, failure: str | None) -> None:
        rank, self._rank = self._rank, None
        with suppress(CheckpointError), closing(self.context.link.client):
            if rank:
                rank.workspace.state.watch_gradients()
                if rank.workspace.state.accumulation.has_stepped:
                    run = self._options.storage.elsewhere
                    attached.trained_in |= dict.fromkeys(attached.given, run)
                rank.close(failure)

    def _give_up(self, call: str, error: Exception) -> None:
        """Make the driver's calls fail, since nobody reads the result of this task."""
        if self._rank:
            self._rank.session.leave(f"could not take part in {call}(): {describe(error)}")
        else:
            self.context.link.client.close()


_workers: dict[str, Worker] = {}  # by a name that the driver has chosen
os.register_at_fork(after_in_child=_workers.clear)


def report() -> Report:
    if not attached.given:
        raise CheckpointError(
            "it has attached nothing. Have it call orchestrator.attach(name, model, optimizer) "
            "before the driver opens the Checkpointer."
        )
    # Ray runs the tasks of a plain actor on the main thread, and those of any other elsewhere.
    is_concurrent = threading.current_thread() is not threading.main_thread()
    if is_concurrent and not attached.locks:
        raise CheckpointError(
            "it is async or threaded, so a save could see half of a step. Have it hold a lock "
            "during each step, and pass that as attach(..., lock=lock)."
        )
    optimizers = len(Named.of(attached.given).optimizers)
    return Report((*attached.given,), Seat.here(), is_concurrent, optimizers)


def connect(key: str, make_context: Callable[[], RankContext], options: Options) -> list[str]:
    """Reach the coordinator. Return the names that have trained in this run before."""
    for other in [k for k, each in _workers.items() if each.context.link.client.ended.done()]:
        close(other, "its driver has ended")
    context = make_context()
    context.link.client.send(Hello(context.rank))
    _workers[key] = Worker(context, options)
    return [name for name, run in attached.trained_in.items() if run == options.storage.elsewhere]


def call(key: str, method: Callable[..., object], *arguments: Any) -> None:
    if worker := _workers.get(key):  # or Ray has restarted the actor, which the coordinator knows
        attached.in_turn(partial(worker.run, method, *arguments))


def close(key: str, failure: str | None) -> None:
    if not (worker := _workers.pop(key, None)):
        raise CheckpointError("Ray has restarted it")
    worker.run(Worker.close, failure)
