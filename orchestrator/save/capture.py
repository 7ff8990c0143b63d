"""The first step of a save: list the live state, without copying its large tensors yet.

Whatever is wrong with the state should surface here, before the ranks meet, so that the same call
fails on all of them.
"""

import time
from collections.abc import Mapping
from dataclasses import dataclass

from orchestrator.engines.plain import Weight
from orchestrator.libraries.model_files import ModelFiles, is_peft, learns_prompts
from orchestrator.save.assignment import Held
from orchestrator.save.workspace import Workspace
from orchestrator.state import codec
from orchestrator.state.optimizer import OptimizerState
from orchestrator.state.training_state import MainRankState, belongs_to_rank
from orchestrator.tensors.devices import check_holds_values
from orchestrator.tensors.live import LiveTensor


class Scope:
    """What one call captures: the whole training state or, for an export alone, the model `only`.

    `merged` names a model whose adapters the call will fold in.
    """

    def __init__(
        self,
        workspace: Workspace,
        only: str | None = None,
        merged: str | None = None,
        overlap: bool = False,
    ) -> None:
        self.called_at = time.monotonic()
        self.workspace, self.only, self.merged, self.overlap = workspace, only, merged, overlap
        engines = workspace.state.engines
        self.engines = engines if only is None else {only: engines[only]}
        self.offers = workspace.save_offers if only is None else workspace.export_offers
        # These decide which steps the plan has.
        adapted = [engine for engine in self.engines.values() if is_peft(engine.module)]
        self.is_lazy = any(engine.is_lazy for engine in self.engines.values())
        self.has_adapters = bool(adapted)
        self.has_sharded_adapters = any(engine.is_sharded for engine in adapted)
        self.has_prompts = any(learns_prompts(engine.module) for engine in adapted)
        self.has_budget = workspace.buffer.budget is not None


@dataclass(frozen=True)
class Document:
    """State that each rank saves whole, such as a scheduler's."""

    encoded: codec.Encoded
    belongs_to_rank: bool  # never restored at another world size
    is_main_ranks: bool  # always restored there, whatever the other ranks held


@dataclass(frozen=True)
class Capture:
    """Its tensors are views of live memory, so it holds only while training waits."""

    scope: Scope
    weights: Mapping[str, list[Weight]]  # by model, like the next
    model_files: Mapping[str, ModelFiles]
    optimizers: list[OptimizerState]
    tensors: list[LiveTensor]  # all that are to be saved
    documents: Mapping[str, Document]

    @property
    def held(self) -> Held:
        return [(live.info, tuple(region for region, _ in live.pieces)) for live in self.tensors]


def arrive(scope: Scope) -> Capture:
    workspace = scope.workspace
    weights = {name: engine.weights(name) for name, engine in scope.engines.items()}
    files = {
        name: workspace.model_files(name, [weight.info for weight in own])
        for name, own in weights.items()
    }
    if scope.merged:
        files[scope.merged].check_mergeable()
    tensors = [
        live for name in weights for live in _weights_to_save(scope, weights[name], files[name])
    ]
    optimizers, documents = [], {}
    if scope.only is None:
        optimizers = workspace.state.optimizers(weights)
        tensors += [live for optimizer in optimizers for live in optimizer.tensors()]
        for name, value in workspace.state.documents(optimizers).items():
            kind, _, key = name.partition("/")
            encoded = codec.encode(value.state_dict(), f"{kind}[{key!r}]")
            is_main_ranks = isinstance(value, MainRankState)
            documents[name] = Document(encoded, belongs_to_rank(value), is_main_ranks)
    for live in tensors:
        for _, view in live.pieces:
            check_holds_values(live.info.key, view)
    return Capture(scope, weights, files, optimizers, tensors, documents)


def transfer(scope: Scope) -> Capture:
    """For lazy devices, whose pieces are views of host copies."""
    scope.workspace.state.fetch(scope.only)
    try:
        return arrive(scope)
    finally:
        scope.workspace.state.drop_host_copies()


def _weights_to_save(scope: Scope, weights: list[Weight], files: ModelFiles) -> list[LiveTensor]:
    if not (adapters := files.adapters):
        return list(weights)
    is_adapter_export = scope.only is not None and not scope.merged
    return [
        LiveTensor(w.info._replace(in_adapter=adapters.verbatim.get(w.info.key, ())), w.pieces)
        for w in weights
        if not is_adapter_export or w.info.key in adapters.needed
    ]
