"""The work behind each step of loading one checkpoint."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from orchestrator.control.plan import Plan
from orchestrator.control.session import Job, Session
from orchestrator.errors import CheckpointError, format_names, parsing
from orchestrator.export.selection import usual_model
from orchestrator.formats.detect import is_ours, open_source
from orchestrator.formats.ours.catalog import shard_name
from orchestrator.formats.ours.checkpoint import STATE, Checkpoint
from orchestrator.formats.ours.manifest import Metric
from orchestrator.formats.ours.shard import ShardReader
from orchestrator.formats.source import Model
from orchestrator.restore.matching import Mismatches
from orchestrator.save.plan import load_plan
from orchestrator.state import codec
from orchestrator.state.optimizer import OptimizerState
from orchestrator.state.training_state import RNG, TrainingState, load_document
from orchestrator.storage import Location
from orchestrator.tensors.devices import (
    boxed,
    check_holds_values,
    load_into,
    raw_array,
    torch_dtype,
    wait_for_gpus,
)
from orchestrator.tensors.live import Pieces
from orchestrator.tensors.pieces import Readable, bytes_of
from orchestrator.tensors.regions import Box
from orchestrator.util.threads import prefetch_map


@dataclass(frozen=True)
class Restored:
    """The checkpoint that `restore` loaded."""

    step: int | None
    path: str
    metrics: dict[str, Metric]


class Load(Job):
    def __init__(
        self,
        session: Session,
        call: str,
        state: TrainingState,
        folder: Location,
        weights_only: bool,
        strict: bool,
    ) -> None:
        super().__init__(session)
        self._call = call
        self._state = state
        self._folder = folder
        self._mismatches = Mismatches(strict)
        self._loads: list[tuple[Pieces, Readable]] = []
        self._saved: dict[str, Any] = {}
        self._verify_reads: Callable[[], None] = lambda: None
        self.is_weights_only = weights_only

    def plan(self) -> Plan:
        return load_plan(self._call, self._state.is_lazy)

    def arrive(self) -> None:
        if not self._state.is_lazy:
            self._survey()

    def transfer(self) -> None:
        self._state.fetch()
        self._survey()

    def match(self) -> Mismatches:
        if is_ours(self._folder):
            self._checkpoint = Checkpoint(self._folder)
            manifest = self._checkpoint.manifest
            models = {name: self._checkpoint.model(name) for name in manifest.models}
            self.restored = Restored(manifest.step, str(self._folder), manifest.metrics)
        else:
            source = open_source(self._folder)
            usual = usual_model(source) if len(self._state.main_models) == 1 else None
            models = dict(source.models) | (
                {self._state.main_models[0]: usual}
                if usual and self._state.main_models[0] not in source.models
                else {}
            )
            self.is_weights_only, self._verify_reads = True, source.verify_reads
            self.restored = Restored(source.step, str(self._folder), {})
        for name in self._weights:
            is_only = len(models) == 1 and self._state.main_models == [name]
            if model := next(iter(models.values())) if is_only else models.get(name):
                self._match_weights(name, model)
            elif self.is_weights_only and name in self._state.main_models:
                raise CheckpointError(
                    f"{self._folder} has no model {name!r}. Name one of its models, as in "
                    f"Checkpointer(run, {{NAME: model}}): {format_names(models)}"
                )
            elif not self.is_weights_only:
                self._mismatches.missing.add(name)
        if not self.is_weights_only:
            self._match_documents()
        return self._mismatches

    def load(self) -> None:
        for name in self._saved:
            if isinstance(optimizer := self._documents[name], OptimizerState):
                self._loads += optimizer.prepare(self._checkpoint.entries)
        chunks = prefetch_map(_load_chunk, self._chunks(), self._folder.readers(self.session.cores))
        for _ in self.progressing(chunks):
            pass
        self._verify_reads()

    def apply(self) -> None:
        wait_for_gpus(self._views)
        for engine in self._state.engines.values():
            engine.after_load()
        for name, saved in self._saved.items():
            load_document(self._documents[name], saved)

    def clean_up(self, failed: bool) -> None:
        self._state.drop_host_copies()

    def _survey(self) -> None:
        self._weights = self._state.weights()
        self._views = []
        for weight in (weight for weights in self._weights.values() for weight in weights):
            for _, view in weight.pieces:
                check_holds_values(weight.info.key, view)
                self._views.append(view)
        wait_for_gpus(self._views)  # loading runs on other threads, and so on other streams
        self._documents = self._state.documents(self._state.optimizers(self._weights))

    def _match_weights(self, component: str, model: Model) -> None:
        mismatches = self._mismatches
        prefix = f"{component}/" if len(self._weights) > 1 else ""
        unclaimed = {id(tensor): name for name, tensor in reversed(list(model.tensors.items()))}
        for weight in self._weights[component]:
            info = weight.info
            saved = [model.tensors[n] for n in (info.name, *info.aliases) if n in model.tensors]
            if not saved:
                mismatches.missing.add(prefix + info.name)
                continue
            # Other formats store a tie twice. In ours, a second tensor is one that would be lost.
            for tensor in saved[: 1 if model.declares_ties else None]:
                unclaimed.pop(id(tensor), None)
            if saved[0].shape == info.shape:
                self._loads.append((weight.pieces, saved[0]))
            else:
                shapes = f"{list(saved[0].shape)} saved, {list(info.shape)} here"
                mismatches.wrong_shape.add(f"{prefix + info.name!r} ({shapes})")
        mismatches.unexpected |= {prefix + name for name in unclaimed.values()}

    def _match_documents(self) -> None:
        manifest, mismatches = self._checkpoint.manifest, self._mismatches
        same_ranks = len(manifest.nodes) == self.session.world.size
        reader = self._checkpoint.shard(shard_name(self.session.rank if same_ranks else 0, STATE))
        for name, value in self._documents.items():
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
                self._saved[name] = saved

    def _chunks(self) -> Iterator[tuple[Tensor, Readable, Box]]:
        for pieces, stored in self._loads:
            for region, view in pieces:
                for box, target in boxed(region, view, stored.shape):
                    yield target, stored, box


def _load_chunk(chunk: tuple[Tensor, Readable, Box]) -> None:
    load_into(*chunk)


def _read(reader: ShardReader, name: str) -> Tensor:
    slot = reader.slot(name)
    tensor = torch.empty(slot.shape, dtype=torch_dtype(slot.dtype), device="cpu")
    reader.read(name, 0, bytes_of(raw_array(tensor)))
    return tensor


def _read_indexed(reader: ShardReader, name: str, index: int) -> Tensor:
    return _read(reader, f"{index}:{name}")
