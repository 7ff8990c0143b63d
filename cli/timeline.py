"""Draws the DAG steps of a past save, rank by rank."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from orchestrator.cli.output import table
from orchestrator.util.units import format_seconds

if TYPE_CHECKING:
    from orchestrator.formats.ours.manifest import Manifest

_WIDTH = 40
_MOST_RANKS = 8


def spans_of(manifest: "Manifest") -> list[dict[str, Any]]:
    """Seconds count from the first rank's call. The manifest cannot know when `commit` ended."""
    return [
        {"step": name, "rank": rank, "start": start / 1000, "end": end / 1000}
        for name, (start, ends) in manifest.timeline.items()
        for rank, end in sorted(ends)
    ]


def draw(spans: list[dict[str, Any]], nodes: list[str]) -> Iterator[str]:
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
