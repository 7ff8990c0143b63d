"""Printing. Names come from checkpoints, so none may act on the terminal."""

import json
import math
from collections.abc import Callable, Sequence
from typing import Any

import click

from orchestrator.errors import CheckpointError, printable


def echo(text: object, *, error: bool = False) -> None:
    click.echo(printable(text), err=error)


def echo_unchecked(faults: Sequence[str]) -> None:
    if faults:
        echo(
            f"note: this format records too little, so we could not check: {'; '.join(faults)}",
            error=True,
        )


def echo_json(document: Any, indent: int | None = 2) -> None:
    click.echo(json.dumps(_finite(document), indent=indent, allow_nan=False))


def echo_table(headings: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    click.echo("\n".join(table(headings, rows)))


def table(headings: Sequence[str], rows: Sequence[Sequence[object]]) -> list[str]:
    cells = [list(headings), *([printable(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]


def _finite(value: Any) -> Any:
    """Replace NaN and infinity, which JSON lacks, with text."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def parsed(parse: Callable[[str], Any]) -> Callable[..., Any]:
    """Make an option's callback, which reports a refusal as wrong usage."""

    def callback(context: click.Context, parameter: click.Parameter, value: str | None) -> Any:
        try:
            return None if value is None else parse(value)
        except CheckpointError as error:
            raise click.BadParameter(str(error)) from None

    return callback


json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
