"""`orchestrator run`."""

import os
import re
from importlib.machinery import PathFinder
from importlib.util import find_spec
from typing import Any

import click

from orchestrator.cli.output import echo
from orchestrator.util.units import parse_seconds


def _parse_ranks(
    context: click.Context, option: click.Parameter, typed: str | None
) -> tuple[int, int] | None:
    if typed is None:
        return None
    if not (match := re.fullmatch(r"\s*\+?([0-9]{1,9})\s*(?::\s*([0-9]{1,9})\s*)?", typed)):
        raise click.BadParameter(f"{typed!r} is neither a number nor a range such as 6:8")
    least, most = int(match[1]), int(match[2] or match[1])
    if not 1 <= least <= most:
        raise click.BadParameter(f"{typed!r} must begin at 1 or more, and end no lower")
    return least, most


def _parse_time(context: click.Context, option: click.Parameter, typed: str | None) -> float | None:
    if typed is None:
        return None
    try:
        seconds = float(typed)
    except ValueError:
        seconds = parse_seconds(typed) or 0
    if not seconds > 0:
        raise click.BadParameter(f"{typed!r} is neither seconds above 0 nor a time such as 10min")
    return seconds


def _check_script(path: str) -> None:
    try:
        click.Path(exists=True, dir_okay=False).convert(path, None, None)
    except click.BadParameter as error:
        error.param_hint = "'SCRIPT'"
        raise


def _check_module(name: str) -> None:
    """Without importing its packages, which would run the user's code on the driver."""
    top = name.partition(".")[0]
    if name.endswith(".py") or not all(name.split(".")) or "/" in name:
        raise click.UsageError(f"-m takes a name such as project.train; leave it out for {name!r}")
    if not (PathFinder.find_spec(top, [os.getcwd()]) or find_spec(top)):
        raise click.UsageError(f"there is no module {top!r}, here or among those installed")


@click.command(context_settings={"allow_interspersed_args": False})
@click.option(
    "--ranks",
    metavar="N|LEAST:MOST",
    callback=_parse_ranks,
    help=(
        "The number of ranks. With a range, the job takes as many as fit.  [default: 1, or one per "
        "TPU host]"
    ),
)
@click.option(
    "--accelerator",
    type=click.Choice(["auto", "cpu", "gpu", "tpu"]),
    default="auto",
    help="What each rank trains on.  [default: what the cluster has]",
)
@click.option("--topology", help="The TPU slice to reserve, such as v6e:4x4.")
@click.option(
    "--placement-timeout",
    metavar="TIME",
    callback=_parse_time,
    help="How long to wait for capacity, such as 90 or 10min.  "
    "[default: 600 s, or 30 s if the cluster cannot grow enough]",
)
@click.option(
    "--max-restarts",
    type=click.IntRange(min=0),
    default=0,
    help="Restart the ranks after a failure, up to this many times.  [default: 0]",
)
@click.option(
    "--standby",
    is_flag=True,
    help="Keep a spare process beside each rank, so that a restart skips the imports.",
)
@click.option("-m", "--module", is_flag=True, help="SCRIPT is a module, as for `python -m`.")
@click.argument("script")
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
def run(script: str, arguments: tuple[str, ...], module: bool, **options: Any) -> None:
    """Run a training script on Ray, in place of torchrun.

    Each rank is a Ray actor. It joins the cluster that RAY_ADDRESS names or that runs on this node,
    and otherwise starts its own. Options go before SCRIPT, and the script's arguments after it.

    \b
    Example:
      orchestrator run --ranks 2 train.py --steps 100
      orchestrator run --ranks 2 -m project.train --steps 100
    """
    (_check_module if module else _check_script)(script)

    from orchestrator.actors.launching import launch
    from orchestrator.actors.outcomes import RankExit, RankTraceback
    from orchestrator.actors.program import Program
    from orchestrator.errors import CheckpointError

    try:
        launch(Program(script, arguments, module), **options)
    except Exception as error:
        if isinstance(error, CheckpointError):
            report = f"error: {error}"
        elif isinstance(error.__cause__, RankTraceback):
            report = f"error {error.__cause__}"  # the script's traceback, without ours
        else:
            raise
        for line in report.splitlines():
            echo(line, error=True)
        raise SystemExit(error.status if isinstance(error, RankExit) else 1) from None
