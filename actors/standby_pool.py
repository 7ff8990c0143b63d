"""The driver's side of the standbys: one beside each rank, replaced whenever it is used or lost."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import Any

import ray
from ray.exceptions import RayError

from orchestrator.actors.cluster import DriverContext, say
from orchestrator.actors.nodes import Node
from orchestrator.actors.standby import ImportProgress, StandbyActor
from orchestrator.actors.variables import Variables
from orchestrator.errors import format_ranks, printable
from orchestrator.util.shared_memory import Reference

_DELAY_SECONDS = 2.0  # the ranks get the cores first. It doubles with each standby that dies.
_LONGEST_DELAY = 60.0
_LOOK_SECONDS = 1.0
_TAKEOVER_SECONDS = 20.0  # for an import under way


@dataclass
class _Post:
    """The place of one rank's standby."""

    node: Node
    variables: Variables  # as the next attempt is likely to have them
    log: Reference
    due_at: float = field(default_factory=lambda: time.monotonic() + _DELAY_SECONDS)
    deaths: int = 0
    actor: Any = None
    turn: Any = None  # its call under way
    imported: int = 0
    is_ready: bool = False


class StandbyPool:
    def __init__(self, job: str, prefix: str, driver: DriverContext) -> None:
        self._job, self._prefix, self._driver = job, prefix, driver
        self._posts: list[_Post] = []  # by rank
        self._left_out: set[str] = set()
        self._numbers = count()
        self._were_ready = False

    def follow(
        self, nodes: Sequence[Node], variables: Sequence[Variables], logs: Sequence[Any]
    ) -> None:
        """Keep a standby for each rank, given its node, its next variables and its import log."""
        self._posts = [_Post(*each) for each in zip(nodes, variables, logs, strict=True)]
        self._were_ready = False

    def tend(self) -> None:
        """Start standbys that are due and give them their turns, without waiting."""
        turns = [post.turn for post in self._posts if post.turn]
        ended = set(ray.wait(turns, num_returns=len(turns), timeout=0)[0] if turns else ())
        for rank, post in enumerate(self._posts):
            if post.turn in ended:
                self._end_turn(post)
            if not post.turn and time.monotonic() >= post.due_at:
                post.actor = post.actor or self._start(rank, post)
                post.turn = post.actor.catch_up.remote()
        if self._posts and not self._were_ready and all(post.is_ready for post in self._posts):
            self._were_ready = True
            say("the standbys are ready")

    def take_over(self, nodes: Sequence[Node], variables: Sequence[Variables]) -> dict[int, Any]:
        """The actors that can be ranks of a new attempt, by rank. The others are ended."""
        spare = {_place(post.node, post.variables): post.actor for post in self._posts}
        asked = {}
        for rank, (node, own) in enumerate(zip(nodes, variables, strict=True)):
            if actor := spare.get(_place(node, own)):
                asked[rank] = actor, actor.take_over.remote(f"{self._job} rank {rank}", own)
        if answers := [answer for _, answer in asked.values()]:
            ray.wait(answers, num_returns=len(answers), timeout=_TAKEOVER_SECONDS)
        taken, unfit = {}, dict[str, list[int]]()
        for rank, (actor, answer) in asked.items():
            try:
                reason = ray.get(answer, timeout=0)
            except RayError:
                reason = "it does not answer"
            if reason:
                unfit.setdefault(reason, []).append(rank)
            else:
                taken[rank] = actor
                del spare[_place(nodes[rank], variables[rank])]
        for reason, ranks in unfit.items():
            say(printable(f"no standby for {format_ranks(ranks)}: {reason}"))
        self._posts = [post for post in self._posts if _place(post.node, post.variables) in spare]
        self.close()
        return taken

    def close(self) -> None:
        while self._posts:
            if actor := self._posts.pop().actor:
                ray.kill(actor)

    def _start(self, rank: int, post: _Post) -> Any:
        options = StandbyActor.options(
            name=f"{self._prefix}/standby-{next(self._numbers)}",
            num_cpus=0,
            scheduling_strategy=post.node.affinity(),
        )
        name = f"{self._job} standby {rank}"
        return options.remote(name, self._driver, post.variables, post.log, self._left_out)

    def _end_turn(self, post: _Post) -> None:
        turn, post.turn = post.turn, None
        try:
            progress: ImportProgress = ray.get(turn)
        except RayError:
            post.deaths += 1
            self._replace(post, min(_DELAY_SECONDS * 2 ** min(post.deaths - 1, 8), _LONGEST_DELAY))
            return
        if progress.refused:
            if not self._left_out.issuperset(progress.refused):
                say(printable(f"standbys cannot import {progress.refused[-1]}: {progress.reason}"))
            self._left_out.update(progress.refused)
            self._replace(post, 0)
            return
        post.imported += progress.imported
        post.is_ready = post.imported > 0 and not progress.imported
        post.due_at = time.monotonic() + (0 if progress.is_behind else _LOOK_SECONDS)

    def _replace(self, post: _Post, delay: float) -> None:
        ray.kill(post.actor)
        post.actor, post.imported, post.is_ready = None, 0, False
        post.due_at, self._were_ready = time.monotonic() + delay, False


def _place(node: Node, variables: Variables) -> tuple[Node, str]:
    return node, variables.fixed["LOCAL_RANK"]
