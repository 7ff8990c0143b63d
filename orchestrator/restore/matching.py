"""Pairs a checkpoint's tensors and documents with the live state. It changes nothing yet."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from orchestrator.control.rank import Rank
from orchestrator.errors import CheckpointError, format_names, parsing
from orchestrator.export.selection import usual_model
from orchestrator.formats.detect import is_ours, open_source
from orchestrator.formats.ours.catalog import shard_name
from orchestrator.formats.ours.checkpoint import STATE, Checkpoint
from orchestrator.formats.ours.manifest import Metric
from orchestrator.formats.ours.shard import ShardReader
from orchestrator.formats.source import Model
from orchestrator.restore.choosing import RestoreRequest
from orchestrator.restore.mismatches import Mismatches
from orchestrator.restore.targets import Targets
from orchestrator.state import codec
from orchestrator.state.optimizer import Entries, OptimizerState
from orchestrator.state.training_state import RNG
from orchestrator.storage import Location
from orchestrator.tensors.devices import raw_array, torch_dtype
from orchestrator.tensors.live import Pieces
from orchestrator.tensors.pieces import Readable, bytes_of


@dataclass(frozen=True)
class Restored:
    """The checkpoint that `restore` loaded."""

    step: int | None
    path: str
    metrics: dict[str, Metric]


@dataclass
class Match:
    restored: Restored
    is_weights_only: bool
    mismatches: Mismatches
    entries: Entries = field(default_factory=dict)  # where optimizers find their tensors
    verify_reads: Callable[[], None] = lambda: None  # as in `Source`
    weights: list[tuple[Pieces, Readable]] = field(default_factory=list)
    documents: dict[str, Any] = field(default_factory=dict)  # decoded, by name


def match(rank: Rank, targets: Targets, folder: Location, request: RestoreRequest) -> Match:
    mismatches = Mismatches(request.strict)
    if not is_ours(folder):
        return _match_foreign(targets, folder, mismatches)
    checkpoint = Checkpoint(folder)
    manifest = checkpoint.manifest
    restored = Restored(manifest.step, str(folder), manifest.metrics)
    found = Match(restored, request.weights_only, mismatches, checkpoint.entries)
    _match_models(found, targets, {name: checkpoint.model(name) for name in manifest.models})
    if not found.is_weights_only:
        _match_documents(found, targets, checkpoint, rank)
    return found


def _match_foreign(targets: Targets, folder: Location, mismatches: Mismatches) -> Match:
    source, main_models = open_source(folder), targets.state.main_models
    models = dict(source.models)
    if len(main_models) == 1 and (usual := usual_model(source)):
        models.setdefault(main_models[0], usual)
    restored = Restored(source.step, str(folder), {})
    found = Match(restored, True, mismatches, verify_reads=source.verify_reads)
    _match_models(found, targets, models)
    return found


def _match_models(found: Match, targets: Targets, models: Mapping[str, Model]) -> None:
    main_models = targets.state.main_models
    for name in targets.weights:
        is_only = len(models) == 1 and main_models == [name]
        if model := next(iter(models.values())) if is_only else models.get(name):
            _match_weights(found, targets, name, model)
        elif not found.is_weights_only:
            found.mismatches.missing.add(name)
        elif name in main_models:
            raise CheckpointError(
                f"{found.restored.path} has no model {name!r}. Name one of its models, as in "
                f"Checkpointer(run, {{NAME: model}}): {format_names(models)}"
            )


def _match_weights(found: Match, targets: Targets, component: str, model: Model) -> None:
    mismatches = found.mismatches
    prefix = f"{component}/" if len(targets.weights) > 1 else ""
    unclaimed = {id(tensor): name for name, tensor in reversed(list(model.tensors.items()))}
    for weight in targets.weights[component]:
        info = weight.info
        saved = [model.tensors[n] for n in (info.name, *info.aliases) if n in model.tensors]
        if not saved:
            mismatches.missing.add(prefix + info.name)
            continue
        # Other formats store a tie twice. In ours, a second tensor is one that would be lost.
        for tensor in saved[: 1 if model.declares_ties else None]:
            unclaimed.pop(id(tensor), None)
        if saved[0].shape == info.shape:
            found.weights.append((weight.pieces, saved[0]))
        else:
            shapes = f"{list(saved[0].shape)} saved, {list(info.shape)} here"
            mismatches.wrong_shape.add(f"{prefix + info.name!r} ({shapes})")
    mismatches.unexpected |= {prefix + name for name in unclaimed.values()}


def _match_documents(found: Match, targets: Targets, checkpoint: Checkpoint, rank: Rank) -> None:
    manifest, mismatches = checkpoint.manifest, found.mismatches
    same_ranks = len(manifest.nodes) == rank.world.size
    reader = checkpoint.shard(shard_name(rank.index if same_ranks else 0, STATE))
    for name, value in targets.documents.items():
        kind, _, key = name.partition("/")
        if name not in reader.slots:
            mismatches.missing |= {key} if kind != "engine" else set()
        elif not same_ranks and kind in ("state", RNG) and name not in manifest.shared_state:
            mismatches.dropped_rank_state.add(key or "RNG")
        else:
            with parsing(reader.file):
                document = bytes_of(raw_array(_read(reader, name))).tobytes()
                saved = codec.decode(document, partial(_read_indexed, reader, name))
                if isinstance(value, OptimizerState):
                    mismatches.conflicts.update(value.conflicts(saved))
                    if not value.is_same_kind(saved):
                        continue
            found.documents[name] = saved


def _read(reader: ShardReader, name: str) -> Tensor:
    slot = reader.slot(name)
    tensor = torch.empty(slot.shape, dtype=torch_dtype(slot.dtype), device="cpu")
    reader.read(name, 0, bytes_of(raw_array(tensor)))
    return tensor


def _read_indexed(reader: ShardReader, name: str, index: int) -> Tensor:
    return _read(reader, f"{index}:{name}")
