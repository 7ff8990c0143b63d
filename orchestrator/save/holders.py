"""The pieces that each rank holds, and from that, who holds each region of each tensor.

Ranks times tensors may be tens of millions, so that product is only ever handled by NumPy.
"""

import json
import zlib
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import count
from typing import NamedTuple

import numpy as np

from orchestrator.control.world import World
from orchestrator.errors import DECLARE, CheckpointError
from orchestrator.formats.ours.catalog import parse_info
from orchestrator.tensors.dtypes import Array
from orchestrator.tensors.info import WEIGHT_ROLES, TensorInfo
from orchestrator.tensors.regions import Region, tiling_error

Regions = tuple[Region, ...]
Held = Sequence[tuple[TensorInfo, Regions]]

PieceId = tuple[str, Region]


@dataclass(frozen=True)
class RankPieces:
    """The pieces that one rank holds."""

    infos: bytes  # compressed, a line of JSON each
    cuts: tuple[Regions, ...]  # the different ones
    cut_of: bytes  # for each tensor, the index of its cut

    @classmethod
    def of(cls, tensors: Held) -> "RankPieces":
        cuts: dict[Regions, int] = defaultdict(count().__next__)
        cut_of = np.array([cuts[regions] for _, regions in tensors], np.uint32)
        lines = "".join(f"{json.dumps(info)}\n" for info, _ in tensors)
        return cls(zlib.compress(lines.encode(), 1), tuple(cuts), cut_of.tobytes())


@dataclass(frozen=True, eq=False)
class Holders:
    """Tensors that are sharded alike share one."""

    by_region: dict[Region, tuple[int, ...]]
    ranks: list[int]  # all that have the tensor, even with no piece of it
    has_replicas: bool


class _RankTensors(NamedTuple):
    """Of one rank. Each array has an entry for each of its tensors."""

    rank: int
    tensors: Array  # their numbers
    cut_of: Array
    cuts: tuple[Regions, ...]


def find_holders(by_rank: Mapping[int, RankPieces]) -> list[tuple[TensorInfo, Holders]]:
    infos, listings = _number(by_rank)
    # Each rank adds a random number for each of its cuts, so equal sums mean equal sharding.
    sums, random = np.zeros(len(infos), np.uint64), np.random.default_rng(0).bit_generator
    for own in listings:
        sums[own.tensors] += random.random_raw(len(own.cuts))[own.cut_of]
    firsts: dict[object, int] = {}
    kinds = zip((info.shape for info in infos), sums.tolist(), strict=True)
    like = [firsts.setdefault(kind, number) for number, kind in enumerate(kinds)]

    is_first = np.array(like) == np.arange(len(like))
    held: dict[int, list[tuple[int, Regions]]] = defaultdict(list)
    for own in listings:
        wanted = is_first[own.tensors]
        for number, cut in zip(
            own.tensors[wanted].tolist(), own.cut_of[wanted].tolist(), strict=True
        ):
            held[number].append((own.rank, own.cuts[cut]))
    holders = {number: _holders(infos[number], held[number]) for number in firsts.values()}
    return [(info, holders[first]) for info, first in zip(infos, like, strict=True)]


def find_staged(held: Iterable[tuple[TensorInfo, Holders]], world: World) -> frozenset[str]:
    """Name the models of which some rank of their group lacks a layer."""
    weights = {(info.component, len(by.ranks)) for info, by in held if info.role in WEIGHT_ROLES}
    return frozenset(model for model, ranks in weights if ranks < len(world.ranks_for(model)))


def _number(by_rank: Mapping[int, RankPieces]) -> tuple[list[TensorInfo], list[_RankTensors]]:
    """Each line is parsed once, however many ranks have sent it."""
    numbers = _Numbers()
    by_text: dict[bytes, Array] = {}
    listings = []
    for rank, pieces in sorted(by_rank.items()):
        if pieces.infos not in by_text:
            lines, numbers.rank = zlib.decompress(pieces.infos).split(b"\n")[:-1], rank
            by_text[pieces.infos] = np.fromiter(
                map(numbers.__getitem__, lines), np.intp, len(lines)
            )
        cut_of = np.frombuffer(pieces.cut_of, np.uint32)
        listings.append(_RankTensors(rank, by_text[pieces.infos], cut_of, pieces.cuts))
    return numbers.infos, listings


class _Numbers(dict[bytes, int]):
    """Of the tensors, by their lines."""

    def __init__(self) -> None:
        self.rank = 0  # whose lines these are
        self.infos: list[TensorInfo] = []
        self._firsts: dict[str, tuple[int, int]] = {}  # by key: its number, and who had it first

    def __missing__(self, line: bytes) -> int:
        info = parse_info(json.loads(line.decode()))
        number, first = self._firsts.setdefault(info.key, (len(self.infos), self.rank))
        if number == len(self.infos):
            self.infos.append(info)
        else:
            self.infos[number] = _reconcile(self.infos[number], first, info, self.rank)
        self[line] = number
        return number


def _reconcile(first: TensorInfo, rank: int, second: TensorInfo, other: int) -> TensorInfo:
    """One stage may know a weight by more names than another."""
    if first._replace(aliases=()) != second._replace(aliases=()):
        raise CheckpointError(
            f"ranks disagree about {first.key!r}: rank {rank} has {_describe(first)}, "
            f"but rank {other} has {_describe(second)}. {DECLARE}"
        )
    return first._replace(aliases=(*dict.fromkeys(first.aliases + second.aliases),))


def _holders(info: TensorInfo, held: list[tuple[int, Regions]]) -> Holders:
    ranks_of: dict[Region, list[int]] = defaultdict(list)
    for rank, regions in held:
        for region in regions:
            ranks_of[region].append(rank)
    if fault := tiling_error(info.shape, list(ranks_of)):
        raise CheckpointError(f"the ranks' pieces of {info.key!r} are not whole: {fault}")
    by_region = {region: tuple(ranks) for region, ranks in ranks_of.items()}
    has_replicas = any(len(ranks) > 1 for ranks in by_region.values())
    return Holders(by_region, [rank for rank, _ in held], has_replicas)


def _describe(info: TensorInfo) -> str:
    return f"a {info.role} {info.dtype} tensor of shape {list(info.shape)}"
