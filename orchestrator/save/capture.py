"""The first step of a save: list the live state, without copying its large tensors yet.

Whatever is wrong with the state should surface here, before the ranks meet, so that the same call
fails on all of them.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from operator import itemgetter
from typing import Any

import torch

from orchestrator.control.models import Traits
from orchestrator.errors import CheckpointError
from orchestrator.libraries.model_files import ModelFiles
from orchestrator.libraries.owners import (
    merge_state,
    scaling_state,
    tuner_layers,
    writes_own_folder,
)
from orchestrator.save.assignment import PUBLISH, Assignment, Holdings, PlanCache, StateSample
from orchestrator.save.buffer import BufferPool
from orchestrator.save.holders import PieceId
from orchestrator.save.planning import Capacity, DiskSpace, LocalPlan
from orchestrator.save.sketching import sample_state
from orchestrator.save.workspace import Workspace
from orchestrator.state import codec, loaders
from orchestrator.state.extras import (
    LiveDict,
    MainRankState,
    Stateful,
    belongs_to_rank,
    label_of,
    naming,
)
from orchestrator.state.module import ModuleState
from orchestrator.state.optimizer_set import OptimizerSet
from orchestrator.state.replicas import joined
from orchestrator.state.sharded import take_out
from orchestrator.state.training_state import Models, TrainingState
from orchestrator.tensors.devices import check_holds_values
from orchestrator.tensors.fingerprints import Sketch
from orchestrator.tensors.live import LiveTensor
from orchestrator.tensors.pieces import Omitted, Shares

_REGION = itemgetter(0)  # of a piece


@dataclass(frozen=True)
class CaptureRequest:
    """What one call captures: the whole training state, or else the model `only`."""

    workspace: Workspace
    purpose: str
    called_at: float
    step: int | None = None
    only: str | None = None
    merges: bool = False  # whether the export will fold the model's adapters in
    overlap: bool = False
    omissible: Mapping[str, Shares] = field(default_factory=dict)  # frozen weights, by key
    is_for_memory: bool = False  # whether the node's agent is to hold the snapshot
    is_signalled: bool = False
    notice: str | None = None
    measure_capacity: Callable[[], Capacity | DiskSpace | None] | None = None
    refusal: CheckpointError | None = None  # of an argument, for the first step to raise

    @property
    def is_alone(self) -> bool:
        return self.workspace.ranks == 1

    @property
    def buffers(self) -> BufferPool:
        return self.workspace.weight_buffers if self.purpose == PUBLISH else self.workspace.buffers

    @property
    def plan_cache(self) -> PlanCache:
        return self.workspace.plan_caches[self.purpose]


@dataclass(frozen=True)
class NonTensorState:
    """State that each rank saves whole, such as a scheduler's."""

    encoded: codec.Encoded
    belongs_to_rank: bool = False  # never restored at another world size
    is_main_ranks: bool = False  # always restored there, whatever the other ranks held

    def digest(self) -> str | None:
        return None if self.belongs_to_rank else "" if self.is_main_ranks else self.encoded.digest()


@dataclass(frozen=True)
class Capture:
    """Its tensors are views of live memory, so it holds only while training waits."""

    request: CaptureRequest
    models: Models
    model_files: Mapping[str, ModelFiles]
    optimizers: list[OptimizerSet]
    tensors: list[LiveTensor]  # all that are to be saved
    states: Mapping[str, NonTensorState]
    local_plan: LocalPlan
    sketches: Mapping[PieceId, Sketch]  # those that the local plan has needed
    omitted: Omitted
    expected: Assignment | None  # the last one, if this rank's pieces are as they were


def arrive(request: CaptureRequest) -> Capture:
    """List this rank's live state, and make its local plan."""
    if request.refusal:
        raise request.refusal
    workspace, state = request.workspace, request.workspace.state
    workspace.tokenizer.refresh()
    only = request.only
    if state.job_models:
        _check_as_on_opening(state)
    if only is None:
        models = state.models(is_for_save=True)
    else:
        models = {only: state.model(only, is_for_save=True)} if only in state.engines else {}
    derived = {name: model.derived_tensors() for name, model in models.items()}
    files = {n: workspace.model_files(m, m.outline(derived[n])) for n, m in models.items()}
    if only in files and request.merges:
        files[only].check_mergeable()
    if only in files and request.purpose == PUBLISH:
        files[only].check_has_recipe()
    tensors = [t for n in models for t in _tensors_of(request, models[n], derived[n], files[n])]
    omissible = request.omissible.keys() - {
        k for f in files.values() if f.adapters for k in f.adapters.needed
    }
    omitted = {live.info for live in tensors if live.info.key in omissible} if omissible else ()
    tensors = [live for live in tensors if live.info not in omitted] if omitted else tensors
    frozen = {
        f"{info.component}/{name}": (info.shape, request.omissible[info.key])
        for info in omitted
        for name in info.names
    }
    optimizers, states = [], dict(_extra_state(models, state.gpus))
    if only is None:
        optimizers = state.optimizers(models)
        tensors += [live for optimizer in optimizers for live in optimizer.tensors()]
        states.update(_model_states(request, models))
        for name, value in state.statefuls(optimizers).items():
            entries, sharded = _entries_of(request, name, value)
            states.update(entries)
            tensors += sharded
    for live in tensors:
        for _, view in live.pieces:
            check_holds_values(live.info.key, view)
    tensors = joined(tensors)
    held = [(live.info, tuple(map(_REGION, live.pieces))) for live in tensors]
    pieces, last = request.plan_cache.make(held)
    sketched, sample = (
        ({}, StateSample()) if request.is_alone else sample_state(tensors, last, workspace.ranks)
    )
    local_plan = LocalPlan(
        Holdings(request.purpose, pieces, sample, tuple(models)),
        request.is_signalled,
        request.measure_capacity() if pieces and request.measure_capacity else None,
        request.notice,
        state.count_steps(),
    )
    return Capture(
        request, models, files, optimizers, tensors, states, local_plan, sketched, frozen, last
    )


def transfer(request: CaptureRequest) -> Capture:
    """For lazy devices, whose pieces are views of host copies."""
    request.workspace.state.fetch(request.only)
    try:
        return arrive(request)
    finally:
        request.workspace.state.drop_host_copies()


def _check_as_on_opening(state: TrainingState) -> None:
    """Refuse a change that the other ranks would have needed to know of for their plans."""
    for name, traits in state.own_traits().items():
        if traits.has_adapters != state.traits().get(name, Traits(False)).has_adapters:
            raise CheckpointError(
                f"{name!r} has gained or lost adapters since the Checkpointer was opened. Open a "
                "new Checkpointer."
            )


def _tensors_of(
    request: CaptureRequest, model: ModuleState, derived: list[LiveTensor], files: ModelFiles
) -> list[LiveTensor]:
    if not (adapters := files.adapters):
        return [*model.weights, *derived]
    is_adapter_export = (
        request.only is not None
        and not request.merges
        and not writes_own_folder(model.engine.module)
    )
    return [
        LiveTensor(w.info._replace(in_adapter=adapters.verbatim.get(w.info.key, ())), w.pieces)
        for w in model.weights
        if not is_adapter_export or w.info.key in adapters.needed
    ] + ([] if is_adapter_export else derived)


def _extra_state(
    models: Models, gpus: Sequence[torch.device]
) -> Iterator[tuple[str, NonTensorState]]:
    """Each under a name of its own, so that it is found wherever its layer goes."""
    for name, model in models.items():
        for entry, value in model.objects.items():
            yield (
                f"module/{name}/{entry}",
                NonTensorState(_encode(value, f"{name}[{entry!r}]", gpus)),
            )


def _model_states(request: CaptureRequest, models: Models) -> Iterator[tuple[str, NonTensorState]]:
    state = request.workspace.state
    for name, model in models.items():
        for prefix, layer in tuner_layers(model.modules):
            if layer.merged_adapters:
                yield (
                    f"merged/{name}/{prefix}",
                    NonTensorState(codec.encode(merge_state(layer), prefix, gpus=state.gpus)),
                )
        if scaling := {at: scaling_state(layer) for at, layer in tuner_layers(model.modules)}:
            yield (
                f"scaling/{name}",
                NonTensorState(codec.encode(scaling, f"the scaling of {name!r}")),
            )
        for buffer, encoded in state.unsaved_buffers[name].encode(model.modules):
            yield f"buffer/{name}/{buffer}", NonTensorState(encoded)
        are_alike = request.is_alone or model.engine.broadcasts_buffers
        if not are_alike and (own := state.own_buffers[name].changed(model.weights)):
            yield (
                f"own_buffers/{name}",
                NonTensorState(codec.encode(own, name, gpus=state.gpus), belongs_to_rank=True),
            )


def _entries_of(
    request: CaptureRequest, name: str, value: Stateful
) -> tuple[dict[str, NonTensorState], list[LiveTensor]]:
    """Encode the state of one owner. Also return the sharded tensors that were within it."""
    gpus = request.workspace.state.gpus
    packages = value.packages if isinstance(value, OptimizerSet) else ()
    with naming(f"the state_dict() of {(label := label_of(name))}"):
        state = value.state_dict()
    state, sharded = take_out(name, state)
    is_users = name.startswith("state/")
    encoded = (
        _encode(state, label, gpus) if is_users else codec.encode(state, label, packages, gpus)
    )
    own = NonTensorState(encoded, belongs_to_rank(value), isinstance(value, MainRankState))
    notes: dict[str, Any] = {}
    if isinstance(value, LiveDict) and (paths := value.never_replaced()):
        notes["in_place/"] = paths
    if layout := loaders.layout_of(value, request.is_alone):
        _, *rest = loaders.position_of(value, layout, state)
        notes["position/"] = [[*layout], *rest]
    entries = {
        name.replace("state/", kind, 1): NonTensorState(codec.encode(note, label))
        for kind, note in notes.items()
    }
    return {name: own, **entries}, sharded


def _encode(state: Any, label: str, gpus: Sequence[torch.device]) -> codec.Encoded:
    """For a user's own values, which are read back once to be sure that a restore can."""
    encoded = codec.encode(state, label, gpus=gpus)
    with naming(f"reading {label} back", ". Have state_dict() return plainer values."):
        codec.decode(encoded.text, encoded.tensors.__getitem__)
    return encoded
