"""`orchestrator status`."""

import os
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import click

from orchestrator.cli.output import echo, echo_json, json_option, table
from orchestrator.util.units import format_seconds

if TYPE_CHECKING:
    from orchestrator.control.world import World

_WATCH_SECONDS = 1.0
_SHOWN_RECOVERIES = 3
_SHOWN_STACKS = 4
Report = dict[str, Any]


@click.command()
@click.option(
    "--address",
    help="The cluster's head, as HOST:6379.  [default: RAY_ADDRESS, or this node's cluster]",
)
@click.option("--watch", is_flag=True, help="Refresh every second, until Ctrl-C.")
@json_option
def status(address: str | None, watch: bool, as_json: bool) -> None:
    """Show a Ray cluster's running jobs and their saves.

    With --watch and --json, each refresh is one line.

    \b
    Example:
      orchestrator status --watch
    """
    from orchestrator.actors import cluster
    from orchestrator.actors.supervision import live_runs

    cluster.connect(address or os.environ.get("RAY_ADDRESS") or "auto", is_observer=True)
    with suppress(KeyboardInterrupt):
        while True:
            runs, silent = live_runs()
            if as_json:
                echo_json(runs, indent=None if watch else 2)
            else:
                if watch and sys.stdout.isatty():
                    click.clear()
                lines = [line for run in runs for line in (*_describe(run), "")]
                for line in lines or ["no live runs"]:
                    echo(line)
            for name in silent:
                echo(f"warning: {name} does not answer", error=True)
            if not watch:
                return
            time.sleep(_WATCH_SECONDS)


def _describe(run: Report) -> Iterator[str]:
    from orchestrator.control.world import World  # `--help` should not wait for numpy

    nodes = run["nodes"]
    world = World(tuple(nodes), workers=run.get("workers", {}))
    yield run["run"]
    yield (
        f"  job:          {run['job']}, {len(nodes)} ranks on {len(set(nodes))} node(s), "
        f"{run['restarts']} restart(s)"
    )
    if devices := run.get("devices"):
        ranks = (
            (d, [rank for rank, own in enumerate(devices) if own == d])
            for d in dict.fromkeys(devices)
        )
        yield f"  devices:      {'; '.join(f'{d} on {world.label(own)}' for d, own in ranks)}"
    if commit := run["last_commit"]:
        yield (
            f"  last commit:  step {commit['step']}, {format_seconds(commit['age_seconds'])} ago; "
            f"stall {format_seconds(commit['stall_seconds'])}, "
            f"took {format_seconds(commit['commit_seconds'])}, "
            f"slowest was {world.label([commit['slowest_rank']])}"
        )
    else:
        yield "  last commit:  none by this job yet"
    yield from _describe_recovery(run)
    if failure := run["last_failure"]:
        age, reason = format_seconds(failure["age_seconds"]), failure["message"].partition("\n")[0]
        yield f"  failures:     {run['failures']}; {age} ago: {reason}"
    if run["silent_ranks"]:
        yield f"  SILENT:       {world.name(run['silent_ranks'])}"
    if stuck := run.get("stuck"):
        yield f"  STUCK:        {stuck['message']}"
        for each in stuck["stacks"][:_SHOWN_STACKS]:
            yield f"    {world.name(each['ranks'])}:"
            yield from (f"    {line}" for line in each["stack"].splitlines())
    for call in run["in_flight"]:
        yield f"  in flight:    {call['call']}"
        rows = [_row(step, world) for step in call["steps"]]
        for line in table(["STEP", "AFTER", "STATE", "TIME", "FINISHED", "WAITING FOR"], rows):
            yield f"    {line}"


def _describe_recovery(run: Report) -> Iterator[str]:
    if snapshot := run.get("last_snapshot"):
        age, stall = (format_seconds(snapshot[f"{name}_seconds"]) for name in ("age", "stall"))
        yield f"  snapshot:     step {snapshot['step']}, {age} ago; stall {stall}"
    if "goodput" in run:  # a job of an older version has none
        yield f"  at risk:      {run['steps_at_risk']} step(s) that storage does not have"
        yield f"  goodput:      {run['goodput']:.1%}"
    for each in run.get("recoveries", [])[-_SHOWN_RECOVERIES:]:
        age, cause = format_seconds(each["age_seconds"]), each["cause"].partition("\n")[0]
        yield f"  restart:      {age} ago, after {cause}"
        phases = ", ".join(f"{name} {format_seconds(s)}" for name, s in each["phases"].items())
        back = f"; back at step {each['step']} from {each['tier']}" if each["tier"] else ""
        if phases:
            yield f"                took {format_seconds(each['seconds'])}: {phases}{back}"
    if run.get("is_restarting"):
        yield "  RESTARTING"


def _row(step: Report, world: "World") -> list[str]:
    return [
        step["name"],
        ", ".join(step["after"]),
        step["state"],
        "" if step["seconds"] is None else format_seconds(step["seconds"]),
        world.label(step["finished"]) if step["finished"] else "",
        world.name(step["waiting_for"]) if step["waiting_for"] else "",
    ]
