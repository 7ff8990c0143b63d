"""The coordinator's part in a save: who writes which piece, and whether replicas agree."""

import json
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from math import prod
from typing import Any

from orchestrator.control.plan import Decision, Reports, Role, World
from orchestrator.errors import CheckpointError, format_ranks
from orchestrator.formats.ours.catalog import Catalog, Layout, parse_info
from orchestrator.formats.ours.shard import FileDigest
from orchestrator.save.reuse import ByteCounts
from orchestrator.tensors import dtypes
from orchestrator.tensors.info import BUFFER, MOMENT, ParameterCount, TensorInfo, count
from orchestrator.tensors.regions import Region, tiling_error

FINGERPRINT_BYTES = 8

PieceId = tuple[str, Region]
Holders = dict[Region, tuple[int, ...]]


@dataclass(frozen=True)
class Offer:
    """The pieces that one rank holds. Made to pickle small and compare fast, rank after rank."""

    infos: bytes
    regions: tuple[tuple[Region, ...], ...]

    @classmethod
    def of(cls, tensors: Sequence[tuple[TensorInfo, tuple[Region, ...]]]) -> "Offer":
        shared: dict[tuple[Region, ...], tuple[Region, ...]] = {}
        return cls(
            json.dumps([info for info, _ in tensors]).encode(),
            tuple(shared.setdefault(regions, regions) for _, regions in tensors),
        )


@dataclass(frozen=True)
class Assignment:
    replicated: frozenset[str]  # tensors of which some piece is on several ranks
    chosen: frozenset[PieceId]  # the pieces of those that this rank writes
    checks: dict[int, tuple[PieceId, ...]]  # pieces to fingerprint, by group of replicas
    catalog: bytes = b""  # for main ranks only
    parameters: ParameterCount = field(default=ParameterCount(0, 0))

    def includes(self, key: str, region: Region) -> bool:
        return key not in self.replicated or (key, region) in self.chosen


@dataclass(frozen=True)
class Written:
    shards: dict[str, FileDigest]
    fingerprints: dict[int, bytes]
    state_digests: dict[str, str]
    tally: ByteCounts


@dataclass
class _Remembered:
    offers: dict[int, Offer] = field(default_factory=dict)
    checks: list[tuple[tuple[int, ...], tuple[PieceId, ...]]] = field(default_factory=list)


def assign(reports: Reports, world: World, memory: dict[str, Any]) -> Decision:
    """Reports are (purpose, offer). With no new offer, ranks keep their last assignments."""
    remembered = memory["current"] = memory.setdefault(reports[0][0], _Remembered())
    offers = {rank: offer for rank, (_, offer) in reports.items() if offer}
    if not offers:
        return Decision()
    remembered.offers.update(offers)

    loads = [0] * world.size
    layouts: dict[Layout, int] = {}
    tensors: list[tuple[TensorInfo, int]] = []
    unreplicated: dict[int, int] = {}
    replicated: set[str] = set()
    chosen: list[list[PieceId]] = [[] for _ in loads]
    checks: dict[tuple[int, ...], list[PieceId]] = defaultdict(list)
    for info, holders, is_replicated in _holdings(remembered.offers):
        if not is_replicated:
            if id(holders) not in unreplicated:
                layout = tuple((ranks[0], region) for region, ranks in holders.items())
                unreplicated[id(holders)] = layouts.setdefault(layout, len(layouts))
            tensors.append((info, unreplicated[id(holders)]))
            continue
        replicated.add(info.key)
        writers = []
        for region, ranks in holders.items():
            # Buffers such as running means may differ by rank. As in DDP, the first rank's count.
            writer = ranks[0] if info.role == BUFFER else min(ranks, key=loads.__getitem__)
            loads[writer] += prod(region.size) * dtypes.size_of(info.dtype)
            chosen[writer].append((info.key, region))
            writers.append((writer, region))
            # Moments cannot differ for long while their parameters agree.
            if len(ranks) > 1 and info.role not in (BUFFER, MOMENT):
                checks[ranks].append((info.key, region))
        tensors.append((info, layouts.setdefault(tuple(writers), len(layouts))))

    remembered.checks = [(ranks, tuple(pieces)) for ranks, pieces in checks.items()]
    checks_of: list[dict[int, tuple[PieceId, ...]]] = [{} for _ in loads]
    for group, (ranks, pieces) in enumerate(remembered.checks):
        for rank in ranks:
            checks_of[rank][group] = pieces
    keys = frozenset(replicated)
    assignments = {
        rank: Assignment(keys, frozenset(chosen[rank]), checks_of[rank]) for rank in reports
    }
    catalog = Catalog(tensors, list(layouts)).encode()
    parameters = count((info.role, info.shape) for info, _ in tensors)
    for rank in world.ranks(Role.MAIN):
        assignments[rank] = replace(assignments[rank], catalog=catalog, parameters=parameters)
    return Decision(by_rank=assignments)


def _holdings(offers: dict[int, Offer]) -> list[tuple[TensorInfo, Holders, bool]]:
    """For each tensor: who holds each region, and whether any has replicas."""
    alike: dict[bytes, list[int]] = defaultdict(list)
    for rank in sorted(offers):
        alike[offers[rank].infos].append(rank)
    groups = list(alike.values())
    infos: dict[str, tuple[TensorInfo, int]] = {}
    columns: dict[str, list[tuple[int, Any]]] = defaultdict(list)
    for group, (text, ranks) in enumerate(alike.items()):
        regions = zip(*(offers[rank].regions for rank in ranks), strict=True)
        for info, column in zip(map(parse_info, json.loads(text)), regions, strict=True):
            known, rank = infos.setdefault(info.key, (info, ranks[0]))
            if info != known:
                raise CheckpointError(
                    f"ranks disagree about {info.key!r}: rank {rank} has {_sketch(known)}, "
                    f"but rank {ranks[0]} has {_sketch(info)}"
                )
            columns[info.key].append((group, column))

    seen: dict[Any, tuple[Holders, bool]] = {}  # most tensors are sharded like some other
    holdings = []
    for key, (info, _) in infos.items():
        pattern = (info.shape, tuple(columns[key]))
        if (known_pattern := seen.get(pattern)) is None:
            held = (
                pair for g, column in columns[key] for pair in zip(groups[g], column, strict=True)
            )
            known_pattern = seen[pattern] = _holders(info, held)
        holdings.append((info, *known_pattern))
    return holdings


def _holders(
    info: TensorInfo, held: Iterable[tuple[int, tuple[Region, ...]]]
) -> tuple[Holders, bool]:
    ranks_of: dict[Region, list[int]] = defaultdict(list)
    for rank, regions in held:
        for region in regions:
            ranks_of[region].append(rank)
    if fault := tiling_error(info.shape, list(ranks_of)):
        raise CheckpointError(f"the ranks' pieces of {info.key!r} are not whole: {fault}")
    holders = {region: tuple(sorted(ranks)) for region, ranks in ranks_of.items()}
    return holders, any(len(ranks) > 1 for ranks in holders.values())


def _sketch(info: TensorInfo) -> str:
    return f"a {info.role} {info.dtype} tensor of shape {list(info.shape)}"


def collect(reports: Reports, world: World, memory: dict[str, Any]) -> Decision:
    """Check that replicas agree, then tell the main ranks of the shards and the shared state."""
    for group, (ranks, pieces) in enumerate(memory["current"].checks):
        prints = {rank: reports[rank].fingerprints[group] for rank in ranks}
        if len(set(prints.values())) > 1:
            raise _disagreement(pieces, prints)
    shards: dict[str, FileDigest] = {}
    for rank in range(world.size):
        shards |= reports[rank].shards
    shared = [
        name
        for name, digest in reports[0].state_digests.items()
        if all(written.state_digests.get(name) == digest for written in reports.values())
    ]
    return Decision(by_rank=dict.fromkeys(world.ranks(Role.MAIN), (shards, shared)))


def _disagreement(pieces: Sequence[PieceId], prints: dict[int, bytes]) -> CheckpointError:
    first = min(prints)

    def dissenters(index: int) -> list[int]:
        part = slice(index * FINGERPRINT_BYTES, (index + 1) * FINGERPRINT_BYTES)
        return [rank for rank in prints if prints[rank][part] != prints[first][part]]

    index = next(filter(dissenters, range(len(pieces))))
    key, others = pieces[index][0], dissenters(index)
    return CheckpointError(
        f"{key!r} should be the same on every rank that holds it, but rank {first} differs from "
        f"{format_ranks(others)}. Keep replicas in step, or give each rank's own weights a name of "
        "their own or make them a DTensor."
    )
