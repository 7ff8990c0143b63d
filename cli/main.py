"""The entry point. Commands import what they need when they run, so `--help` is instant."""

import io
import sys
from typing import Any

import click

from orchestrator.cli.examine import diff, inspect, verify
from orchestrator.cli.exporting import average, consolidate
from orchestrator.cli.following import follow
from orchestrator.cli.marking import annotate, rollback
from orchestrator.cli.output import echo
from orchestrator.cli.run import run
from orchestrator.cli.runs import list_run, prune
from orchestrator.cli.status import status
from orchestrator.errors import CheckpointError


class _Commands(click.Group):
    def main(self, *arguments: Any, **keywords: Any) -> Any:
        for stream in (sys.stdout, sys.stderr):
            if isinstance(stream, io.TextIOWrapper):  # names may lie outside its encoding
                stream.reconfigure(errors="backslashreplace")
        return super().main(*arguments, **keywords)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise  # click ends quietly
        except (CheckpointError, OSError) as error:
            echo(f"error: {error}", error=True)
            ctx.exit(1)


@click.group(
    cls=_Commands,
    commands=[
        run,
        consolidate,
        average,
        follow,
        list_run,
        inspect,
        verify,
        diff,
        annotate,
        rollback,
        prune,
        status,
    ],
)
@click.version_option(package_name="ray-checkpoint-orchestrator")
def main() -> None:
    """Run PyTorch jobs on Ray, and inspect, convert and manage their checkpoints.

    RUN is a folder or URI that a Checkpointer saves to. SRC is a run, one checkpoint, or another
    tool's checkpoint. The exit status is 0 on success, 1 on failure, and 2 for wrong usage.

    \b
    Example:
      orchestrator consolidate /mnt/runs/demo /mnt/models/demo
    """
