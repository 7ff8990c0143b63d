"""What the commands that write a model share: options, progress and messages."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import click

from orchestrator.cli.output import echo, echo_table
from orchestrator.errors import CheckpointError, format_names
from orchestrator.util.threads import default_workers
from orchestrator.util.units import format_size, parse_size

if TYPE_CHECKING:
    from orchestrator.export.consolidation import Consolidation


def _parsed(parse: Callable[[str], Any]) -> Callable[..., Any]:
    def callback(context: click.Context, parameter: click.Parameter, value: str | None) -> Any:
        try:
            return None if value is None else parse(value)
        except CheckpointError as error:
            raise click.BadParameter(str(error)) from None

    return callback


def _parse_dtype(text: str) -> str:
    from orchestrator.tensors.dtypes import parse_float_type

    return parse_float_type(text)


_OPTIONS = (
    click.option(
        "--dtype", callback=_parsed(_parse_dtype), help="Cast floats, for example to bf16."
    ),
    click.option(
        "--max-shard-size",
        metavar="SIZE",
        default="5GB",
        show_default=True,
        callback=_parsed(parse_size),
        help="Split the weights into files of at most this size.",
    ),
    click.option(
        "--select", metavar="PREFIX", help="Take this model, or the tensors under this name."
    ),
    click.option(
        "--config",
        metavar="DIR",
        help="Take the config and tokenizer from here, and check shapes against the model.",
    ),
    click.option("--merge-adapter", is_flag=True, help="Fold LoRA into the base model."),
    click.option("--base", metavar="DIR", help="Take the weights that SRC lacks from this model."),
    click.option("--dry-run", is_flag=True, help="List the files, and write nothing."),
    click.option(
        "--workers", type=click.IntRange(1, 64), help="Threads that read.  [default: up to 4]"
    ),
)


def export_options(command: Callable[..., None]) -> Callable[..., None]:
    for option in reversed(_OPTIONS):
        command = option(command)
    return command


def _list_files(work: "Consolidation") -> None:
    export = work.export
    rows = [[file.name, len(file.tensors), format_size(file.size)] for file in export.weights]
    echo_table(["WOULD WRITE", "TENSORS", "SIZE"], rows + [[n, "", ""] for n in export.small_files])


def write(work: "Consolidation", dry_run: bool, workers: int | None, address: str | None) -> None:
    from orchestrator.export.staging import Staging

    work.check_destination()
    if dry_run:
        _list_files(work)
        return
    export, readers = work.export, workers or work.source.folder.readers(default_workers())
    with progress_bar(export.size) as advance:

        def stage(staging: Staging) -> None:
            if address is None:
                work.write_share(staging, 0, 1, readers, advance)
            else:
                from orchestrator.actors.consolidating import write_on_cluster

                write_on_cluster(address, work, staging, readers, advance)

        done = work.run(stage)
    for line in done:
        echo(line)
    tensors = sum(len(file.tensors) for file in export.weights)
    echo(f"wrote {tensors} tensors ({format_size(export.size)}) to {work.request.destination}")


def account_for_files(work: "Consolidation") -> None:
    for note in work.notes:
        echo(f"note: {note}", error=True)
    if work.other_models and work.request.prefix is None:
        echo(f"left out the models {format_names(work.other_models)}; choose one with --select")
    if work.export.small_files:
        echo(f"with {', '.join(map(repr, work.export.small_files))}")
    if work.left_out:
        echo(f"left out {', '.join(map(repr, work.left_out))}")


@contextmanager
def progress_bar(total: int) -> Iterator[Callable[[int], None]]:
    if not sys.stderr.isatty():
        yield lambda count: None
        return
    from rich import progress
    from rich.console import Console

    columns = (
        progress.BarColumn(),
        progress.DownloadColumn(True),
        progress.TransferSpeedColumn(),
        progress.TimeRemainingColumn(),
    )
    with progress.Progress(*columns, console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task("", total=total)
        yield lambda count: bar.advance(task, count)
