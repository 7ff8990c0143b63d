"""The commands that change how a run's checkpoints count, and none of their files."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import PurePath

import click

from orchestrator.cli.output import echo


@click.command()
@click.argument("run")
@click.option(
    "--to",
    required=True,
    metavar="STEP",
    help=(
        "A step, or a checkpoint's folder. Of a step that was saved on several lines, it takes the "
        "current line's."
    ),
)
def rollback(run: str, to: str) -> None:
    """Make a run resume from an earlier checkpoint.

    Nothing is deleted, so --to a later step undoes it. A running job cannot save any more, and ends
    within a few steps. Under `orchestrator run` or `launch`, it then restarts by itself.

    \b
    Example:
      orchestrator rollback /mnt/runs/demo --to 60
    """
    from orchestrator.formats.detect import run_at
    from orchestrator.formats.ours.history import History
    from orchestrator.run.rollbacks import roll_back
    from orchestrator.storage import locate

    number = to.strip().replace(",", "").replace("_", "")
    target = roll_back(
        own := run_at(locate(run)), int(number) if number.isdecimal() else PurePath(to).name
    )
    history = History(own)
    left = [commit for commit in history.oldest_first if history.is_abandoned(commit)]
    echo(f"the run goes on from step {target.step}, {target.attempt.folder}")
    if left:
        echo(
            f"{len(left)} checkpoint(s) are abandoned, up to step {max(c.step for c in left)}. The "
            "job's retention may prune them, unless `orchestrator annotate --pin` keeps them."
        )


def _parse_metrics(
    context: click.Context, parameter: click.Parameter, pairs: Sequence[str]
) -> dict[str, int | float | str]:
    metrics: dict[str, int | float | str] = {}
    for pair in pairs:
        name, _, text = (part.strip() for part in pair.rpartition("="))
        if not (name and text) or "=" in name:
            raise click.BadParameter(f"write one like accuracy=0.9 for each, not {pair!r}")
        metrics[name] = text
        for kind in (float, int):
            with suppress(ValueError):
                metrics[name] = kind(text)
        if isinstance(metrics[name], str) and not text.strip("0123456789.,%+- "):
            raise click.BadParameter(f"{text!r} would be text; write a number like 0.9")
    return metrics


@click.command()
@click.argument("checkpoint")
@click.option(
    "--metric",
    "metrics",
    metavar="NAME=VALUE",
    multiple=True,
    callback=_parse_metrics,
    help="Add this metric, or replace it. It may be given several times.",
)
@click.option(
    "--pin/--unpin", default=None, help="Protect it from pruning, or remove that protection."
)
def annotate(checkpoint: str, metrics: dict[str, int | float | str], pin: bool | None) -> None:
    """Add metrics to a checkpoint, or pin it.

    A job's keep_best uses the metrics, even while it runs. A pinned checkpoint is never pruned.

    \b
    Example:
      orchestrator annotate /mnt/runs/demo/step-00000060_e1_s3 --metric accuracy=0.9 --pin
    """
    from orchestrator import listing

    if not metrics and pin is None:
        raise click.UsageError("give --metric NAME=VALUE, --pin or --unpin")
    listing.annotate(checkpoint, metrics, pin)
    done = [f"{name}={value}" for name, value in metrics.items()]
    done += [] if pin is None else ["pinned" if pin else "not pinned"]
    echo(f"{checkpoint}: {', '.join(done)}")
