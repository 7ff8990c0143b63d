"""Who writes which piece. Ranks offer what they hold, and the coordinator deals out replicas."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from math import prod
from typing import Any, NamedTuple, TypeVar

from orchestrator.control.dag import Decision, DecisionContext
from orchestrator.control.world import MAIN
from orchestrator.errors import DECLARE, CheckpointError
from orchestrator.formats.ours.catalog import Catalog, Layout, parse_info
from orchestrator.save.replicas import Digests, PieceId, any_differ
from orchestrator.tensors import dtypes
from orchestrator.tensors.info import BUFFER, WEIGHT_ROLES, ParameterCount, TensorInfo, count
from orchestrator.tensors.regions import Region, tiling_error

T = TypeVar("T")

SAVE, SNAPSHOT, EXPORT = "save", "snapshot", "export"  # what an offer may be for

Held = Sequence[tuple[TensorInfo, tuple[Region, ...]]]
Holders = dict[Region, tuple[int, ...]]


@dataclass(frozen=True)
class Offer:
    """The pieces that one rank holds. Made to pickle small and compare fast, rank after rank."""

    infos: bytes
    regions: tuple[tuple[Region, ...], ...]

    @classmethod
    def of(cls, tensors: Held) -> "Offer":
        shared: dict[tuple[Region, ...], tuple[Region, ...]] = {}
        return cls(
            json.dumps([info for info, _ in tensors]).encode(),
            tuple(shared.setdefault(regions, regions) for _, regions in tensors),
        )


class Offering(NamedTuple):
    purpose: str
    offer: Offer | None  # None if it is as it was
    digests: Digests


@dataclass(frozen=True)
class Assignment:
    replicated: frozenset[str]  # tensors of which some piece is on several ranks
    chosen: frozenset[PieceId]  # the pieces of those that this rank writes
    checks: dict[int, tuple[PieceId, ...]]  # pieces to fingerprint, by group of replicas
    has_stages: bool = False  # whether some rank lacks a layer altogether
    is_per_rank: bool = False  # whether each rank writes its own of what may differ by rank
    catalog: bytes = b""  # for main ranks only
    parameters: ParameterCount = field(default=ParameterCount(0, 0))

    def select(self, key: str, pieces: list[tuple[Region, T]]) -> list[tuple[Region, T]]:
        """Those of this rank's pieces of a tensor that it is to write."""
        if key not in self.replicated:
            return pieces
        return [piece for piece in pieces if (key, piece[0]) in self.chosen]


class Offers:
    """A rank's side. While its pieces stay as they are, neither they nor the answer are sent."""

    def __init__(self, purpose: str) -> None:
        self.purpose = purpose
        self._held: Held | None = None
        self._assignment: Assignment | None = None
        self._is_answered = False  # after a failure in between, the offer is made anew

    def make(self, held: Held) -> tuple[Offer | None, Assignment | None]:
        """A new offer, or else the answer to the same one the last time."""
        is_known = self._is_answered and held == self._held
        self._held, self._is_answered = held, False
        return (None, self._assignment) if is_known else (Offer.of(held), None)

    def accept(self, answer: Assignment | None) -> Assignment:
        """It may be called again with the same answer: each step that needs one does."""
        self._assignment, self._is_answered = answer or self._assignment, True
        if self._assignment is None:
            raise CheckpointError("the coordinator has assigned nothing to this rank")
        return self._assignment


@dataclass
class _Remembered:
    offers: dict[int, Offer] = field(default_factory=dict)
    checks: list[tuple[tuple[int, ...], tuple[PieceId, ...]]] = field(default_factory=list)
    may_differ: set[str] = field(default_factory=set)  # the keys among those of such tensors
    have_differed: bool = False
    is_per_rank: bool = False  # as last assigned
    sizes: list[int] = field(default_factory=list)  # the bytes that each rank was given


class Assignments:
    """The coordinator's side."""

    def __init__(self) -> None:
        self.by_purpose: dict[str, _Remembered] = defaultdict(_Remembered)


def assign(
    reports: Mapping[int, Offering], context: DecisionContext
) -> Decision[Assignment | None]:
    """With no new offer from any rank, all keep their last assignments."""
    world = context.world
    remembered = context.memory(Assignments).by_purpose[reports[0].purpose]
    offers = {rank: report.offer for rank, report in reports.items() if report.offer}
    remembered.have_differed |= any_differ(report.digests for report in reports.values())
    if not offers and remembered.is_per_rank == remembered.have_differed:
        return Decision()
    remembered.offers.update(offers)
    remembered.is_per_rank = is_per_rank = remembered.have_differed
    holdings, has_stages = _holdings(remembered.offers)

    loads = [0] * world.size
    layouts: dict[Layout, int] = {}
    tensors: list[tuple[TensorInfo, int]] = []
    unreplicated: dict[int, int] = {}
    replicated: set[str] = set()
    chosen: list[list[PieceId]] = [[] for _ in loads]
    checks: dict[tuple[int, ...], list[PieceId]] = defaultdict(list)
    for info, holders, is_replicated in holdings:
        if not is_replicated:
            if id(holders) not in unreplicated:
                layout = tuple((ranks[0], region) for region, ranks in holders.items())
                unreplicated[id(holders)] = layouts.setdefault(layout, len(layouts))
            tensors.append((info, unreplicated[id(holders)]))
            continue
        replicated.add(info.key)
        writers, is_by_all = [], is_per_rank and info.may_differ_by_rank
        if info.may_differ_by_rank:
            remembered.may_differ.add(info.key)
        for region, ranks in holders.items():
            # Buffers such as running means may differ by rank. As in DDP, the first rank's count.
            is_first = is_by_all or info.role == BUFFER
            writer = ranks[0] if is_first else min(ranks, key=loads.__getitem__)
            loads[writer] += prod(region.size) * dtypes.size_of(info.dtype)
            for rank in ranks if is_by_all else [writer]:
                chosen[rank].append((info.key, region))
            writers.append((writer, region))
            if len(ranks) > 1 and (info.role != BUFFER or info.is_derived):
                checks[ranks].append((info.key, region))
        tensors.append((info, layouts.setdefault(tuple(writers), len(layouts))))

    remembered.checks = [(ranks, tuple(pieces)) for ranks, pieces in checks.items()]
    checks_of: list[dict[int, tuple[PieceId, ...]]] = [{} for _ in loads]
    for group, (ranks, pieces) in enumerate(remembered.checks):
        for rank in ranks:
            checks_of[rank][group] = pieces
    keys = frozenset(replicated)
    assignments = {
        rank: Assignment(keys, frozenset(chosen[rank]), checks_of[rank], has_stages, is_per_rank)
        for rank in reports
    }
    remembered.sizes = _sizes(tensors, list(layouts), world.size, is_per_rank)
    catalog = Catalog(tensors, list(layouts)).encode()
    parameters = count((info.role, info.shape) for info, _ in tensors)
    for rank in world.ranks(MAIN):
        assignments[rank] = replace(assignments[rank], catalog=catalog, parameters=parameters)
    return Decision(by_rank=assignments)


def _sizes(
    tensors: list[tuple[TensorInfo, int]], layouts: list[Layout], ranks: int, is_per_rank: bool
) -> list[int]:
    """Where ranks store their own replicas, each is taken to have as many as the first."""
    element_bytes = Counter[tuple[int, bool]]()
    for info, layout in tensors:
        is_by_all = is_per_rank and info.may_differ_by_rank
        element_bytes[layout, is_by_all] += 0 if info.in_adapter else dtypes.size_of(info.dtype)
    sizes, replicas = [0] * ranks, [0] * ranks
    for (layout, is_by_all), each in element_bytes.items():
        for rank, region in layouts[layout]:
            (replicas if is_by_all else sizes)[rank] += each * prod(region.size)
    return [size + replicas[0] for size in sizes]


def _holdings(offers: dict[int, Offer]) -> tuple[list[tuple[TensorInfo, Holders, bool]], bool]:
    """For each tensor: who holds each region, and whether any has replicas. Then `has_stages`."""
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
                infos[info.key] = (_reconcile(known, rank, info, ranks[0]), rank)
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
    weights = (key for key, (info, _) in infos.items() if info.role in WEIGHT_ROLES)
    return holdings, any(len(columns[key]) < len(groups) for key in weights)


def _reconcile(first: TensorInfo, rank: int, second: TensorInfo, other: int) -> TensorInfo:
    """One stage may know a weight by more names than another."""
    if first._replace(aliases=()) != second._replace(aliases=()):
        raise CheckpointError(
            f"ranks disagree about {first.key!r}: rank {rank} has {_sketch(first)}, "
            f"but rank {other} has {_sketch(second)}. {DECLARE}"
        )
    return first._replace(aliases=(*dict.fromkeys(first.aliases + second.aliases),))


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
