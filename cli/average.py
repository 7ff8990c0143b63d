"""`orchestrator average`."""

from typing import TYPE_CHECKING

import click

from orchestrator.cli.exporting import account_for_files, export_options, write
from orchestrator.cli.output import echo, echo_unchecked
from orchestrator.errors import CheckpointError

if TYPE_CHECKING:
    from orchestrator.storage import Location


@click.command()
@click.argument("sources", metavar="SRC...", nargs=-1, required=True)
@click.argument("dst")
@click.option("--last", metavar="N", type=click.IntRange(1), help="Take the last N of the run SRC.")
@export_options
def average(
    sources: tuple[str, ...],
    dst: str,
    last: int | None,
    dtype: str | None,
    max_shard_size: int,
    select: str | None,
    config: str | None,
    merge_adapter: bool,
    base: str | None,
    dry_run: bool,
    workers: int | None,
) -> None:
    """Write the mean of the checkpoints SRC as a Hugging Face folder DST.

    Config, tokenizer, counters and dtypes are those of the last.

    \b
    Example:
      orchestrator average /mnt/runs/demo /mnt/models/demo --last 3
    """
    from orchestrator.export.averaging import Averaging, check_is_no_checkpoint
    from orchestrator.export.consolidation import ConsolidationRequest
    from orchestrator.export.layout import ExportOptions
    from orchestrator.formats.detect import resolve_source
    from orchestrator.storage import locate, locate_for_writing

    if last is None and len(sources) < 2:
        raise click.UsageError("name two or more checkpoints and then DST, or a run and --last N")
    if last is not None and len(sources) > 1:
        raise click.UsageError("--last takes one run")
    places = [locate(source) for source in sources]
    chains = _last_of(places[0], last) if last else [resolve_source(p, finite=True) for p in places]
    options = ExportOptions(dtype, merge=merge_adapter, max_shard_size=max_shard_size)
    config_at, base_at = (None if each is None else locate(each) for each in (config, base))
    request = ConsolidationRequest(
        chains[-1], locate_for_writing(dst), options, select, config_at, base_at
    )
    if not last:
        check_is_no_checkpoint(request.destination)
    work = Averaging(request, chains[:-1])
    for chain in chains:
        echo(f"reading {chain[-1]}")
    account_for_files(work)
    write(work, dry_run, workers, None)
    echo_unchecked(list(dict.fromkeys(n for each in work.sources for n in each.unchecked())))


def _last_of(run: "Location", count: int) -> "list[tuple[Location, ...]]":
    from orchestrator.formats.detect import resolve_source
    from orchestrator.formats.foreign import series
    from orchestrator.formats.ours.history import History
    from orchestrator.formats.ours.run import Run

    resolve_source(run)  # for its errors
    line = [*History(Run(run)).line()][::-1]
    # A step that was saved again counts once.
    found = [*{c.step: c.attempt.folder for c in line if c.is_finite}.values()]
    found = found if line else series.checkpoints_in(run)
    if len(found) < count:
        raise CheckpointError(
            f"{run} has {len(found)} finite checkpoints, not {count}. Name a run that has enough."
        )
    return [(run, *resolve_source(each)) for each in found[-count:]]
