"""Commands on a whole run."""

from typing import TYPE_CHECKING, Any

import click

from orchestrator.cli.output import echo, echo_json, echo_table, json_option
from orchestrator.errors import CheckpointError, DamageError
from orchestrator.util.units import format_size

if TYPE_CHECKING:
    from orchestrator.tiers.retention import Best


@click.command("list")
@click.argument("run")
@json_option
def list_run(run: str, as_json: bool) -> None:
    """List the committed checkpoints of RUN, oldest first.

    RUN may also be a job's snapshot_path, or a folder that a job publishes to.

    \b
    Example:
      orchestrator list /mnt/runs/demo --json
    """
    from orchestrator.cli import versions
    from orchestrator.formats.detect import checkpoints_of, run_or_snapshots
    from orchestrator.formats.ours.history import History
    from orchestrator.formats.ours.manifest import Manifest
    from orchestrator.formats.ours.run import Run
    from orchestrator.formats.published.versions import versions_at
    from orchestrator.storage import locate

    if found := versions_at(locate(run)):
        versions.list_versions(found, as_json)
        return
    listed: list[dict[str, Any]] = []
    damage, lines = [], dict[object, int]()
    place = run_or_snapshots(locate(run))
    folders, history = checkpoints_of(place), History(Run(place))
    records = {record.attempt.folder: record for record in history.oldest_first}
    for folder in folders:
        record = records.get(folder)  # None for a lone checkpoint
        try:
            manifest = Manifest.read(folder)
        except FileNotFoundError:
            continue  # pruned just now
        except DamageError as error:
            damage.append(error)
            continue
        lineage, fork = manifest.lineage, manifest.lineage.forked_from
        files = [*manifest.shards, *manifest.files] if manifest.origin else []
        listed.append(
            {
                "step": manifest.step,
                "path": str(folder),
                "created": manifest.created,
                "ranks": len(manifest.nodes),
                "bytes": manifest.size,
                "parameters": manifest.parameters._asdict(),
                "metrics": dict(record.metrics if record else manifest.metrics),
                "finite": not manifest.non_finite,
                "id": manifest.lineage.id,
                "parent": record.parent if record else manifest.lineage.parent,
                "current": not record or history.is_current(record),
                "abandoned": bool(record and history.is_abandoned(record)),
                "pinned": bool(record and record.is_pinned),
                "line": lines.setdefault((lineage.run, fork and fork.branch), len(lines) + 1),
                "forked_from": fork and {"path": fork.path, "step": fork.step, "id": fork.id},
                "files_elsewhere": sum(not (folder / name).is_file() for name in files),
            }
        )
    if as_json:
        echo_json(listed)
    elif listed:
        _show(listed, f"{place}/")
        if rolled := history.rollback:
            echo(f"rolled back to step {rolled.step}, from which the next job resumes")
    for fault in damage:
        echo(f"error: {fault}", error=True)
    if damage:
        raise SystemExit(1)


def _parse_best(context: click.Context, parameter: click.Parameter, text: str | None) -> Any:
    if text is None:
        return None
    from orchestrator.tiers.retention import Best

    try:
        return Best.parse(text)
    except CheckpointError:
        hint = "write it like loss:min, or accuracy:max:3 for the best three"
        raise click.BadParameter(hint) from None


@click.command()
@click.argument("run")
@click.option("--keep-last", metavar="N", type=click.IntRange(min=1), help="Keep the newest N.")
@click.option(
    "--keep-best",
    metavar="METRIC:min|max[:N]",
    callback=_parse_best,
    help="Keep the best by a recorded metric.",
)
@click.option(
    "--keep-every",
    metavar="N",
    type=click.IntRange(min=1),
    help="Keep the first checkpoint at or past each multiple of N steps.",
)
@click.option("--dry-run", is_flag=True, help="List what would be deleted, and delete nothing.")
@json_option
def prune(
    run: str,
    keep_last: int | None,
    keep_best: "Best | None",
    keep_every: int | None,
    dry_run: bool,
    as_json: bool,
) -> None:
    """Delete a run's old and incomplete checkpoints.

    Without a --keep option, only incomplete ones are deleted. Pinned checkpoints and the newest
    whole one always stay, and so does a published version that a kept one is a patch on. It is safe
    to run while a job saves.

    \b
    Example:
      orchestrator prune /mnt/runs/demo --keep-last 1 --keep-best loss:min --dry-run
    """
    from orchestrator.formats.detect import run_at
    from orchestrator.formats.ours.annotations import delete_unless_pinned
    from orchestrator.formats.ours.rollback import rollback_check
    from orchestrator.formats.published.versions import Publication
    from orchestrator.storage import locate
    from orchestrator.tiers.retention import Retention, prunable

    doomed: list[Any]
    incomplete: list[Any]
    check = None
    if not (publication := Publication(locate(run))).exists():
        retention = Retention(keep_last, keep_best, keep_every)
        check = rollback_check((own := run_at(locate(run))).folder)
        expired, incomplete = prunable(own, retention)
        doomed = sorted([*expired, *incomplete])
    elif keep_best or keep_every:
        raise click.UsageError("published weights are pruned by --keep-last alone")
    else:
        doomed, incomplete = publication.prunable(keep_last)
        doomed += incomplete
    for attempt in [*doomed]:
        if not (dry_run or check):
            attempt.delete()
        elif check and not (dry_run or delete_unless_pinned(attempt, check)):
            doomed.remove(attempt)  # it was pinned just now
            continue
        if not as_json:
            kind = " (incomplete)" if attempt in incomplete else ""
            echo(f"{'would delete' if dry_run else 'deleted'} {attempt.folder}{kind}")
    if as_json:
        echo_json(
            [{"step": a.step, "path": str(a.folder), "debris": a in incomplete} for a in doomed]
        )
    elif not doomed:
        echo("nothing to delete")


def _show(listed: list[dict[str, Any]], run: str) -> None:
    """Number the lines if there are several, and say where each was forked."""
    forks = {entry["line"]: entry["forked_from"] for entry in listed}
    headings = ["LINE", "STEP", "CREATED", "RANKS", "SIZE", "METRICS", "PATH"]
    rows, first = [[entry["line"], *_row(entry)] for entry in listed], int(len(forks) == 1)
    echo_table(headings[first:], [row[first:] for row in rows])
    for line, fork in forks.items():
        if fork:
            step = "" if fork["step"] is None else f"step {fork['step']}, "
            which = f"line {line}" if len(forks) > 1 else "it"
            echo(f"{which} was forked from {step}{fork['path'].removeprefix(run)}")


def _row(entry: dict[str, Any]) -> list[object]:
    metrics = " ".join(
        f"{name}={value:.4g}" if isinstance(value, float) else f"{name}={value}"
        for name, value in entry["metrics"].items()
    )
    size = format_size(entry["bytes"])
    remarks = [] if entry["finite"] else ["not finite"]
    if not entry["current"]:
        remarks.append("abandoned" if entry["abandoned"] else "another line")
    if entry["pinned"]:
        remarks.append("pinned")
    if elsewhere := entry["files_elsewhere"]:
        remarks.append(f"{elsewhere} file(s) on other nodes")
    step = f"{entry['step']} ({', '.join(remarks)})" if remarks else entry["step"]
    return [step, entry["created"], entry["ranks"], size, metrics or "-", entry["path"]]
