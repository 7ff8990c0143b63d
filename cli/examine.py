"""Commands that look at a checkpoint of any format."""

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, TypeVar

import click

from orchestrator.cli.output import echo, echo_json, echo_table, echo_unchecked, json_option, table
from orchestrator.errors import CheckpointError, format_ranks
from orchestrator.util.units import format_seconds, format_size

if TYPE_CHECKING:
    from orchestrator.formats.source import Source

T = TypeVar("T")


def _read(address: str, read: Callable[["Source"], T]) -> T:
    from orchestrator.export.opening import open_resolved
    from orchestrator.formats.detect import read_newest
    from orchestrator.storage import locate

    return read_newest(locate(address), lambda path_chain: read(open_resolved(path_chain)))


@click.command()
@click.argument("src")
@click.option(
    "--timeline", is_flag=True, help="Draw how long each rank took for each step of the save."
)
@json_option
def inspect(src: str, timeline: bool, as_json: bool) -> None:
    """Show a checkpoint's format, step, ranks and tensors.

    \b
    Example:
      orchestrator inspect /mnt/runs/demo
    """
    from orchestrator.formats.source import usual_model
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
    tensors: list[dict[str, Any]] = [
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
    rows = [[t["name"], t["dtype"], t["shape"], format_size(t["bytes"])] for t in tensors]
    echo_table(["TENSOR", "DTYPE", "SHAPE", "SIZE"], rows)


def _show_timeline(source: "Source", as_json: bool) -> None:
    from orchestrator.formats.detect import is_ours
    from orchestrator.formats.ours.manifest import Manifest

    manifest = Manifest.read(source.folder) if is_ours(source.folder) else None
    if not manifest or not (spans := _spans_of(manifest)):
        raise CheckpointError(f"{source.folder} records no timeline; only our own saves do")
    if as_json:
        echo_json({"path": str(source.folder), "step": source.step, "timeline": spans})
        return
    echo(f"{source.folder}, from the call to the start of its commit")
    for line in _draw(spans, manifest.nodes):
        echo(line)
    for name, ranks in ({"the driver": [0]} | manifest.workers).items() if manifest.workers else ():
        echo(f"{name}: {format_ranks(ranks)}")


@click.command()
@click.argument("src")
@json_option
def verify(src: str, as_json: bool) -> None:
    """Read a checkpoint in full, and check it for damage.

    If SRC is a run, its newest checkpoint is read.

    \b
    Example:
      orchestrator verify /mnt/runs/demo
    """
    from orchestrator.export.completion import check_complete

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
    """Compare the weights of two checkpoints.

    A and B may be of different formats. The exit status is 1 if they differ.

    \b
    Example:
      orchestrator diff /mnt/runs/demo /mnt/models/demo
    """
    from orchestrator.export import comparing
    from orchestrator.formats.source import select as model_of

    def compare(first: "Source", second: "Source") -> comparing.Differences:
        found = comparing.compare(model_of(first, select), model_of(second, select))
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


if TYPE_CHECKING:
    from orchestrator.formats.ours.manifest import Manifest

_WIDTH = 40
_MOST_RANKS = 8


def _spans_of(manifest: "Manifest") -> list[dict[str, Any]]:
    """Return each step's span by rank, in seconds from the first call, up to `commit`."""
    return [
        {"step": name, "rank": rank, "start": start / 1000, "end": end / 1000}
        for name, (start, ends) in manifest.timeline.items()
        for rank, end in sorted(ends)
    ]


def _draw(spans: list[dict[str, Any]], nodes: list[str]) -> Iterator[str]:
    scale = _WIDTH / max(0.001, *(span["end"] for span in spans))
    rows = []
    for name in dict.fromkeys(span["step"] for span in spans):
        own = sorted((s for s in spans if s["step"] == name), key=lambda span: -span["end"])
        for span in sorted(own[:_MOST_RANKS], key=lambda span: span["rank"]):
            first, last = (max(0, min(int(span[k] * scale), _WIDTH - 1)) for k in ("start", "end"))
            bar = (" " * first + "#" * (last - first + 1)).ljust(_WIDTH)
            took = format_seconds(span["end"] - span["start"])
            is_last = len(own) > 1 and span is own[0] and span["end"] > own[1]["end"]
            node = nodes[span["rank"]] if 0 <= span["rank"] < len(nodes) else "?"
            rows.append([name, span["rank"], f"|{bar}|", took, f"last, on {node}" * is_last])
        if len(own) > _MOST_RANKS:
            rows.append([name, "", f"and {len(own) - _MOST_RANKS} faster ranks", "", ""])
    total = format_seconds(_WIDTH / scale)
    yield from table(["STEP", "RANK", "0".ljust(_WIDTH + 2 - len(total)) + total, "TOOK", ""], rows)
