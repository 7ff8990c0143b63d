"""Everything that a Checkpointer was given, sorted into models, optimizers and the rest."""

from collections.abc import Mapping
from typing import Any, Protocol, runtime_checkable

from torch import nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from orchestrator.engines import engine_for
from orchestrator.engines.plain import Engine, Weight
from orchestrator.errors import CheckpointError, format_names
from orchestrator.libraries.wrappers import is_a
from orchestrator.state.optimizer import OptimizerState
from orchestrator.state.rng import RandomState

RNG = "rng"

Weights = dict[str, list[Weight]]  # by component


@runtime_checkable
class Stateful(Protocol):
    def state_dict(self) -> Any: ...

    def load_state_dict(self, state: Any, /) -> Any: ...


class MainRankState:
    """A base class for objects in `state=` whose differences between ranks do not matter.

    At another world size, every rank then gets rank 0's, where it would otherwise start afresh.
    """


class TrainingState:
    def __init__(self, model: Any, optimizer: Any, state: Mapping[str, Any]) -> None:
        if not isinstance(state, Mapping):
            raise CheckpointError("state must be a dict, such as {'scheduler': scheduler}")
        models = dict(model) if isinstance(model, Mapping) else {"model": model}
        given = optimizer if isinstance(optimizer, Mapping) else {"optimizer": optimizer}
        optimizers = {name: value for name, value in given.items() if value is not None}
        for name in (*models, *optimizers, *state):
            if not isinstance(name, str) or not name or "/" in name:
                raise CheckpointError(f"the name {name!r} must be text without a slash")
        if not models:
            raise CheckpointError("the dict of models is empty")
        self.main_models = list(models)
        self.extras: dict[str, Stateful] = {}
        for name, value in state.items():
            kind: dict[str, Any] = self.extras
            if isinstance(value, nn.Module | Optimizer):
                kind = models if isinstance(value, nn.Module) else optimizers
            elif not isinstance(value, Stateful):
                raise CheckpointError(
                    f"state[{name!r}] is a {type(value).__name__}, which lacks state_dict() and "
                    "load_state_dict()"
                )
            if name in kind:
                raise CheckpointError(f"state[{name!r}] has the name of a model or optimizer")
            kind[name] = value

        self.engines = {name: engine_for(module) for name, module in models.items()}
        for engine in self.engines.values():
            engine.check_supported()
        self._optimizers = self._pair_with_engines(optimizers)
        if clash := self.engines.keys() & self._optimizers.keys():
            raise CheckpointError(f"a model cannot be called {format_names(clash)}")
        self._adopt_schedulers()
        self.rng = RandomState(on_xla=self.is_lazy)

    @property
    def torch_optimizers(self) -> list[Optimizer]:
        return [optimizer for optimizer, _ in self._optimizers.values()]

    @property
    def is_lazy(self) -> bool:
        return any(engine.is_lazy for engine in self.engines.values())

    def fetch(self, only: str | None = None) -> None:
        """Collective. With `only`, for that model's weights alone."""
        for name, engine in self.engines.items():
            if only in (None, name):
                engine.fetch([] if only else self.torch_optimizers)

    def drop_host_copies(self) -> None:
        for engine in self.engines.values():
            engine.drop_host_copies()

    def weights(self) -> Weights:
        return {name: engine.weights(name) for name, engine in self.engines.items()}

    def optimizers(self, weights: Weights) -> list[OptimizerState]:
        # A module that two models share is trained under the first of its names.
        owned: dict[tuple[int, Any], Weight] = {}
        for weight in (weight for group in weights.values() for weight in group):
            holding = weight.holding
            is_flat = tuple(holding.holder.shape) != holding.shape
            owned.setdefault((id(holding.holder), is_flat and weight.info.key), weight)
        return [
            OptimizerState(name, optimizer, engine, list(owned.values()))
            for name, (optimizer, engine) in self._optimizers.items()
        ]

    def documents(self, optimizers: list[OptimizerState]) -> dict[str, Stateful]:
        """All that is saved whole by each rank. RNG is last: the others may draw from it."""
        return {
            **{f"engine/{name}": engine for name, engine in self.engines.items()},
            **{f"optimizer/{optimizer.name}": optimizer for optimizer in optimizers},
            **{f"state/{name}": value for name, value in self.extras.items()},
            RNG: self.rng,
        }

    def _pair_with_engines(self, given: dict[str, Any]) -> dict[str, tuple[Optimizer, Engine]]:
        engines = self.engines
        paired = {name: (own, e) for name, e in engines.items() if (own := e.own_optimizer())}
        for name, optimizer in given.items():
            while is_a(optimizer, "accelerate.optimizer", "AcceleratedOptimizer"):
                optimizer = optimizer.optimizer
            if any(engine.is_own_optimizer(optimizer) for engine in engines.values()):
                continue
            if not isinstance(optimizer, Optimizer) or is_a(
                optimizer, "torch.distributed.optim", "ZeroRedundancyOptimizer"
            ):
                raise CheckpointError(f"{type(optimizer).__name__} is not a supported optimizer")
            if name in paired:
                raise CheckpointError(f"the DeepSpeed engine {name!r} brings its own optimizer")
            paired[name] = (optimizer, Engine(nn.Module()))
        if len(paired) == 1:
            return {"optimizer": next(iter(paired.values()))}
        return {f"optimizer.{name}": pair for name, pair in paired.items()}

    def _adopt_schedulers(self) -> None:
        """A DeepSpeed engine's scheduler goes under the name that other engines' users give."""
        for name, engine in self.engines.items():
            scheduler = engine.own_scheduler()
            if scheduler and not any(scheduler is extra for extra in self.extras.values()):
                taken = "scheduler" in self.extras
                self.extras[f"scheduler.{name}" if taken else "scheduler"] = scheduler


def belongs_to_rank(value: object) -> bool:
    """State that means something else at another world size, even if all ranks had the same."""
    return isinstance(value, DataLoader | RandomState)


def load_document(value: Stateful, state: Any) -> None:
    value.load_state_dict(state)
    if isinstance(value, DataLoader):
        # StatefulDataLoader draws a seed when it rebuilds its iterator. This makes it do so now,
        # before the RNG is restored, and not in the first step.
        value.state_dict()
