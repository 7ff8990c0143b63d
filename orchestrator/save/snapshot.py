"""The snapshot: one rank's files of a checkpoint, as they were at the call, in memory."""

import time
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple
from urllib.parse import quote

from torch import Tensor

from orchestrator.control.plan import Output, PlanBuilder
from orchestrator.control.world import RankInfo
from orchestrator.errors import CheckpointError
from orchestrator.formats.ours.catalog import CATALOG, FILE_KINDS, shard_name
from orchestrator.formats.ours.checkpoint import STATE
from orchestrator.formats.ours.manifest import NonFinite
from orchestrator.libraries.model_files import ModelFiles, OtherStages
from orchestrator.save.adapters import AdapterWeights
from orchestrator.save.assignment import Assignment
from orchestrator.save.buffer import LivePiece
from orchestrator.save.capture import Capture, NonTensorState
from orchestrator.save.comparing import Fingerprints, Unequal, find_unequal
from orchestrator.save.copying import Copier
from orchestrator.save.describing import Rendered
from orchestrator.save.distances import Sketches
from orchestrator.save.files import Packed, ShardFile, SmallFile, state_shard
from orchestrator.save.holders import PieceId
from orchestrator.save.reports import Paused, Scanned, StoredFiles, Written
from orchestrator.state import codec
from orchestrator.state.accumulation import GRADIENTS
from orchestrator.state.divergence import (
    UNTRAINED_ROLES,
    USERS_ENTRIES,
    Baseline,
    find_non_finite,
    numbers_in,
)
from orchestrator.tensors.fingerprints import Sketch
from orchestrator.tensors.host_memory import HostBuffer
from orchestrator.tensors.info import TensorInfo
from orchestrator.tensors.pieces import Omitted
from orchestrator.util.lease import Leased


class Description(NamedTuple):
    files: dict[str, SmallFile]  # by their paths in the checkpoint
    models: dict[str, dict[str, str]]  # for each, the files of its export and their paths


@dataclass(frozen=True)
class Snapshot:
    """One rank's copy of the state, laid out as its files. With overlap, `shards` waits for it."""

    assignment: Assignment
    stall: float  # seconds from the call until training could go on
    pieces: Sequence[LivePiece]  # as they lie in the buffer
    _rank: int
    _purpose: str
    _host: HostBuffer | None  # None if some shard does not lie in it
    _buffered: Mapping[str, ShardFile]  # by kind
    _copied: Future[dict[PieceId, Sketch]]  # gives the sketches of replicated pieces
    _states: Mapping[str, NonTensorState]
    _tokenizer_files: Mapping[str, bytes]
    _models: Mapping[str, tuple[ModelFiles, Any]]  # that it describes, with copies of their configs
    _adapters: AdapterWeights
    _omitted: Omitted
    _infos: Sequence[TensorInfo]  # also of the tensors that other ranks write
    _baseline: Baseline
    _moved: tuple[dict[str, ShardFile], Scanned] | None = None

    def moved_to(self, shards: Mapping[str, ShardFile], written: Written) -> "Snapshot":
        """Return the same snapshot with its shards elsewhere, so that it needs no buffer."""
        moved = {**shards}, written.scanned
        return replace(self, stall=written.stall, _host=None, _buffered={}, pieces=(), _moved=moved)

    @property
    def shards(self) -> dict[str, ShardFile]:
        if self._moved:
            return self._moved[0]
        self._copied.result()
        states = {name: entry.encoded for name, entry in self._states.items()}
        by_kind = {**self._buffered, **({STATE: state_shard(states)} if states else {})}
        return {shard_name(self._rank, kind): shard for kind, shard in by_kind.items()}

    @cached_property
    def rendered(self) -> Rendered:
        """The files of the models that this rank describes. They are made outside the stall."""
        adapters = self._adapters
        return {
            model: dict(
                files.render(
                    configs,
                    adapters.gathered,
                    adapters.prompts.get(model, {}),
                    adapters.others.get(model, OtherStages()),
                )
            )
            for model, (files, configs) in self._models.items()
        }

    def describe(self, from_workers: Rendered | None) -> Description:
        """For main ranks: lay out the catalog, configs, adapters and the tokenizer."""
        files, models = {CATALOG: self.assignment.catalog, **self._tokenizer_files}, {}
        rendered = self.rendered if from_workers is None else from_workers
        for index, (model, own) in enumerate(rendered.items()):
            # The first model's files lie at the top, so the folder itself loads as its adapter.
            prefix = f"model-{quote(model, safe='')}/" if index else ""
            models[model] = {n: n for n in self._tokenizer_files} | {n: prefix + n for n in own}
            files |= {prefix + name: data for name, data in own.items()}
        return Description({path: SmallFile(data) for path, data in files.items()}, models)

    def pack(self) -> Packed:
        """Complete the shards where they lie, for the node's agent."""
        if not (self._host and (memory := self._host.shared)):
            raise CheckpointError("the state does not fit memory_budget; raise that, or use save()")
        # Only the state file has yet to be put there.
        shards = self.shards
        offsets = {name: shard.put(memory, self._host.size) for name, shard in shards.items()}
        return Packed(memory, offsets, {name: shard.digest() for name, shard in shards.items()})

    def fingerprints(self) -> Fingerprints:
        sketched = self._copied.result()
        return {
            group: b"".join(sketched[piece].fingerprint for piece in pieces)
            for group, pieces in self.assignment.checks.items()
        }

    def report(
        self, shards: StoredFiles, stall: float, scanned: Scanned, unequal: Unequal
    ) -> Written:
        sketched, by_group = self._copied.result(), {}
        infos = {info.key: info for info in self._infos} if unequal.pieces else {}
        for group, indices in unequal.pieces.items():
            pieces = (self.assignment.checks[group][index] for index in indices)
            values = ((infos[key], sketched[key, region].values()) for key, region in pieces)
            by_group[group] = indices, Sketches.of(values, unequal.most_values)
        # An entry with one digest on all its ranks can be restored at any world size.
        digests = {name: entry.digest() for name, entry in self._states.items()}
        gradients = self._states.get(GRADIENTS)
        lacks_gradients = bool(gradients and gradients.encoded.text == b"null")
        return Written(
            shards, by_group, digests, stall, scanned, self._purpose, self._omitted, lacks_gradients
        )

    def scan(self, streamed: NonFinite) -> Scanned:
        """Look for values that are not finite. `streamed` are those of the unbuffered shards."""
        if self._moved:
            return self._moved[1]
        self._copied.result()
        values = [(info.key, tensor) for info, _, tensor in self.pieces]
        values += [(info.key, tensor) for info, tensor in self._adapters.pieces]
        users: list[tuple[str, Any]] = []
        for name, entry in self._states.items():
            encoded = entry.encoded
            if name.startswith("optimizer/"):
                values += [(name.partition("/")[2], tensor) for tensor in encoded.tensors]
            elif name.startswith(USERS_ENTRIES):
                state = codec.decode(encoded.text, encoded.tensors.__getitem__)
                users += numbers_in(state, name, is_log=entry.is_main_ranks)
        found = streamed | find_non_finite([*values, *users])
        untrained = [info.key for info in self._infos if info.role in UNTRAINED_ROLES]
        return Scanned(found, self._baseline.expected([*untrained, *dict(users)], found))


class LiveShards(NamedTuple):
    """Those that a memory budget had no room for. Training must wait while they are read."""

    files: Mapping[str, ShardFile]
    tensors: Sequence[tuple[str, Tensor]]  # each with its key
    called_at: float


class Taken(NamedTuple):
    snapshot: Leased[Snapshot]
    unbuffered: LiveShards
    paused: Paused


def take_snapshot(
    rank: RankInfo,
    capture: Capture,
    assignment: Assignment,
    adapters: AdapterWeights,
    copier: Copier,
) -> Taken:
    """Copy the pieces that this rank is to write into host memory. Training can then go on."""
    request, workspace = capture.request, capture.request.workspace
    _, pieces, buffer, copied = copier.copy(capture, assignment)
    described = {name: files for name, files in capture.model_files.items() if rank.describes(name)}
    for files in () if request.only else described.values():
        files.dry_run()
    models = {name: (files, files.freeze_configs()) for name, files in described.items()}
    streamed = buffer.streamed(pieces)
    snapshot = Snapshot(
        assignment,
        stall=time.monotonic() - request.called_at,
        pieces=buffer.pieces,
        _rank=rank.index,
        _purpose=request.purpose,
        _host=None if streamed else buffer.host,
        _buffered=buffer.buffered(),
        _copied=copied,
        _states=capture.states,
        _tokenizer_files=workspace.tokenizer.files,
        _models=models,
        _adapters=adapters,
        _omitted=capture.omitted,
        _infos=[live.info for live in capture.tensors],
        _baseline=workspace.state.baseline,
    )
    unbuffered = {shard_name(rank.index, kind): shard for kind, shard in streamed.items()}
    live = [(i.key, view) for i, _, view in pieces if streamed and FILE_KINDS[i.role] in streamed]
    paused = Paused(request.step, snapshot.stall)
    return Taken(buffer.lend(snapshot), LiveShards(unbuffered, live, request.called_at), paused)


def add_fingerprints(plan: PlanBuilder, snapshot: Output[Leased[Snapshot]]) -> Output[Unequal]:
    """Add the step by which the coordinator finds the replicas that differ between ranks."""
    return plan.decide(find_unequal, plan.step(fingerprint, snapshot, is_local=True))


def fingerprint(leased: Leased[Snapshot]) -> Fingerprints:
    """Give the fingerprints of this rank's replicas, which the copy has made."""
    with leased.lease() as snapshot:
        return snapshot.fingerprints()
