"""What `list` and `prune` do with a folder that a job publishes to."""

from typing import Any

from orchestrator.cli.output import echo, echo_json, echo_table
from orchestrator.errors import DamageError
from orchestrator.formats.published.chain import Link
from orchestrator.formats.published.versions import Publication, Version, unneeded
from orchestrator.util.units import format_size


def list_versions(publication: Publication, as_json: bool) -> None:
    listed: list[dict[str, Any]] = []
    damage = []
    for version in publication.commits() or [publication.newest()]:
        try:
            link = Link.read(version.folder)
        except DamageError as error:
            damage += [error] * version.is_committed()  # or else it was pruned just now
            continue
        listed.append(
            {
                "step": version.step,
                "path": str(version.folder),
                "created": link.manifest.created,
                "ranks": len(link.manifest.nodes),
                "bytes": sum(link.stored.values()),
                "kind": "full" if version.is_full else "patch",
                "id": version.name,
                "parent": link.published.base,
            }
        )
    if as_json:
        echo_json(listed)
    else:
        rows = [
            [v["step"], v["created"], v["ranks"], v["kind"], format_size(v["bytes"]), v["path"]]
            for v in listed
        ]
        echo_table(["STEP", "CREATED", "RANKS", "KIND", "SIZE", "PATH"], rows)
    for fault in damage:
        echo(f"error: {fault}", error=True)
    if damage:
        raise SystemExit(1)


def prunable(
    publication: Publication, keep_last: int | None
) -> tuple[list[Version], list[Version]]:
    """Return the versions that no kept one builds on, and the incomplete ones."""
    versions, commits = publication.versions(), publication.commits()
    incomplete = [
        each for each in versions if commits and each < commits[-1] and not each.is_committed()
    ]
    expired = unneeded(commits, commits[-keep_last:][0]) if commits and keep_last else []
    return expired, incomplete
