"""What a rank reuses from one save to the next."""

import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from orchestrator.control.world import RankInfo
from orchestrator.errors import CheckpointError
from orchestrator.libraries.model_files import (
    ModelFiles,
    Outline,
    TokenizerFiles,
    import_libraries_of,
)
from orchestrator.run.calls import SET_A_FLAG
from orchestrator.run.experts import ExpertSamples
from orchestrator.run.opening import Introduction
from orchestrator.save.assignment import PURPOSES, PlanCache
from orchestrator.save.buffer import BufferPool
from orchestrator.save.estimate import SizeEstimate
from orchestrator.save.overlap import StepGuard
from orchestrator.state.frozen import FrozenWeights
from orchestrator.state.given import Given
from orchestrator.state.module import ModuleState
from orchestrator.state.replicas import sample_experts
from orchestrator.state.training_state import TrainingState, devices_of
from orchestrator.tensors.host_memory import gpu_to_pin_for, prepare_staging
from orchestrator.util import memory
from orchestrator.util.units import parse_size


@dataclass(frozen=True)
class StagingOptions:
    """How the live state is copied to the host."""

    saves_frozen: bool = True
    overlap: bool = False
    memory_budget: int | None = None

    @classmethod
    def parse(cls, save_frozen: Any, overlap: Any, memory_budget: Any) -> "StagingOptions":
        budget = None if memory_budget is None else parse_size(memory_budget)
        return cls(bool(save_frozen), cls(memory_budget=budget).overlaps(overlap), budget)

    def overlaps(self, wanted: bool | None) -> bool:
        """Whether a call overlaps its copy with training, given its own argument."""
        if wanted and self.memory_budget is not None:
            raise CheckpointError(
                "overlap=True needs memory for a copy of the whole state; leave out memory_budget"
            )
        return self.overlap if wanted is None else bool(wanted)


class Workspace:
    def __init__(
        self,
        state: TrainingState,
        tokenizer: Any,
        options: StagingOptions,
        ranks: int,
        estimate: SizeEstimate,
    ) -> None:
        self.state, self.options, self.ranks, self._estimate = state, options, ranks, estimate
        self.frozen = None if options.saves_frozen else FrozenWeights(state)
        self.tokenizer = TokenizerFiles(tokenizer)
        self.buffers = BufferPool(options.memory_budget)
        # Apart, so that publishing never waits for a save, which may hold its buffer for minutes.
        self.weight_buffers = BufferPool(options.memory_budget)
        self.step_guard = StepGuard()
        # An export has other tensors than a save, and a snapshot may overtake a save.
        self.plan_caches = {purpose: PlanCache() for purpose in PURPOSES}
        self._model_files: dict[str, ModelFiles] = {}

    def begin(self, call: str) -> float:
        """Check that the state can be copied now, and return the time."""
        if self.state.accumulation.is_in_step():
            raise CheckpointError(
                f"{call}() was called in the middle of the optimizer's step, or after a step that "
                f"raised. {SET_A_FLAG}"
            )
        return time.monotonic()

    def model_files(self, model: ModuleState, outline: Outline) -> ModelFiles:
        known = self._model_files
        if model.name not in known or not known[model.name].describes(model.engine.module, outline):
            known[model.name] = ModelFiles(model.engine.module, outline)
        return known[model.name]

    def watch_optimizers(self) -> None:
        for optimizer in self.state.torch_optimizers if self.options.overlap else ():
            self.step_guard.watch(optimizer)  # before the first steps make CUDA graphs
        self.state.watch_gradients()

    def prepare_buffers(self, buffers: int, is_shared: bool, ranks_on_node: int) -> None:
        """Begin to allocate the memory that the first snapshots will need, pinned for a GPU."""
        if self.buffers.is_in_use:
            return
        modules = (engine.module for engine in self.state.engines.values())
        if gpu := gpu_to_pin_for(each for module in modules for each in module.parameters()):
            prepare_staging(gpu)
        elif not self.state.torch_optimizers:
            return  # the job may only restore, and its first save has nothing to pin
        size = self._estimate.size(self.state.torch_optimizers)
        # An estimate must not run the node out of memory. A snapshot would say what it lacks.
        if buffers * size * ranks_on_node < memory.total_and_free()[1] / 2:
            self.buffers.reserve(buffers, size, is_shared, gpu)

    def close(self) -> None:
        self.step_guard.remove()
        self.state.accumulation.close()


def open_workspace(
    given: Mapping[str, Given],
    tokenizer: Any,
    options: StagingOptions,
    settings: tuple[object, ...],
    rank: RankInfo,
) -> tuple[Workspace, Introduction]:
    """The first step of opening a Checkpointer. It refuses what a save would refuse."""
    state = TrainingState(given)
    models = state.inspect().values()
    for model in models:
        import_libraries_of(model.engine.module)
    samples = ExpertSamples(*sample_experts(models, rank.index))
    own = Introduction(samples, devices_of(models), settings, state.own_traits())
    to_write = tokenizer if rank.index == rank.main else None
    estimate = SizeEstimate.of(models, rank.group_size, options.saves_frozen)
    return Workspace(state, to_write, options, rank.group_size, estimate), own
