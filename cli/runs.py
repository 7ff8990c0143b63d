"""Commands on a whole run."""

from typing import Any

import click

from orchestrator.cli.output import json_option, say, say_json, say_table
from orchestrator.errors import DamageError
from orchestrator.sizes import format_size


@click.command("list")
@click.argument("run")
@json_option
def list_run(run: str, as_json: bool) -> None:
    """List the committed checkpoints of RUN, oldest first.

    \b
    Example:
      orchestrator list /mnt/runs/demo --json
    """
    from orchestrator.formats.detect import checkpoints_of
    from orchestrator.formats.manifest import Manifest
    from orchestrator.storage import locate

    listed: list[dict[str, Any]] = []
    damage = []
    for folder in checkpoints_of(locate(run)):
        try:
            manifest = Manifest.read(folder)
        except FileNotFoundError:
            continue  # pruned just now
        except DamageError as error:
            damage.append(error)
            continue
        listed.append(
            {
                "step": manifest.step,
                "path": str(folder),
                "created": manifest.created,
                "ranks": len(manifest.nodes),
                "bytes": manifest.size,
                "parameters": manifest.parameters._asdict(),
                "metrics": manifest.metrics,
            }
        )
    if as_json:
        say_json(listed)
    elif listed:
        say_table(["STEP", "CREATED", "RANKS", "SIZE", "METRICS", "PATH"], list(map(_row, listed)))
    for fault in damage:
        say(f"error: {fault}", error=True)
    if damage:
        raise SystemExit(1)


def _row(entry: dict[str, Any]) -> list[object]:
    metrics = " ".join(
        f"{name}={value:.4g}" if isinstance(value, float) else f"{name}={value}"
        for name, value in entry["metrics"].items()
    )
    size = format_size(entry["bytes"])
    return [entry["step"], entry["created"], entry["ranks"], size, metrics or "-", entry["path"]]
