"""The first step of a restore: list the live state that is to be filled."""

from dataclasses import dataclass

import torch
from torch import Tensor

from orchestrator.state.extras import Stateful
from orchestrator.state.optimizer_set import OptimizerSet
from orchestrator.state.training_state import Models, TrainingState
from orchestrator.tensors.devices import check_holds_values, current_gpu, wait_for_gpus


@dataclass(frozen=True)
class Targets:
    state: TrainingState
    models: Models
    views: list[Tensor]  # of all the weights' pieces
    documents: dict[str, Stateful]
    gpu: torch.device | None  # the training thread's

    @property
    def optimizers(self) -> list[OptimizerSet]:
        return [each for each in self.documents.values() if isinstance(each, OptimizerSet)]


def arrive(state: TrainingState) -> Targets:
    state.refresh()
    return _list(state)


def _list(state: TrainingState) -> Targets:
    models, views = state.models(), []
    for weight in (weight for model in models.values() for weight in model.weights):
        for _, view in weight.pieces:
            check_holds_values(weight.info.key, view)
            views.append(view)
    wait_for_gpus(views)  # loading runs on other threads, and so on other streams
    return Targets(state, models, views, state.documents(state.optimizers(models)), current_gpu())


def transfer(state: TrainingState) -> Targets:
    """For lazy devices, whose pieces are views of host copies."""
    state.refresh()
    state.fetch()
    return _list(state)
