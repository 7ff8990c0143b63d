"""`orchestrator run`."""

from typing import Any

import click

from orchestrator.cli.output import echo


@click.command(context_settings={"allow_interspersed_args": False})
@click.option("--ranks", type=click.IntRange(min=1), help="[default: 1, or one per TPU host]")
@click.option("--accelerator", type=click.Choice(["auto", "cpu", "gpu", "tpu"]), default="auto")
@click.option("--topology", help="The TPU slice to reserve, such as v6e:4x4.")
@click.option(
    "--placement-timeout",
    metavar="SECONDS",
    type=click.FloatRange(min=0, min_open=True),
    help="How long to wait for room.  [default: 600, or 30 if the cluster cannot grow enough]",
)
@click.option(
    "--max-restarts",
    type=click.IntRange(min=0),
    default=0,
    help="Start the script again this often after a failure.",
)
@click.argument("script", type=click.Path(exists=True, dir_okay=False))
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
def run(script: str, arguments: tuple[str, ...], **options: Any) -> None:
    """Run a torchrun-style SCRIPT on rank actors.

    \b
    Example:
      orchestrator run --ranks 2 train.py --steps 100
    """
    from orchestrator.actors.launching import launch
    from orchestrator.actors.rank import RankExit, RankTraceback
    from orchestrator.actors.script import Script
    from orchestrator.errors import CheckpointError

    try:
        launch(Script(script, arguments), **options)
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
