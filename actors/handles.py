"""Runs functions in the user's own actors, which need no method for that."""

import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar, cast

import ray
from ray.actor import ActorHandle
from ray.core.generated import gcs_pb2
from ray.exceptions import RayActorError, RayTaskError

from orchestrator.actors import cluster
from orchestrator.actors.nodes import Node
from orchestrator.errors import WAIT_LONGER, CheckpointError, describe, format_list
from orchestrator.util.waiting import wait_with_notices

R = TypeVar("R")

_LOOK_SECONDS = 0.002


@dataclass(frozen=True)
class UsersActors:
    handles: Sequence[Any]
    names: Sequence[str]  # in messages
    are_ordered: Sequence[bool]  # whether each is known to run its tasks one by one, in order
    timeout: float

    @classmethod
    def parse(cls, given: Any, timeout: float) -> "UsersActors":
        """An actor that is listed twice, as where two models share it, counts once."""
        listed = [*given] if isinstance(given, Iterable) and not isinstance(given, str) else [given]
        if listed and ray.util.client.ray.is_connected():
            cluster.connect()  # which refuses that
        for each in (each for each in listed or [listed] if not isinstance(each, ActorHandle)):
            raise CheckpointError(
                "workers= takes one list of Ray actors' handles, such as [*policy, *critic], and "
                f"not {each!r:.80}"
            )
        places = {each._actor_id.hex(): listed.index(each) for each in listed}
        if ray.get_runtime_context().get_actor_id() in places:
            raise CheckpointError("an actor cannot be its own worker; pass its model as model=")
        names = [f"workers[{place}], {listed[place]!r}," for place in places.values()]
        return cls([listed[p] for p in places.values()], names, [False] * len(places), timeout)

    def __len__(self) -> int:
        return len(self.handles)

    @property
    def are_reachable(self) -> bool:
        """False once the program has shut Ray down."""
        return bool(ray.is_initialized())

    def rearranged(
        self, order: Sequence[int], names: Sequence[str], are_concurrent: Sequence[bool]
    ) -> "UsersActors":
        handles = [self.handles[index] for index in order]
        are_ordered = [
            not (is_concurrent or getattr(handle, "_ray_allow_out_of_order_execution", True))
            for handle, is_concurrent in zip(handles, are_concurrent, strict=True)
        ]
        return replace(self, handles=handles, names=names, are_ordered=are_ordered)

    def nodes(self, order: Sequence[int]) -> tuple[Node, ...]:
        """List the node of this process, and then those of the actors in that order."""
        nodes = self.ask([Node.here] * len(self))
        return Node.here(), *(nodes[index] for index in order)

    def tell(self, function: Callable[..., object], *arguments: object) -> list[Any]:
        """Have each actor call the function, and do not wait."""
        if not self.are_reachable:
            return []
        return [_submit(handle, partial(function, *arguments)) for handle in self.handles]

    def ask(self, calls: Sequence[Callable[[], R]]) -> list[R]:
        """Have each actor make its call. Raise as soon as one fails, and name it."""
        pending = {
            _submit(h, c): n for h, c, n in zip(self.handles, calls, self.names, strict=True)
        }
        answers: dict[Any, Any] = dict.fromkeys(pending)

        def are_all_in(seconds: float) -> bool:
            deadline = time.monotonic() + seconds
            while pending and (left := deadline - time.monotonic()) > 0:
                for done in ray.wait([*pending], timeout=left)[0]:
                    answers[done] = _get(done, pending.pop(done))
            return not pending

        self._wait_until(are_all_in, lambda: pending.values())
        return [*answers.values()]

    def wait(self, told: list[Any], seconds: float) -> None:
        if told:
            ray.wait(told, num_returns=len(told), timeout=seconds)

    def wait_for_own_tasks(self) -> None:
        """Wait for this driver's earlier tasks, where a new one could overtake them."""
        ordered = zip(self.handles, self.names, self.are_ordered, strict=True)
        names = {handle._actor_id: name for handle, name, is_ordered in ordered if not is_ordered}

        def busy() -> list[str]:
            worker: Any = ray._private.worker.global_worker  # Ray has no public way to ask
            tasks = worker.core_worker.get_pending_children_task_ids(worker.current_task_id)
            return [names[actor] for actor in names.keys() & {task.actor_id() for task in tasks}]

        def are_idle(seconds: float) -> bool:
            deadline = time.monotonic() + seconds
            # The others may wait for a dead one for ever. The call itself then names it.
            while busy() and not any(map(_is_dead, self.handles)):
                if time.monotonic() > deadline:
                    return False
                time.sleep(_LOOK_SECONDS)
            return True

        if names:
            self._wait_until(are_idle, busy)

    def _wait_until(
        self, is_done: Callable[[float], bool], late: Callable[[], Iterable[str]]
    ) -> None:
        def what() -> str:
            return f"{format_list([*late()])} to finish its earlier tasks"

        if not wait_with_notices(is_done, what, self.timeout):
            raise CheckpointError(f"waited {self.timeout:g} s for {what()}. {WAIT_LONGER}")


def _submit(handle: Any, call: Callable[[], object]) -> Any:
    # Never retried: an actor that Ray has restarted has lost its state.
    options = {"name": "orchestrator", "max_task_retries": 0, "enable_task_events": False}
    return handle.__ray_call__.options(**options).remote(_run, call)


def _run(actor: object, call: Callable[[], R]) -> R | CheckpointError:
    """Return an error, since Ray would print each one that is raised and not read."""
    try:
        return call()
    except Exception as error:
        return CheckpointError(describe(error))


def _get(answer: Any, who: str) -> Any:
    try:
        value = ray.get(answer)
    except RayTaskError as error:  # as when its node lacks this package
        value = error.cause
    except RayActorError as error:
        raise CheckpointError(f"{who} has died. Start new workers, and pass those.") from error
    if isinstance(value, Exception):
        raise CheckpointError(f"{who} cannot take part: {describe(value)}")
    return value


def _is_dead(handle: Any) -> bool:
    return bool(handle._get_local_state() == cast(Any, gcs_pb2).ActorTableData.DEAD)
