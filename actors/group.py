"""The rank actors of one attempt at a job."""

import math
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import ray
from ray.exceptions import RayError

from orchestrator.actors.nodes import Node, get_while_starting
from orchestrator.actors.outcomes import Ending, Outcome, RankFailed, RemoteError, Returned
from orchestrator.actors.placement import Placement
from orchestrator.actors.rank import Contacts, Prepared, Process
from orchestrator.actors.variables import Variables
from orchestrator.control.world import World

# After one rank has failed, how long the others get to end by themselves. They may be in a
# collective. Before a restart, it is just enough to learn whether a death was the cause.
_GRACE_SECONDS = 5.0
_GRACE_BEFORE_RESTART = 1.5
_GRACE_AFTER_DEATH = 0.1
_TICK_SECONDS = 0.25


class RankGroup:
    """Started once, it can run one function after another."""

    def __init__(self, placement: Placement, actors: Sequence[Any], start_timeout: float) -> None:
        self.placement = placement
        self.prepared: list[Prepared] = []
        self._actors, self._start_timeout = actors, start_timeout
        self._world = World(tuple(node.name for node in placement.nodes))

    @property
    def processes(self) -> dict[Node, list[Process]]:
        found: dict[Node, list[Process]] = {}
        for node, prepared in zip(self.placement.nodes, self.prepared, strict=False):
            found.setdefault(node, []).append(prepared.process)
        return found

    @property
    def ports(self) -> tuple[int, int]:
        """Those of this attempt's store, and of the next one's."""
        assert self.prepared[0].ports
        return self.prepared[0].ports

    def prepare(
        self, variables: Sequence[Variables], predecessors: Mapping[Node, list[Process]]
    ) -> None:
        self.prepared = self._on_all(
            actor.prepare.remote(own, predecessors.get(node, []))
            for actor, own, node in zip(self._actors, variables, self.placement.nodes, strict=True)
        )

    def join(self, forms_group: bool, contacts: Contacts, meanwhile: Callable[[], object]) -> None:
        arguments = self.ports[0], self.placement.resources, forms_group, contacts
        self._on_all((actor.join.remote(*arguments) for actor in self._actors), meanwhile)

    def run(self, packed: bytes, goes_on: Callable[[], bool], can_restart: bool) -> Ending:
        """`goes_on` is asked a few times a second, for as long as no rank has failed."""
        call = ray.put(packed)
        pending = {actor.run.remote(call): rank for rank, actor in enumerate(self._actors)}
        outcomes: dict[int, Outcome] = {}
        deadline = heard_at = math.inf
        while pending and (left := deadline - time.monotonic()) > 0:
            for ended in ray.wait(list(pending), timeout=min(left, _TICK_SECONDS))[0]:
                outcomes[pending.pop(ended)] = outcome = _outcome_of(ended)
                deadline = min(deadline, time.monotonic() + _grace_after(outcome, can_restart))
                heard_at = min(heard_at, time.time())
            if pending and deadline == math.inf and not goes_on():
                break
        return Ending.of(outcomes, self._world, min(heard_at, time.time()))

    def close(self) -> None:
        for actor in self._actors:
            ray.kill(actor)

    def _on_all(
        self, calls: Iterable[Any], meanwhile: Callable[[], object] = lambda: None
    ) -> list[Any]:
        nodes, timeout = {*self.placement.nodes}, self._start_timeout
        return get_while_starting(list(calls), self._world.name, nodes, timeout, meanwhile)


def _outcome_of(call: Any) -> Outcome:
    try:
        returned: Returned = ray.get(call)
    except RayError as error:
        cause = getattr(error, "cause", None)
        return cause.args[0] if isinstance(cause, RankFailed) else error
    return returned


def _grace_after(outcome: Outcome, can_restart: bool) -> float:
    if isinstance(outcome, Returned):
        return _GRACE_SECONDS if outcome.is_cut_short else math.inf
    if not isinstance(outcome, RemoteError):
        return _GRACE_AFTER_DEATH  # without that rank, the others have no save left to finish
    return _GRACE_BEFORE_RESTART if can_restart and not outcome.has_stopped else _GRACE_SECONDS
