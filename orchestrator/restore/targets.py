"""Lists the live state that a restore is to fill, and holds what matching has found for it."""

from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_leaves

from orchestrator.engines.plain import Weight
from orchestrator.formats.ours.manifest import Manifest, Metric
from orchestrator.formats.source import Model
from orchestrator.libraries.wrappers import is_sharded
from orchestrator.restore.choosing import RestoreRequest
from orchestrator.restore.mismatches import Mismatches
from orchestrator.state.extras import MainRankState, Stateful, belongs_to_rank
from orchestrator.state.module import ModuleState
from orchestrator.state.optimizer import Entries
from orchestrator.state.optimizer_dict import leaving_unstepped
from orchestrator.state.optimizer_set import OptimizerSet
from orchestrator.state.placement import Placement
from orchestrator.state.sharded import may_be_sharded, pieces_of
from orchestrator.state.training_state import Models, TrainingState
from orchestrator.tensors.devices import check_holds_values
from orchestrator.tensors.live import Pieces
from orchestrator.tensors.pieces import Readable
from orchestrator.tensors.streams import wait_for_devices

BUFFERS = "buffers"  # the name in `skip` of the non-persistent buffers


@dataclass(frozen=True)
class Targets:
    """The live state that a restore is to fill."""

    state: TrainingState
    models: Models
    views: list[Tensor]  # of all the weights' pieces
    statefuls: dict[str, Stateful]  # the owners of non-tensor state
    placement: Placement  # of the tensors that are read with the non-tensor state
    # The live state dicts of `state=`, which show how the tensors in them are sharded.
    templates: dict[str, Any]

    @property
    def optimizers(self) -> list[OptimizerSet]:
        return [each for each in self.statefuls.values() if isinstance(each, OptimizerSet)]


@dataclass(frozen=True)
class Restored:
    """The checkpoint that `restore` loaded."""

    step: int | None
    path: str
    metrics: dict[str, Metric]
    tier: str = "storage"  # or "memory", or "local"


@dataclass
class ModelMatch:
    """What a restore will load into one model."""

    live: ModuleState
    saved_as: str  # the model's name in the source
    original: Model  # as the source has it
    stored: Model  # under the live names
    prefix: str  # of its names in messages
    is_weights_only: bool
    inside: str = ""  # the prefix that it had in the source, where that is a wrapper's state dict
    weights: list[tuple[Weight, Readable]] = field(default_factory=list)  # filled in place
    tensors: dict[str, Readable] = field(default_factory=dict)  # for its `load_state_dict`
    objects: dict[str, Any] = field(default_factory=dict)  # its entries that are no tensors
    merges: dict[str, Any] = field(default_factory=dict)  # by the prefix of a PEFT layer
    optional: set[str] = field(default_factory=set)  # names that the source need not have
    scalings: list[tuple[Any, dict[str, Any]]] = field(default_factory=list)  # each with its layer
    buffers: list[tuple[Tensor, Tensor]] = field(default_factory=list)  # and values
    own_buffers: dict[str, tuple[Tensor, Tensor]] = field(default_factory=dict)


@dataclass
class Match:
    """All that a restore will load, and what does not fit."""

    restored: Restored
    is_weights_only: bool
    mismatches: Mismatches
    entries: Entries = field(default_factory=dict)  # where optimizers find their tensors
    verify_reads: Callable[[], None] = lambda: None  # as in `Source`
    models: list[ModelMatch] = field(default_factory=list)
    states: dict[str, Any] = field(default_factory=dict)  # for `Targets.statefuls`, by name
    sharded: list[tuple[str, Pieces, Readable]] = field(default_factory=list)  # within those
    skip: frozenset[str] = frozenset()
    rates: list[tuple[dict[str, Any], Any]] = field(default_factory=list)  # for the live groups
    branches_rng: bool = False  # whether the run goes on, but with no saved RNG for this rank
    manifest: Manifest | None = None  # if it is ours


def arrive(state: TrainingState, request: RestoreRequest) -> Targets:
    """List the live state that a restore is to fill."""
    state.refresh()
    return _list_targets(state, request)


def transfer(state: TrainingState, request: RestoreRequest) -> Targets:
    """List the live state of a lazy device, whose pieces are views of host copies."""
    state.refresh()
    state.fetch()
    return _list_targets(state, request)


def _list_targets(state: TrainingState, request: RestoreRequest) -> Targets:
    models, views = state.models(), []
    for weight in (weight for model in models.values() for weight in model.weights):
        for _, view in weight.pieces:
            check_holds_values(weight.info.key, view)
            views.append(view)
    with leaving_unstepped([*state.torch_optimizers, *state.extras.values()]):
        statefuls = state.statefuls(state.optimizers(models))
        templates = {} if request.weights_only else _templates(state, request.skip)
    # Loading runs on other threads, and so on other streams.
    inside = (pieces_of("state", each) for each in tree_leaves(templates) if is_sharded(each))
    wait_for_devices([*views, *(view for pieces in inside for _, view in pieces)])
    return Targets(state, models, views, statefuls, Placement(state.gpus), templates)


def _templates(state: TrainingState, skip: Collection[str]) -> dict[str, Any]:
    """Ask on the training thread, since a state dict may take collectives.

    A loader is not asked, since that would start its workers.
    """
    templates: dict[str, Any] = {}
    for name, value in state.extras.items() if may_be_sharded() else ():
        templates[name] = {}
        if not (name in skip or belongs_to_rank(value) or isinstance(value, MainRankState)):
            with suppress(Exception):  # it may fail until it has been restored
                templates[name] = value.state_dict()
    return templates
