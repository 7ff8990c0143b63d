"""The part of a save that blocks training: taking the state exactly as it is at the call."""

from collections.abc import Iterator
from concurrent.futures import Future
from functools import partial
from typing import Any

import torch
from torch import Tensor

from orchestrator.formats.ours.checkpoint import STATE
from orchestrator.libraries.companions import ModelFiles
from orchestrator.save.assignment import Assignment, Offer, PieceId
from orchestrator.save.gathering import gather
from orchestrator.save.overlap import StepGuard, guarded_keys
from orchestrator.save.shard_files import ShardFile, state_digest, state_shard
from orchestrator.save.snapshot import LivePiece, Snapshot
from orchestrator.state import codec
from orchestrator.state.optimizer import OptimizerState
from orchestrator.state.training_state import MainRankState, TrainingState, belongs_to_rank
from orchestrator.tensors.devices import StreamFence, check_holds_values, copy_to_host, fingerprint
from orchestrator.tensors.live import LiveTensor, Pieces


class Workspace:
    """What a rank reuses from one capture to the next."""

    def __init__(
        self, state: TrainingState, tokenizer_files: dict[str, bytes], budget: int | None
    ) -> None:
        self.state = state
        self.tokenizer_files = tokenizer_files
        self.has_budget = budget is not None
        self.snapshot = Snapshot(budget)
        self.step_guard = StepGuard(state.torch_optimizers)
        self.companions: dict[str, ModelFiles] = {}
        # By purpose: what this rank last offered, and what it was assigned for that.
        self.agreed: dict[str, tuple[Any, Assignment]] = {}


class Capture:
    """Of the whole training state or, for an export alone, of the model `only`."""

    def __init__(self, workspace: Workspace, only: str | None) -> None:
        self._workspace = workspace
        self._only = only
        self._purpose = "save" if only is None else "export"
        engines = workspace.state.engines
        self.engines = engines if only is None else {only: engines[only]}
        self._optimizers: list[OptimizerState] = []
        self._documents: dict[str, codec.Encoded] = {}
        self._shareable: dict[str, bool] = {}  # True if shared whatever the other ranks hold
        self._gathered: dict[str, Tensor] = {}
        self._prompts: dict[str, dict[str, dict[str, Tensor]]] = {}
        self._earlier: Assignment | None = None
        self._prints: dict[PieceId, bytes] = {}
        self._copying: Future[None] | None = None

    def fetch(self) -> None:
        self._workspace.state.fetch(self._only)

    def offer(self, merged: str | None) -> tuple[str, Offer | None]:
        """List this rank's pieces. Whatever is wrong with the state should surface here, before
        the ranks meet, so that the same call fails on all of them."""
        self._weights = {name: engine.weights(name) for name, engine in self.engines.items()}
        self._companions = {name: self._companions_of(name) for name in self.engines}
        if merged:
            self._companions[merged].check_mergeable()
        self._tensors: list[LiveTensor] = []
        for name, weights in self._weights.items():
            adapters = self._companions[name].adapters
            verbatim = adapters.verbatim if adapters else {}
            self._tensors += [
                LiveTensor(w.info._replace(in_adapter=verbatim[w.info.key]), w.pieces)
                if w.info.key in verbatim
                else w
                for w in weights
            ]
        if self._only is None:
            self._add_training_state()
        elif not merged and (adapters := self._companions[self._only].adapters):
            self._tensors = [live for live in self._tensors if live.info.key in adapters.needed]
        for live in self._tensors:
            for _, view in live.pieces:
                check_holds_values(live.info.key, view)
        self._held = [(t.info, tuple(region for region, _ in t.pieces)) for t in self._tensors]
        # Forgotten until the coordinator answers: after a failure, the offer is made anew.
        offered = None
        if self._purpose in self._workspace.agreed:
            offered, self._earlier = self._workspace.agreed.pop(self._purpose)
        return self._purpose, None if offered == self._held else Offer.of(self._held)

    def accept(self, assignment: Assignment | None) -> None:
        accepted = assignment or self._earlier
        assert accepted
        self.assignment = accepted
        self._workspace.agreed[self._purpose] = (self._held, accepted)

    def gather(self) -> None:
        for name, companions in self._companions.items():
            if adapters := companions.adapters:
                sharded = self.engines[name].is_sharded
                offered = [
                    LiveTensor(weight.info, self._assigned(weight) if sharded else weight.pieces)
                    for weight in self._weights[name]
                    if weight.info.key in adapters.needed
                ]
                self._gathered |= gather(offered, collective=sharded)

    def run_prompt_encoders(self) -> None:
        for name, companions in self._companions.items():
            if adapters := companions.adapters:
                engine = self.engines[name]
                # On a lazy device, the forward would cost a compilation.
                device = torch.device("cpu") if engine.is_lazy else _device_of(engine.module)
                self._prompts[name] = adapters.run_prompt_encoders(self._gathered, device)

    def take_snapshot(self, overlap: bool) -> None:
        workspace = self._workspace
        workspace.step_guard.wait()  # a save that failed may still be copying
        self._pieces = [
            LivePiece(live.info, *piece)
            for live in self._tensors
            if not live.info.in_adapter
            for piece in self._assigned(live)
        ]
        copies = workspace.snapshot.make_room(self._pieces)
        checked = {piece for pieces in self.assignment.checks.values() for piece in pieces}
        views = {(t.info.key, region): view for t in self._tensors for region, view in t.pieces}
        later = guarded_keys(self._tensors, self._optimizers) if overlap else set()
        fence = StreamFence(views.values())

        def copy(is_later: bool) -> None:
            with fence.reading():
                for target, piece in copies:
                    if (piece.info.key in later) == is_later:
                        copy_to_host(target, piece.view)
                for key, region in checked:
                    if (key in later) == is_later:
                        self._prints[key, region] = fingerprint(views[key, region])

        self._configs = {name: each.freeze_configs() for name, each in self._companions.items()}
        copy(is_later=False)
        if later:
            watched = [(key, view) for (key, _), view in views.items() if key in later]
            self._copying = workspace.step_guard.hold(partial(copy, is_later=True), watched)

    def streamed_images(self) -> dict[str, ShardFile]:
        """The files that did not fit the budget. Training must wait while they are written."""
        return self._workspace.snapshot.streamed(self._pieces)

    # From here on, nothing reads the live state.

    def held_images(self) -> dict[str, ShardFile]:
        if self._copying:
            self._copying.result()
        state = {STATE: state_shard(self._documents)} if self._documents else {}
        return self._workspace.snapshot.held() | state

    def fingerprints(self) -> dict[int, bytes]:
        return {
            group: b"".join(self._prints[piece] for piece in pieces)
            for group, pieces in self.assignment.checks.items()
        }

    def state_digests(self) -> dict[str, str]:
        return {
            name: "" if is_declared else state_digest(self._documents[name])
            for name, is_declared in self._shareable.items()
        }

    def companion_files(self, model: str) -> Iterator[tuple[str, bytes]]:
        companions = self._companions[model]
        yield from companions.files(self._configs[model])
        if companions.adapters:
            yield from companions.adapters.files(self._gathered, self._prompts.get(model, {}))

    def _add_training_state(self) -> None:
        state = self._workspace.state
        self._optimizers = optimizers = state.optimizers(self._weights)
        self._tensors += [live for optimizer in optimizers for live in optimizer.tensors()]
        for name, value in state.documents(optimizers).items():
            kind, _, key = name.partition("/")
            self._documents[name] = codec.encode(value.state_dict(), f"{kind}[{key!r}]")
            if not belongs_to_rank(value):
                self._shareable[name] = isinstance(value, MainRankState)

    def _companions_of(self, model: str) -> ModelFiles:
        known = self._workspace.companions
        infos = [weight.info for weight in self._weights[model]]
        if model not in known or not known[model].describes(infos):
            known[model] = ModelFiles(self.engines[model].module, infos)
        return known[model]

    def _assigned(self, live: LiveTensor) -> Pieces:
        return [piece for piece in live.pieces if self.assignment.includes(live.info.key, piece[0])]


def _device_of(module: torch.nn.Module) -> torch.device:
    return next(module.parameters()).device
