"""The driver's side: it finds out what its workers hold, and passes its calls on to them."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from typing import Any

from orchestrator.control.messages import POLL_SECONDS
from orchestrator.control.world import CALLERS, World
from orchestrator.errors import CheckpointError, describe, format_names
from orchestrator.libraries.model_files import TokenizerFiles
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
        self._tokenizer, self._sent = TokenizerFiles(None), dict[str, bytes]()
        listed = UsersActors.parse(handles, options.timeout)
        listed.wait_for_own_tasks()  # such as those that attach
        reports = listed.ask([worker.report] * len(listed))
        order = order_of(reports)
        reports = [reports[index] for index in order]
        groups, nodes = groups_of(reports, Named.of(self._given)), listed.nodes(order)
        world = World(tuple(node.name for node in nodes), workers=groups)
        names = [world.name([rank]) for rank in range(1, world.size)]
        self._actors = listed.rearranged(order, names, [each.is_concurrent for each in reports])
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
        self._tokenizer = rank.workspace.tokenizer
        return rank

    def check_are_untrained(self) -> None:
        """Refuse to start from step 0 with workers that have outlived a failure."""
        if self._trained:
            raise CheckpointError(
                f"restore() found nothing to load, but {format_names(self._trained)} has trained "
                "under an earlier Checkpointer. To start from step 0, build and attach it anew."
            )

    def close(self, failure: str | None) -> None:
        """After a failure, some worker may be stuck in a collective, so that waits only briefly."""
        try:
            closing = self._actors.tell(worker.close, self._key, failure)
            self._actors.wait(closing, POLL_SECONDS if failure else self._options.timeout)
        finally:
            self._host.end(failure)

    def _tell(self, method: Callable[..., object], *arguments: object) -> None:
        self._actors.wait_for_own_tasks()
        self._tokenizer.refresh()
        files, self._sent = self._sent, self._tokenizer.files
        changed = None if files is self._sent else self._sent
        self._actors.tell(worker.call, self._key, Worker.follow, changed, method, *arguments)
