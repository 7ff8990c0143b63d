"""Who writes which piece. Ranks say what they hold, and the coordinator deals out replicas."""

import itertools
import pickle
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from math import prod
from typing import Any, NamedTuple, TypeVar

from orchestrator.control.dag import Decision, DecisionContext
from orchestrator.control.models import check_models
from orchestrator.control.world import MAIN
from orchestrator.errors import CheckpointError
from orchestrator.formats.ours.catalog import Catalog, Layout
from orchestrator.save.distances import Distances, Sketches
from orchestrator.save.holders import (
    Held,
    Holders,
    PieceId,
    RankPieces,
    find_holders,
    find_staged,
)
from orchestrator.tensors import dtypes
from orchestrator.tensors.info import BUFFER, ParameterCount, TensorInfo, count
from orchestrator.tensors.regions import Region

T = TypeVar("T")

# What a local plan may be for.
PURPOSES = SAVE, SNAPSHOT, EXPORT, PUBLISH = "save", "snapshot", "export", "publish"


class StateSample(NamedTuple):
    """What a rank says of replicas that may differ, as optimizer state does under local SGD.

    Each key is a digest of which pieces are meant. Once two ranks differ under the same key, all
    ranks store their own replicas.
    """

    digests: Mapping[str, str] = {}
    sketches: Mapping[str, Sketches] = {}


class Holdings(NamedTuple):
    purpose: str
    pieces: RankPieces | None  # None if they are as they were
    sample: StateSample
    models: tuple[str, ...] = ()


@dataclass(frozen=True)
class Assignment:
    replicated_keys: list[list[str]]  # of the tensors of which some piece is on several ranks
    chosen: frozenset[PieceId]  # the pieces of those that this rank writes
    checks: dict[int, list[PieceId]]  # pieces to fingerprint, by group of replicas
    staged: frozenset[str] = frozenset()  # the models of which some rank lacks a layer altogether
    is_per_rank: bool = False  # whether each rank writes its own of what may differ by rank
    catalog: bytes = b""  # for main ranks only
    parameters: ParameterCount = field(default=ParameterCount(0, 0))

    @cached_property
    def replicated(self) -> set[str]:
        return set[str]().union(*self.replicated_keys)

    @cached_property
    def checked(self) -> set[PieceId]:
        return set[PieceId]().union(*self.checks.values())

    def select(self, key: str, pieces: list[tuple[Region, T]]) -> list[tuple[Region, T]]:
        """Those of this rank's pieces of a tensor that it is to write."""
        if key not in self.replicated:
            return pieces
        return [piece for piece in pieces if (key, piece[0]) in self.chosen]


class PlanCache:
    """While a rank's pieces stay as they are, neither they nor the answer are sent."""

    def __init__(self) -> None:
        self._held: Held | None = None
        self._assignment: Assignment | None = None
        self._is_answered = False  # after a failure in between, the pieces are sent anew

    def make(self, held: Held) -> tuple[RankPieces | None, Assignment | None]:
        """The pieces if they have changed, or else the last answer to them."""
        is_known = self._is_answered and held == self._held
        self._is_answered = False
        if is_known:
            return None, self._assignment
        self._held = held
        return RankPieces.of(held), None

    def accept(self, answer: Assignment | None) -> Assignment:
        """It may be called again with the same answer: each step that needs one does."""
        self._assignment, self._is_answered = answer or self._assignment, True
        if self._assignment is None:
            raise CheckpointError("the coordinator has assigned nothing to this rank")
        return self._assignment


class ReplicaGroup(NamedTuple):
    """The pieces that some ranks all hold, and have to agree on."""

    ranks: tuple[int, ...]
    infos: list[TensorInfo]  # of each piece
    splits_model: bool  # whether their other pieces differ, as under tensor parallelism


@dataclass
class Assigned:
    """What the coordinator remembers of one kind of call."""

    pieces: dict[int, RankPieces] = field(default_factory=dict)
    checks: list[ReplicaGroup] = field(default_factory=list)
    have_differed: bool = False
    is_per_rank: bool = False  # as last assigned
    sizes: list[int] = field(default_factory=list)  # the bytes that each rank was given


class Assignments:
    """What the coordinator remembers of the ranks' pieces."""

    def __init__(self) -> None:
        self.by_purpose: dict[str, Assigned] = defaultdict(Assigned)


def assign(
    reports: Mapping[int, Holdings], context: DecisionContext
) -> Decision[Assignment | None]:
    """If no rank's pieces have changed, all keep their last assignments."""
    world = context.world
    check_models({rank: report.models for rank, report in reports.items()}, world)
    remembered = context.memory(Assignments).by_purpose[reports[0].purpose]
    changed = {rank: report.pieces for rank, report in reports.items() if report.pieces}
    remembered.pieces.update(changed)
    samples = {rank: report.sample for rank, report in reports.items()}
    remembered.have_differed |= _any_differ(samples, remembered.pieces)
    if not changed and remembered.is_per_rank == remembered.have_differed:
        return Decision()
    remembered.is_per_rank = is_per_rank = remembered.have_differed
    held, deal = find_holders(remembered.pieces), _Deal(world.size, is_per_rank)
    tensors = [(info, deal.layout_of(info, holders)) for info, holders in held]
    layouts = list(deal.layouts)
    infos = {info.key: info for info, _ in held}
    remembered.checks = [
        ReplicaGroup(
            ranks, [infos[key] for key, _ in pieces], _splits_model(ranks, remembered.pieces)
        )
        for ranks, pieces in deal.checks.items()
    ]
    assignments = deal.assignments(find_staged(held, world))
    remembered.sizes = _sizes(tensors, layouts, world.size, is_per_rank)
    catalog = Catalog(tensors, layouts).encode()
    parameters = count((info.role, info.shape) for info, _ in tensors)
    for rank in world.ranks(MAIN):
        assignments[rank] = replace(assignments[rank], catalog=catalog, parameters=parameters)
    return Decision(by_rank=assignments)


def _any_differ(samples: Mapping[int, StateSample], pieces: Mapping[int, RankPieces]) -> bool:
    digests = {item for sample in samples.values() for item in sample.digests.items()}
    if len(digests) > len(dict(digests)):
        return True
    by_key: dict[str, dict[int, Sketches]] = defaultdict(dict)
    for rank, sample in samples.items():
        for key, sketches in sample.sketches.items():
            by_key[key][rank] = sketches
    # At half the tolerance, so that the check after the snapshot finds nothing new.
    return any(
        Distances([*by_rank.values()], _splits_model([*by_rank], pieces)).differ_as_state(0.5).any()
        for by_rank in by_key.values()
        if len({sketches.values for sketches in by_rank.values()}) > 1
    )


def _splits_model(ranks: Sequence[int], pieces: Mapping[int, RankPieces]) -> bool:
    return any(pieces[rank] != pieces[ranks[0]] for rank in ranks)


class _Deal:
    """Gives each replicated piece to the holder that has been given the least so far."""

    def __init__(self, ranks: int, is_per_rank: bool) -> None:
        self.layouts: dict[Layout, int] = defaultdict(itertools.count().__next__)
        self.checks: dict[tuple[int, ...], list[PieceId]] = defaultdict(list)
        self._is_per_rank = is_per_rank
        self._loads = [0] * ranks
        self._chosen: list[list[PieceId]] = [[] for _ in range(ranks)]
        self._unreplicated: dict[Holders, int] = {}
        self._replicated: dict[Holders, list[str]] = defaultdict(list)

    def layout_of(self, info: TensorInfo, holders: Holders) -> int:
        regions = holders.by_region.items()
        if holders.has_replicas:
            self._replicated[holders].append(info.key)
            return self.layouts[tuple((self._writer(info, *each), each[0]) for each in regions)]
        if holders not in self._unreplicated:
            layout = tuple((ranks[0], region) for region, ranks in regions)
            self._unreplicated[holders] = self.layouts[layout]
        return self._unreplicated[holders]

    def assignments(self, staged: frozenset[str]) -> dict[int, Assignment]:
        made = [Assignment([], frozenset(c), {}, staged, self._is_per_rank) for c in self._chosen]
        for holders, keys in self._replicated.items():
            shared = _Shared(keys)
            for rank in holders.ranks:
                made[rank].replicated_keys.append(shared)
        for group, (ranks, pieces) in enumerate(self.checks.items()):
            checked = _Shared(pieces)
            for rank in ranks:
                made[rank].checks[group] = checked
        return dict(enumerate(made))

    def _writer(self, info: TensorInfo, region: Region, ranks: tuple[int, ...]) -> int:
        piece, size = (info.key, region), prod(region.size) * dtypes.size_of(info.dtype)
        is_by_all = self._is_per_rank and info.may_differ_by_rank
        # Buffers such as running means may differ by rank. As in DDP, the first rank's count.
        # Scalars stay together, or a restore would open every rank's file for Adam's steps.
        is_first = is_by_all or info.role == BUFFER or not info.shape
        writer = ranks[0] if is_first else min(ranks, key=self._loads.__getitem__)
        self._loads[writer] += size
        for rank in ranks if is_by_all else [writer]:
            self._chosen[rank].append(piece)
        if len(ranks) > 1 and (info.role != BUFFER or info.is_derived):
            self.checks[ranks].append(piece)
        return writer


class _Shared(list[T]):
    """Part of many ranks' answers. It is pickled once."""

    def __reduce__(self) -> tuple[Any, ...]:
        return pickle.loads, (self._pickled,)

    @cached_property
    def _pickled(self) -> bytes:
        return pickle.dumps([*self])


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
