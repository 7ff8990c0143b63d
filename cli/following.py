"""`orchestrator follow`."""

import warnings
from contextlib import suppress
from functools import partial

import click

from orchestrator.cli.output import echo, parsed
from orchestrator.errors import CheckpointError
from orchestrator.util.units import format_size, parse_duration


@click.command()
@click.argument("src")
@click.argument("dst")
@click.option("--select", metavar="MODEL", help="Take this model of a run that has several.")
@click.option(
    "--keep",
    metavar="N",
    type=click.IntRange(min=2),
    default=2,
    show_default=True,
    help="Keep the newest N models, for servers that are still reading one.",
)
@click.option(
    "--timeout",
    metavar="TIME",
    callback=parsed(partial(parse_duration, "the timeout")),
    help="Exit once no new weights have come for this long, such as 10min.  [default: never]",
)
def follow(src: str, dst: str, select: str | None, keep: int, timeout: float | None) -> None:
    """Keep a Hugging Face folder up to date with a job's weights.

    SRC is a run, or a folder or bucket that a job publishes to. It need not exist yet. DST/latest
    is a link to the newest model's folder, and is replaced atomically.

    \b
    Example:
      orchestrator follow /mnt/runs/demo /mnt/models/live --timeout 1s
    """
    from orchestrator.export.following import updates
    from orchestrator.export.latest import Latest
    from orchestrator.formats.detect import check_can_be_followed
    from orchestrator.formats.ours.run import Run
    from orchestrator.formats.published.versions import Publication
    from orchestrator.storage import locate, locate_for_writing

    check_can_be_followed(source := locate(src))
    latest, has_switched = Latest(locate_for_writing(dst), keep), False
    with suppress(KeyboardInterrupt), latest.locked(), warnings.catch_warnings():
        warnings.showwarning = lambda message, *_: echo(f"note: {message}", error=True)
        if not (Publication(source).exists() or Run(source).exists()):
            echo(f"waiting for a job to save or to publish to {source}", error=True)
        for update in updates(source, select, timeout, True, "--select"):
            step, size = update.source.step or 0, format_size(update.export.size)
            echo(f"step {step}: {size} in {latest.switch_to(update.export, step)}")
            has_switched = True
        if not has_switched:
            raise CheckpointError(f"no weights came to {source} within the timeout")
