"""The DAGs of a save and of a restore."""

from dataclasses import replace
from typing import Any

from orchestrator.control.plan import (
    ARRIVE,
    Decision,
    Plan,
    Reports,
    Role,
    Step,
    Thread,
    World,
    own_mains_report,
)
from orchestrator.errors import CheckpointError
from orchestrator.restore.matching import check_match
from orchestrator.save.assignment import assign, collect

EVERY, MAIN, FIRST = Role.EVERY_RANK, Role.MAIN, Role.FIRST
TRAINING, BACKGROUND = Thread.TRAINING, Thread.BACKGROUND
ARRIVAL = Step(ARRIVE, EVERY, TRAINING)
TRANSFER = "transfer"


class _Chain(list[Step]):
    def then(self, name: str, who: Role, thread: Thread, **options: Any) -> None:
        self.append(Step(name, who, thread, **{"after": (self[-1].name,), **options}))


def save_plan(
    call: str,
    label: str | None = None,
    *,
    lazy: bool = False,
    adapter: bool = False,
    sharded: bool = False,
    prompts: bool = False,
    budget: bool = False,
    export: bool = False,
    prune: bool = False,
) -> Plan:
    """A save, an export, or both. An export alone commits to a scratch folder."""
    steps = _Chain([ARRIVAL if lazy else ARRIVAL._replace(decide=assign)])
    if lazy:  # the pieces are known only once the device has run
        steps.then(TRANSFER, EVERY, TRAINING, collective=True, decide=assign)
    if adapter:
        steps.then("gather", EVERY, TRAINING, collective=sharded)
    if prompts:
        steps.then("prompt_forward", EVERY, TRAINING, collective=True)
    steps.then("snapshot", EVERY, TRAINING)
    steps.then("begin", MAIN, BACKGROUND, decide=_share_beginnings)
    if budget:
        steps.then("write_live", EVERY, BACKGROUND)
        steps.then("carry_on", EVERY, TRAINING)
    before = "write_live" if budget else "begin"
    steps.then("write_shards", EVERY, BACKGROUND, after=(before,), decide=collect)
    steps.then("write_main", MAIN, BACKGROUND, after=("begin",))
    written = ("write_shards", "write_main")
    steps.then(
        "commit", MAIN, BACKGROUND, after=written, decide=own_mains_report, wants_timeline=True
    )
    if export:
        steps.then("consolidate", EVERY, BACKGROUND)
        steps.then("delete_stale", MAIN, BACKGROUND)
        steps.then("publish", MAIN, BACKGROUND)
    if prune:
        steps.then("prune", MAIN, BACKGROUND)
    return Plan(call, tuple(steps), "commit", label)


def _share_beginnings(reports: Reports, world: World, memory: dict[str, Any]) -> Decision:
    if len({beginning.epoch for beginning in reports.values()}) > 1:
        raise CheckpointError("the nodes claimed different epochs: another job is using this run")
    folders = {node: path for own in reports.values() for node, path in own.exported_from.items()}
    # A request that is sent twice can lose the claim to itself.
    if folders and not any(own.publishes for own in reports.values()):
        raise CheckpointError("no node could claim the export's staging folder; export again")
    shared = {main: replace(own, exported_from=folders) for main, own in reports.items()}
    return own_mains_report(shared, world, memory)


def load_plan(call: str, lazy: bool) -> Plan:
    steps = _Chain([ARRIVAL])
    if lazy:
        steps.then(TRANSFER, EVERY, TRAINING, collective=True)
    steps.then("match", EVERY, BACKGROUND, decide=check_match)
    steps.then("load", EVERY, BACKGROUND)
    steps.then("apply", EVERY, TRAINING, collective=True)
    return Plan(call, tuple(steps), "match", "restore")
