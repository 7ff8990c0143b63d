"""What `list` shows of a folder that a job publishes to."""

from collections.abc import Sequence
from typing import Any

from orchestrator.cli.output import echo, echo_json, echo_table
from orchestrator.errors import DamageError
from orchestrator.formats.published.chain import Link
from orchestrator.formats.published.versions import Version
from orchestrator.util.units import format_size


def list_versions(versions: Sequence[Version], as_json: bool) -> None:
    listed: list[dict[str, Any]] = []
    damage = []
    for version in versions:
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
