"""The driver's side: it finds out what its workers hold, and passes its calls on to them."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from typing import Any

from orchestrator.control.messages import POLL_SECONDS
from orchestrator.control.world import CALLERS, World
from orchestrator.errors import CheckpointError, describe, format_names
from orchestrator.options import Options
from orchestrator.rank import RankCheckpointer
from orchestrator.state.given import Given, Named
from orchestrator.storage import new_token
from orchestrator.workers import worker
from orchestrator.workers.grouping import groups_of, order_of
from orchestrator.workers.worker import Worker


class Workers:
    def __init__(self, handles: Iterable[Any], options: Options, own: Given) -> None:
        from orchestrator.actors.handles import UsersActors  # which imports Ray
        from orchestrator.actors.hosting import Host

        self._options, self._given, self._key = options, {CALLERS: own}, new_token()
        self._sent: dict[str, bytes] = {}  # the tokenizer's files that the workers have
        listed = UsersActors.parse(handles, options.timeout)
        listed.wait_for_own_tasks()  # such as those that attach
        reports = listed.ask([worker.report] * len(listed))
        order = order_of(reports)
        reports = [reports[index] for index in order]
        groups, nodes = groups_of(reports, Named.of(self._given)), listed.nodes(order)
        world = World(tuple(node.name for node in nodes), workers=groups)
        names = [world.name([rank]) for rank in range(1, world.size)]
        self._actors = listed.rearranged(order, names, [each.is_concurrent for each in reports])
        self._has_several_optimizers = any(each.optimizers > 1 for each in reports)
        self._host = Host.take(options.storage.elsewhere)
        self._begin = partial(self._host.begin, nodes, groups, options.timeout)

    def open(self, tokenizer: Any) -> RankCheckpointer:
        """Open the Checkpointer on all ranks, and return the driver's."""
        actors, theirs = self._actors, replace(self._options, on_commit=None)
        try:
            contacts = self._begin()
            contexts = [partial(contacts.context_of, rank) for rank in range(1, len(actors) + 1)]
            trained = actors.ask([partial(worker.connect, self._key, c, theirs) for c in contexts])
            self._trained = {name for names in trained for name in names}
            context = contacts.context_of(0)
            context.is_preempted = self._host.is_draining
            actors.tell(worker.call, self._key, Worker.open)
            rank = RankCheckpointer(context, self._options, self._given, tokenizer, self._tell)
        except BaseException as error:
            self.close(describe(error))
            raise
        self._rank = rank
        return rank

    def note_step(self) -> None:
        """A worker with several optimizers must see the steps, to tell whose gradients are used."""
        if self._has_several_optimizers:
            self._actors.tell(worker.call, self._key, Worker.watch_gradients)

    def check_are_untrained(self) -> None:
        """Refuse to begin the run anew with workers that have outlived a failure."""
        if self._trained:
            raise CheckpointError(
                f"restore() found nothing of this run, but {format_names(self._trained)} was "
                "trained under an earlier Checkpointer of this run. Build that model again, and "
                "attach it."
            )

    def close(self, failure: str | None) -> None:
        """A worker that has died counts as a failure, so that the snapshots stay."""
        actors = self._actors
        try:
            if failure:  # some worker may be stuck in a collective
                actors.wait(actors.tell(worker.close, self._key, failure), POLL_SECONDS)
            elif actors.are_reachable:
                actors.ask([partial(worker.close, self._key, None)] * len(actors))
        except CheckpointError as error:
            failure = str(error)
        finally:
            self._host.end(failure)

    def _tell(self, method: Callable[..., object], *arguments: object) -> None:
        rank = self._rank
        self._actors.wait_for_own_tasks()
        rank.workspace.tokenizer.refresh()
        files, self._sent = self._sent, rank.workspace.tokenizer.files
        changed = None if files is self._sent else self._sent
        call = worker.Call(method, arguments, rank.session.plans_started, changed)
        self._actors.tell(worker.call, self._key, Worker.follow, call)
