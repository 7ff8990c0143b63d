"""`orchestrator consolidate`."""

from itertools import takewhile
from typing import TYPE_CHECKING

import click

from orchestrator.cli.exporting import account_for_files, export_options, progress_bar, write
from orchestrator.cli.output import echo, echo_unchecked
from orchestrator.errors import format_names
from orchestrator.util.units import format_size

if TYPE_CHECKING:
    from orchestrator.formats.source import Source
    from orchestrator.storage import Location


@click.command()
@click.argument("src")
@click.argument("dst")
@click.option(
    "--format",
    type=click.Choice(["hf", "dcp"], case_sensitive=False),
    default="hf",
    show_default=True,
    help="A Hugging Face folder, or weights and optimizer for torch.distributed.checkpoint.",
)
@export_options
@click.option("--address", help="Spread the files over the Ray cluster at this address.")
def consolidate(
    src: str,
    dst: str,
    format: str,
    dtype: str | None,
    max_shard_size: int,
    select: str | None,
    config: str | None,
    merge_adapter: bool,
    base: str | None,
    dry_run: bool,
    workers: int | None,
    address: str | None,
) -> None:
    """Turn the checkpoint SRC into a Hugging Face folder, or a DCP checkpoint, DST.

    SRC is a run or one checkpoint, from this tool, torch.save, DCP, DeepSpeed, Megatron, verl,
    XLA FSDP, Lightning, Accelerate or transformers.

    \b
    Example:
      orchestrator consolidate /mnt/runs/demo /mnt/models/demo --dtype bf16
    """
    from orchestrator.export.consolidation import Consolidation, ConsolidationRequest
    from orchestrator.export.layout import ExportOptions
    from orchestrator.formats.detect import read_newest
    from orchestrator.storage import Location, locate, locate_for_writing

    if format == "dcp" and (config or merge_adapter or address):
        raise click.UsageError("--config, --merge-adapter and --address go with --format hf alone")
    options = ExportOptions(dtype, merge=merge_adapter, max_shard_size=max_shard_size)
    config_at, base_at = (None if each is None else locate(each) for each in (config, base))

    def read(path_chain: tuple[Location, ...]) -> None:
        destination = locate_for_writing(dst)
        if format == "dcp":
            _to_dcp(path_chain, destination, select, dtype, base_at, dry_run)
            return
        work = Consolidation(
            ConsolidationRequest(path_chain, destination, options, select, config_at, base_at)
        )
        _announce(work.source, path_chain)
        account_for_files(work)
        write(work, dry_run, workers, address)
        echo_unchecked(work.source.unchecked())

    read_newest(locate(src), read, finite=True)


def _announce(source: "Source", path_chain: "tuple[Location, ...]") -> None:
    from orchestrator.formats.ours.history import History
    from orchestrator.formats.ours.run import Attempt, Run

    step = "" if source.step is None else f", step {source.step}"
    echo(f"reading {source.place} ({source.format}{step})")
    if not (read := Attempt.named(path_chain[-1].name, path_chain[-1].parent)):
        return
    if len(path_chain) > 1:
        for newer in takewhile(lambda each: each.attempt > read, History(Run(read.run)).line()):
            echo(f"note: passed over {newer.attempt.folder}, which is not finite", error=True)


def _to_dcp(
    path_chain: "tuple[Location, ...]",
    destination: "Location",
    select: str | None,
    dtype: str | None,
    base: "Location | None",
    dry_run: bool,
) -> None:
    from orchestrator.reading.opened import Opened
    from orchestrator.reading.to_dcp import DcpExport, check_destination

    check_destination(destination)
    opened = Opened(path_chain, select, option="--select")
    _announce(opened.source, path_chain)
    export = DcpExport(opened, dtype, base)
    export.check_replaces_the_like(destination)
    for note in (*opened.source.notes, *export.notes):
        echo(f"note: {note}", error=True)
    if not dry_run:
        with progress_bar(export.size) as advance:
            export.write(destination, advance)
    what = f"{format_names(export.keys)} ({format_size(export.size)}) to {destination}"
    echo(f"would write {what}" if dry_run else f"wrote {what}")
    echo_unchecked(opened.source.unchecked())
