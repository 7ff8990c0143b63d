"""The first step of a restore: list the live state that is to be filled."""

from dataclasses import dataclass

from torch import Tensor

from orchestrator.state.training_state import Stateful, TrainingState, Weights
from orchestrator.tensors.devices import check_holds_values, wait_for_gpus


@dataclass(frozen=True)
class Targets:
    state: TrainingState
    weights: Weights
    views: list[Tensor]  # of all the weights' pieces
    documents: dict[str, Stateful]


def arrive(state: TrainingState) -> Targets:
    weights, views = state.weights(), []
    for weight in (weight for own in weights.values() for weight in own):
        for _, view in weight.pieces:
            check_holds_values(weight.info.key, view)
            views.append(view)
    wait_for_gpus(views)  # loading runs on other threads, and so on other streams
    return Targets(state, weights, views, state.documents(state.optimizers(weights)))


def transfer(state: TrainingState) -> Targets:
    """For lazy devices, whose pieces are views of host copies."""
    state.fetch()
    return arrive(state)
