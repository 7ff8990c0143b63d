"""The commands that write a model: `consolidate` and `average`."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import takewhile
from typing import TYPE_CHECKING, Any

import click

from orchestrator.cli.output import echo, echo_table, echo_unchecked, parsed
from orchestrator.errors import CheckpointError, format_names
from orchestrator.util.threads import default_workers
from orchestrator.util.units import format_size, parse_size

if TYPE_CHECKING:
    from orchestrator.export.consolidation import Consolidation, ConsolidationRequest
    from orchestrator.formats.detect import PathChain
    from orchestrator.formats.source import Source
    from orchestrator.storage import Location


def _parse_dtype(text: str) -> str:
    from orchestrator.tensors.dtypes import parse_float_type

    return parse_float_type(text)


_OPTIONS = (
    click.option(
        "--dtype",
        callback=parsed(_parse_dtype),
        help="Cast floating-point weights to this type, such as bf16.",
    ),
    click.option(
        "--max-shard-size",
        metavar="SIZE",
        default="5GB",
        show_default=True,
        callback=parsed(parse_size),
        help="Split the weights into files of at most this size.",
    ),
    click.option(
        "--select",
        metavar="PREFIX",
        help="Take one model of several, or the tensors whose names start with PREFIX.",
    ),
    click.option(
        "--config",
        metavar="DIR",
        help="Take the config and tokenizer from here, and check shapes against the model.",
    ),
    click.option("--merge-adapter", is_flag=True, help="Fold LoRA into the base model."),
    click.option(
        "--base", metavar="DIR", help="The base model, for frozen weights that SRC does not have."
    ),
    click.option("--dry-run", is_flag=True, help="List the files, and write nothing."),
    click.option(
        "--workers",
        type=click.IntRange(1, 64),
        help="The number of threads that read.  [default: up to 4]",
    ),
)


def _export_options(command: Callable[..., None]) -> Callable[..., None]:
    for option in reversed(_OPTIONS):
        command = option(command)
    return command


def _request(path_chain: "PathChain", dst: str, flags: dict[str, Any]) -> "ConsolidationRequest":
    """Gather the values of `_OPTIONS` that say what to write."""
    from orchestrator.export.consolidation import ConsolidationRequest
    from orchestrator.export.layout import ExportOptions
    from orchestrator.storage import locate, locate_for_writing

    dtype, merge, size = flags["dtype"], flags["merge_adapter"], flags["max_shard_size"]
    options = ExportOptions(dtype, merge=merge, max_shard_size=size)
    config, base = (None if flags[n] is None else locate(flags[n]) for n in ("config", "base"))
    destination = locate_for_writing(dst)
    return ConsolidationRequest(path_chain, destination, options, flags["select"], config, base)


@click.command()
@click.argument("src")
@click.argument("dst")
@click.option(
    "--format",
    type=click.Choice(["hf", "dcp"], case_sensitive=False),
    default="hf",
    show_default=True,
    help=(
        "hf writes a Hugging Face folder, and dcp the weights and the optimizer for "
        "torch.distributed.checkpoint."
    ),
)
@_export_options
@click.option("--address", help="Write the files in parallel on the Ray cluster at this address.")
def consolidate(
    src: str, dst: str, format: str, dry_run: bool, workers: int | None, **flags: Any
) -> None:
    """Convert a checkpoint to a Hugging Face folder or to DCP.

    SRC is a run or one checkpoint, from this tool, torch.save, DCP, DeepSpeed, Megatron, verl,
    XLA FSDP, Lightning, Accelerate or transformers.

    \b
    Example:
      orchestrator consolidate /mnt/runs/demo /mnt/models/demo --dtype bf16
    """
    from orchestrator.export.consolidation import Consolidation
    from orchestrator.formats.detect import read_newest
    from orchestrator.storage import locate

    if format == "dcp" and (flags["config"] or flags["merge_adapter"] or flags["address"]):
        raise click.UsageError("--config, --merge-adapter and --address go with --format hf alone")

    def read(path_chain: "PathChain") -> None:
        request = _request(path_chain, dst, flags)
        if format == "dcp":
            _write_dcp(request, dry_run)
            return
        work = Consolidation(request)
        _announce(work.source, path_chain)
        _write(work, dry_run, workers, flags["address"])
        echo_unchecked(work.source.unchecked())

    read_newest(locate(src), read, finite=True)


@click.command()
@click.argument("sources", metavar="SRC...", nargs=-1, required=True)
@click.argument("dst")
@click.option(
    "--last",
    metavar="N",
    type=click.IntRange(1),
    help="Average the last N checkpoints of the run SRC.",
)
@_export_options
def average(
    sources: Sequence[str],
    dst: str,
    last: int | None,
    dry_run: bool,
    workers: int | None,
    **flags: Any,
) -> None:
    """Average checkpoints into a Hugging Face folder.

    DST gets the config, the tokenizer, the counters and the dtypes of the last SRC.

    \b
    Example:
      orchestrator average /mnt/runs/demo /mnt/models/demo --last 3
    """
    from orchestrator.export.averaging import Averaging, check_is_no_checkpoint
    from orchestrator.formats.detect import resolve_source
    from orchestrator.storage import locate

    if last is None and len(sources) < 2:
        raise click.UsageError("name two or more checkpoints and then DST, or a run and --last N")
    if last is not None and len(sources) > 1:
        raise click.UsageError("--last takes one run")
    places = [locate(source) for source in sources]
    chains = _last_of(places[0], last) if last else [resolve_source(p, finite=True) for p in places]
    request = _request(chains[-1], dst, flags)
    if not last:
        check_is_no_checkpoint(request.destination)
    work = Averaging(request, chains[:-1])
    for chain in chains:
        echo(f"reading {chain[-1]}")
    _write(work, dry_run, workers, None)
    echo_unchecked(list(dict.fromkeys(n for each in work.sources for n in each.unchecked())))


def _last_of(run: "Location", count: int) -> list["PathChain"]:
    from orchestrator.formats.detect import resolve_source
    from orchestrator.formats.foreign import series
    from orchestrator.formats.ours.history import History
    from orchestrator.formats.ours.run import Run
    from orchestrator.formats.published.versions import Publication

    resolve_source(run)  # for its errors
    line = [*History(Run(run)).line()][::-1]
    # A step that was saved again counts once.
    found = [*{c.step: c.attempt.folder for c in line if c.is_finite}.values()]
    found = found or [version.folder for version in Publication(run).line()]
    found = found if line or found else series.checkpoints_in(run)
    if len(found) < count:
        raise CheckpointError(
            f"{run} has {len(found)} finite checkpoints, not {count}. Name a run that has enough."
        )
    return [(run, *resolve_source(each)) for each in found[-count:]]


def _announce(source: "Source", path_chain: "PathChain") -> None:
    from orchestrator.formats.ours.history import History
    from orchestrator.formats.ours.run import Run, SaveAttempt

    step = "" if source.step is None else f", step {source.step}"
    echo(f"reading {source.place} ({source.format}{step})")
    if not (read := SaveAttempt.named(path_chain[-1].name, path_chain[-1].parent)):
        return
    if len(path_chain) > 1:
        for newer in takewhile(lambda each: each.attempt > read, History(Run(read.run)).line()):
            echo(f"note: passed over {newer.attempt.folder}, which is not finite", error=True)


def _write_dcp(request: "ConsolidationRequest", dry_run: bool) -> None:
    from orchestrator.reading.to_dcp import DcpExport, check_destination
    from orchestrator.reading.weights import OpenedModel

    check_destination(destination := request.destination)
    opened = OpenedModel.at(request.path_chain, request.prefix, option="--select")
    _announce(opened.source, request.path_chain)
    export = DcpExport(opened, request.options.dtype, request.base)
    export.check_replaces_the_like(destination)
    for note in (*opened.source.notes, *export.notes):
        echo(f"note: {note}", error=True)
    if not dry_run:
        with _progress_bar(export.size) as advance:
            export.write(destination, advance)
    what = f"{format_names(export.keys)} ({format_size(export.size)}) to {destination}"
    echo(f"would write {what}" if dry_run else f"wrote {what}")
    echo_unchecked(opened.source.unchecked())


def _write(work: "Consolidation", dry_run: bool, workers: int | None, address: str | None) -> None:
    from orchestrator.export.staging import Staging

    _account_for_files(work)
    work.check_destination()
    export = work.export
    if dry_run:
        rows = [[file.name, len(file.tensors), format_size(file.size)] for file in export.weights]
        rows += [[name, "", ""] for name in export.small_files]
        echo_table(["WOULD WRITE", "TENSORS", "SIZE"], rows)
        return
    readers = workers or work.source.folder.readers(default_workers())
    with _progress_bar(export.size) as advance:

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


def _account_for_files(work: "Consolidation") -> None:
    for note in work.notes:
        echo(f"note: {note}", error=True)
    if work.other_models and work.request.prefix is None:
        echo(f"left out the models {format_names(work.other_models)}; choose one with --select")
    if work.export.small_files:
        echo(f"with {', '.join(map(repr, work.export.small_files))}")
    if work.left_out:
        echo(f"did not copy the files {', '.join(map(repr, work.left_out))}")


@contextmanager
def _progress_bar(total: int) -> Iterator[Callable[[int], None]]:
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
