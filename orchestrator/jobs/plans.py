"""The DAGs of a save and of a restore."""

from typing import Any

from orchestrator.control.plan import ARRIVE, Decision, Plan, Reports, Step, Thread, Who, World
from orchestrator.errors import CheckpointError
from orchestrator.jobs.assignment import assign, collect
from orchestrator.jobs.matching import judge

EVERY, MAIN = Who.EVERY_RANK, Who.MAIN
TRAINING, BACKGROUND = Thread.TRAINING, Thread.BACKGROUND
ARRIVAL = Step(ARRIVE, EVERY, TRAINING)


def save_plan(
    call: str,
    *,
    adapter: bool = False,
    sharded: bool = False,
    prompts: bool = False,
    export: bool = False,
    prune: bool = False,
) -> Plan:
    """A save, an export, or both. An export alone commits to a scratch folder."""
    steps = [Step(ARRIVE, EVERY, TRAINING, decide=assign)]

    def then(name: str, who: Who, thread: Thread, **options: Any) -> None:
        steps.append(Step(name, who, thread, **{"after": (steps[-1].name,), **options}))

    if adapter:
        then("gather", EVERY, TRAINING, collective=sharded)
    if prompts:
        then("prompt_forward", EVERY, TRAINING, collective=True)
    then("snapshot", EVERY, TRAINING)
    then("begin", MAIN, BACKGROUND, decide=same_epoch)
    then("write_shards", EVERY, BACKGROUND, decide=collect)
    then("write_main", MAIN, BACKGROUND, after=("begin",))
    then("commit", MAIN, BACKGROUND, after=("write_shards", "write_main"))
    if export:
        then("consolidate", EVERY, BACKGROUND)
        then("delete_stale", MAIN, BACKGROUND)
        then("publish", MAIN, BACKGROUND)
    if prune:
        then("prune", MAIN, BACKGROUND)
    return Plan(call, tuple(steps), result="commit")


def same_epoch(reports: Reports, world: World, memory: dict[str, Any]) -> Decision:
    if len({beginning.epoch for beginning in reports.values()}) > 1:
        raise CheckpointError("the nodes claimed different epochs: another job is using this run")
    return Decision(reports[0])


def load_plan(call: str) -> Plan:
    steps = (
        ARRIVAL,
        Step("match", EVERY, BACKGROUND, (ARRIVE,), decide=judge),
        Step("load", EVERY, BACKGROUND, ("match",)),
        Step("apply", EVERY, TRAINING, ("load",), collective=True),
    )
    return Plan(call, steps, result="match")
