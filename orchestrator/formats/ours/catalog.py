"""The catalog of a checkpoint: every tensor, and which rank wrote which region of it."""

import json
import re
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from orchestrator.formats import limits
from orchestrator.tensors import dtypes
from orchestrator.tensors.info import (
    BUFFER,
    FROZEN,
    MOMENT,
    NUMBER,
    ROLES,
    SHARDED,
    STATISTIC,
    TRAINABLE,
    TensorInfo,
)
from orchestrator.tensors.regions import Box, Region, Shape, Span

CATALOG = "tensors.json"

# Roles change at different rates and are read apart, so each kind has a file of its own.
FILE_KINDS = {
    TRAINABLE: "model",
    BUFFER: "model",
    FROZEN: "frozen",
    MOMENT: "optimizer",
    STATISTIC: "optimizer",
    NUMBER: "optimizer",
    SHARDED: "sharded",
}


Layout = tuple[tuple[int, Region], ...]  # each region, after the rank that wrote it


@dataclass(frozen=True)
class Catalog:
    tensors: list[tuple[TensorInfo, int]]  # each with the index of its layout
    layouts: list[Layout]  # shared, so that the size grows with ranks plus tensors

    def encode(self) -> bytes:
        document = {
            "tensors": [_row(info, layout) for info, layout in self.tensors],
            "layouts": [[[rank, *region] for rank, region in layout] for layout in self.layouts],
        }
        return json.dumps(document, separators=(",", ":")).encode()

    @classmethod
    def decode(cls, text: bytes) -> "Catalog":
        document = limits.parse_json(text)
        limits.check_count(len(document["tensors"]))
        return cls(
            [_parse_row(*row) for row in document["tensors"]],
            [tuple((row[0], _region(*row[1:])) for row in rows) for rows in document["layouts"]],
        )


def _row(info: TensorInfo, layout: int) -> list[Any]:
    *fields, is_derived = info
    return [*fields, layout, *([{"derived": True}] if is_derived else [])]


def _parse_row(*row: Any) -> tuple[TensorInfo, int]:
    fields, layout, traits = row[:7], row[7], dict(*row[8:])
    is_derived = bool(traits.pop("derived", False))
    if traits:  # each says how to read the tensor, so none may be passed over
        raise ValueError(f"{fields[0]!r} has unknown traits: {sorted(traits)}")
    return parse_info([*fields, is_derived]), layout


def parse_info(row: list[Any]) -> TensorInfo:
    key, role, dtype, shape, live_dtype, aliases, in_adapter, is_derived = row
    dtypes.size_of(dtype), dtypes.size_of(live_dtype), ROLES.index(role)  # each must be known
    for name in (key, *aliases, *in_adapter):
        if not isinstance(name, str):
            raise TypeError("a tensor's name is not text")
    shape, aliases, in_adapter = limits.shape(shape), tuple(aliases), tuple(in_adapter)
    return TensorInfo(key, role, dtype, shape, live_dtype, aliases, in_adapter, is_derived)


def _region(first: Any, second: Any) -> Region:
    if isinstance(first, list):
        return Box(limits.integers(first), limits.integers(second))
    return Span(*limits.integers((first, second)))


@lru_cache(maxsize=1024, typed=True)
def shard_name(rank: int, kind: str) -> str:
    return f"rank-{rank:05}-{kind}.safetensors"


def writer_of(shard: str) -> int | None:
    match = re.match(r"rank-([0-9]+)-", shard)
    return int(match[1]) if match else None


def slot_name(key: str, region: Region, shape: Shape) -> str:
    """Return a piece's name in its shard: `key`, `key@128` for a span or `key@0,64` for a box."""
    if isinstance(region, Box) and region.size == shape and not any(region.start):
        return key
    return f"{key}@{region.start if isinstance(region, Span) else ','.join(map(str, region.start))}"
