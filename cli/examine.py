"""Commands that look at a checkpoint of any format."""

from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar

import click

from orchestrator.cli.output import echo, echo_json, echo_table, echo_unchecked, json_option
from orchestrator.cli.timeline import draw, spans_of
from orchestrator.errors import CheckpointError
from orchestrator.util.units import format_size

if TYPE_CHECKING:
    from orchestrator.formats.source import Source

T = TypeVar("T")


def _read(address: str, read: Callable[["Source"], T]) -> T:
    from orchestrator.formats.detect import open_resolved, read_newest
    from orchestrator.storage import locate

    return read_newest(locate(address), lambda path_chain: read(open_resolved(path_chain)))


@click.command()
@click.argument("src")
@click.option("--timeline", is_flag=True, help="Draw how long each rank took over each DAG step.")
@json_option
def inspect(src: str, timeline: bool, as_json: bool) -> None:
    """Show the format, step, ranks, parameter count and tensors of SRC.

    \b
    Example:
      orchestrator inspect /mnt/runs/demo
    """
    from orchestrator.export.selection import usual_model
    from orchestrator.tensors.dtypes import torch_name
    from orchestrator.tensors.pieces import byte_size

    if timeline:
        _read(src, lambda source: _show_timeline(source, as_json))
        return
    source = _read(src, lambda source: source)
    usual = usual_model(source)
    models = {name: model.parameters for name, model in source.models.items()}
    facts = {
        "path": str(source.place),
        "format": source.format,
        "step": source.step,
        "ranks": source.ranks,
        "parameters": usual.parameters if usual else sum(models.values()),
    }
    tensors = [
        {"name": name, "dtype": torch_name(t.dtype), "shape": list(t.shape), "bytes": byte_size(t)}
        for name, t in source.tensors.items()
    ]
    if as_json:
        echo_json(facts | {"models": models, "tensors": tensors, "unchecked": source.unchecked()})
        return
    for name, value in facts.items():
        shown = "unknown" if value is None else f"{value:,}" if name == "parameters" else value
        echo(f"{name + ':':12}{shown}")
    if len(models) > 1:
        echo(f"{'models:':12}" + ", ".join(f"{name} ({count:,})" for name, count in models.items()))
    echo("")
    rows = [
        [name, torch_name(t.dtype), list(t.shape), format_size(byte_size(t))]
        for name, t in source.tensors.items()
    ]
    echo_table(["TENSOR", "DTYPE", "SHAPE", "SIZE"], rows)


def _show_timeline(source: "Source", as_json: bool) -> None:
    from orchestrator.formats.detect import is_ours
    from orchestrator.formats.ours.manifest import Manifest

    manifest = Manifest.read(source.folder) if is_ours(source.folder) else None
    if not manifest or not (spans := spans_of(manifest)):
        raise CheckpointError(f"{source.folder} records no timeline; only our own saves do")
    if as_json:
        echo_json({"path": str(source.folder), "step": source.step, "timeline": spans})
        return
    echo(f"{source.folder}, from the call to the start of its commit")
    for line in draw(spans, manifest.nodes):
        echo(line)


@click.command()
@click.argument("src")
@json_option
def verify(src: str, as_json: bool) -> None:
    """Read all of SRC, and check all that its format allows. Of a run, the newest checkpoint.

    \b
    Example:
      orchestrator verify /mnt/runs/demo
    """
    from orchestrator.export.asking import check_complete

    def read(source: "Source") -> "tuple[Source, int]":
        check_complete(source)
        return source, source.verify()

    try:
        source, size = _read(src, read)
    except (CheckpointError, OSError) as error:
        if as_json:
            echo_json({"ok": False, "error": str(error)})
        raise
    unchecked = source.unchecked()
    if as_json:
        counts = {"tensors": len(source.tensors), "bytes": size}
        echo_json({"ok": True, "path": str(source.folder), **counts, "unchecked": unchecked})
    else:
        verdict = "shows no damage, but is partly unchecked" if unchecked else "is whole"
        echo(f"{source.folder} {verdict}: {len(source.tensors)} tensors, {format_size(size)}")
        for note in source.notes:
            echo(f"note: {note}", error=True)
        echo_unchecked(unchecked)


@click.command()
@click.argument("a")
@click.argument("b")
@click.option(
    "--select", metavar="PREFIX", help="Compare this model, or the tensors under this name."
)
@json_option
def diff(a: str, b: str, select: str | None, as_json: bool) -> None:
    """Compare the models in A and B, which may differ in format. Exits with 1 if they differ.

    \b
    Example:
      orchestrator diff /mnt/runs/demo /mnt/models/demo
    """
    from orchestrator.export import comparing, selection

    def compare(first: "Source", second: "Source") -> comparing.Differences:
        found = comparing.compare(selection.select(first, select), selection.select(second, select))
        first.verify_reads()
        second.verify_reads()
        return found

    found = _read(a, lambda first: _read(b, lambda second: compare(first, second)))
    largest = max(found.values.values(), default=0.0)
    if as_json:
        echo_json({"equal": not found, "largest_difference": largest, **vars(found)})
    elif found:
        rows = [[name, "only in A"] for name in found.only_in_a]
        rows += [[name, "only in B"] for name in found.only_in_b]
        rows += [[name, f"shape {list(x)} and {list(y)}"] for name, (x, y) in found.shapes.items()]
        rows += [[name, f"dtype {x} and {y}"] for name, (x, y) in found.dtypes.items()]
        rows += [[name, f"values, by up to {gap:.6g}"] for name, gap in found.values.items()]
        echo_table(["TENSOR", "DIFFERENCE"], rows)
        count = len({row[0] for row in rows})
        echo(f"{count} tensors differ; the largest difference is {largest:.6g}")
    else:
        echo(f"all {found.compared} tensors are equal")
    if found:
        raise SystemExit(1)
