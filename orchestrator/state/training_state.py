"""Sorts everything that a Checkpointer was given into models, optimizers and the rest."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils._pytree import tree_leaves

from orchestrator.control.models import Traits
from orchestrator.control.world import CALLERS, group_in
from orchestrator.engines import as_module, engine_for
from orchestrator.engines.plain import Engine, ModelParts, Weight
from orchestrator.errors import CheckpointError, describe, format_names
from orchestrator.libraries.owners import has_adapters, learns_prompts, writes_own_folder
from orchestrator.libraries.wrappers import has_hooks, is_a, unwrap
from orchestrator.state.accumulation import (
    GRADIENTS,
    Accumulation,
    PendingGradients,
    has_own_signal_handler,
)
from orchestrator.state.buffers import OwnBuffers, UnsavedBuffers
from orchestrator.state.divergence import Baseline
from orchestrator.state.extras import Listed, Stateful, as_stateful, gpus_of
from orchestrator.state.generators import RandomState
from orchestrator.state.given import Given, Named, in_group
from orchestrator.state.module import ModuleState
from orchestrator.state.optimizer import OptimizerState
from orchestrator.state.optimizer_dict import (
    Parts,
    has_own_state_dict,
    is_optimizer,
    leaving_unstepped,
    read_parts,
)
from orchestrator.state.optimizer_set import OptimizerSet
from orchestrator.state.placement import distinct_gpus
from orchestrator.tensors.info import TRAINABLE

RNG = "rng"
# The model that we make of the parameters that only an optimizer holds.
LOOSE = "optimizer-parameters"

Models = dict[str, ModuleState]
Paired = list[tuple[Any, Engine]]  # optimizers, each with the engine that knows its parameters


class TrainingState:
    def __init__(self, given: Mapping[str, Given]) -> None:
        """`given` is by group. It has several only in a worker that has attached several names."""
        self.given = given
        self.job_models: Mapping[str, Traits] | None = None  # where ranks hold different ones
        self.engines: dict[str, Engine] = {}
        self.extras: dict[str, Stateful] = {}
        self._engines_by_parts: dict[tuple[Any, ...], Engine] = {}  # a name comes first
        self._fetched: dict[int, Parts] = {}
        self.unsaved_buffers: dict[str, UnsavedBuffers] = defaultdict(UnsavedBuffers)
        self.own_buffers: dict[str, OwnBuffers] = defaultdict(OwnBuffers)
        self.accumulation = Accumulation()
        self.baseline = Baseline()
        self.rng = RandomState()
        self.gpus: list[torch.device] = []  # the models' or, if those have none, the other state's
        self.refresh()

    def refresh(self) -> None:
        """Look again at the dicts and lists that were given, whose entries may have changed."""
        models, optimizers, state = Named.of(self.given)
        models = {name: as_module(each) for name, each in models.items()}
        main_models, extras = list(models), dict[str, Stateful]()
        # With the model inside some Stateful, only the optimizer's own dict has the weights' names.
        has_modules = bool(models) or any(isinstance(each, nn.Module) for each in state.values())
        for name, value in state.items():
            is_taken_apart = isinstance(value, Optimizer) and (
                has_modules or not has_own_state_dict(value)
            )
            if is_taken_apart or isinstance(value, nn.Module):
                kind = models if isinstance(value, nn.Module) else optimizers
                if name in kind:
                    raise CheckpointError(f"state[{name!r}] has the name of a model or optimizer")
                kind[name] = value
            else:
                extras[name] = as_stateful(name, value, self.extras.get(name))

        engines = self._engines_for(models)
        paired = _pair_with_engines(optimizers, engines)
        reserved = {"optimizer", *(f"optimizer.{name}" for name in paired)}
        if clash := [name for name in engines if name in reserved or _is_loose(name)]:
            raise CheckpointError(f"a model cannot be called {format_names(clash)}")
        self._main_models, self.extras, self._optimizers = main_models, extras, paired
        self.engines = engines
        self._adopt_schedulers()
        for listed in (extra for extra in self.extras.values() if isinstance(extra, Listed)):
            listed.order_like(self.torch_optimizers)

    @property
    def torch_optimizers(self) -> list[Any]:
        return [optimizer for optimizer, _ in self._each_optimizer()]

    @property
    def is_lazy(self) -> bool:
        """Whether some rank of the job has to fetch its state from a lazy device."""
        models = self.job_models or self.engines
        return any(each.is_lazy for each in models.values())

    @property
    def main_models(self) -> list[str]:
        """The job's models, without those that were given in `state`."""
        if self.job_models is None:
            return self._main_models
        return [name for name, traits in self.job_models.items() if traits.is_main]

    def traits(self) -> Mapping[str, Traits]:
        """Describe the job's models. A driver and its workers go by what they told on opening."""
        return self.own_traits() if self.job_models is None else self.job_models

    def own_traits(self) -> dict[str, Traits]:
        return {
            name: Traits(
                name in self._main_models,
                engine.is_lazy,
                is_adapted := has_adapters(engine.module),
                is_adapted and learns_prompts(engine.module),
                writes_own_folder(engine.module),
            )
            for name, engine in self.engines.items()
        }

    @property
    def has_one_optimizer(self) -> bool:
        """Whether it needs no name of its own. A worker cannot tell what the others have."""
        return len(self._optimizers) == 1 and CALLERS in self.given

    def only(self, group: str) -> "TrainingState":
        """See one group's state alone. Processes outside that group then hold nothing."""
        state = TrainingState({group: self.given[group]} if group in self.given else {})
        state.job_models = self._traits_of(group)
        return state

    def as_whole_job(self, group: str) -> "TrainingState":
        """See one group's state under the names that it would have in a job of its own."""
        given, models = self.given.get(group), self._traits_of(group).items()
        state = TrainingState({CALLERS: given.with_name(group)} if given else {})
        state.job_models = {name.removeprefix(f"{group}."): traits for name, traits in models}
        return state

    def group_of(self, name: str) -> str:
        """Find the group that a model, an optimizer or an entry of `state=` was given for."""
        return CALLERS if CALLERS in self.given else group_in(name)

    def watch_gradients(self) -> None:
        """Update `accumulation`. This runs at every step, where a `refresh` would cost too much."""
        _, given, state = Named.of(self.given)
        in_state = (value for value in state.values() if isinstance(value, Optimizer))
        optimizers = [*tree_leaves([*given.values()]), *in_state]
        self.accumulation.watch(self.engines.values(), optimizers, state.values())

    def count_steps(self) -> int | None:
        """Count the optimizer's steps since the last save, if the ranks must compare them.

        A program's signal handler may save before the step on one rank, and after it on another.
        Replicas would then be seen to differ, but shards would not.
        """
        steps = self.accumulation.take_steps()
        is_sharded = any(e.is_sharded and not e.steps_together for e in self.engines.values())
        return steps if is_sharded and has_own_signal_handler() else None

    def inspect(self) -> Models:
        """On opening: refuse what a save would refuse, and take a first look at the buffers."""
        for name, engine in list(self.engines.items()):
            try:
                ModuleState(name, engine, is_for_save=False)
            except CheckpointError:
                raise
            except Exception as error:
                raise CheckpointError(
                    f"the state_dict() of {name!r} fails ({describe(error)}). Fix that method. "
                    "Under FSDP1, ZeRO-3 and XLA, it must work with weights on the meta device."
                ) from error
        models = self.models()
        with leaving_unstepped(self.torch_optimizers):
            self.optimizers(models)
        for name, model in models.items():
            self.unsaved_buffers[name].reset(model.modules)
            self.own_buffers[name].reset(model.weights)
        return models

    def fetch(self, only: str | None = None) -> None:
        """Copy a lazy device's state, or `only` one model's weights, to the host, collectively."""
        state: dict[int, list[Any]] = defaultdict(list)
        for optimizer, engine in () if only else self._each_optimizer():
            groups = engine.holders_by_group(optimizer)
            self._fetched[id(optimizer)] = parts = read_parts(optimizer, groups)
            for holder, slots in zip(chain(*groups), parts.slots, strict=True):
                state[id(holder)] += tree_leaves(slots)
        for name, engine in self.engines.items():
            if only in (None, name):
                engine.fetch(lambda holder: state[id(holder)])

    def drop_host_copies(self) -> None:
        self._fetched = {}
        for engine in self.engines.values():
            engine.drop_host_copies()

    def model(self, name: str, is_for_save: bool = False) -> ModuleState:
        return ModuleState(name, self.engines[name], is_for_save)

    def models(self, is_for_save: bool = False) -> Models:
        models = {
            name: self.model(name, is_for_save) for name in self.engines if not _is_loose(name)
        }
        if is_for_save and any(model.left_out for model in models.values()):
            trained = {id(t) for each, e in self._each_optimizer() for t in e.trained_by(each)}
            for model in models.values():
                model.keep(trained)
        for group in self.given:
            if loose := self._find_loose_parameters(models, group):
                name = in_group(group, LOOSE)
                models[name] = ModuleState(name, loose, is_for_save)
        self._find_gpus(models)
        return models

    def optimizers(self, models: Models) -> list[OptimizerSet]:
        # A module that two models share is trained under the first of its names.
        owned: dict[tuple[int, Any], Weight] = {}
        for weight in _members(models) if self._optimizers else ():
            holding = weight.holding
            is_flat = tuple(holding.holder.shape) != holding.shape
            owned.setdefault((id(holding.holder), is_flat and weight.info.key), weight)

        def view(name: str, optimizer: Any, engine: Engine) -> OptimizerState:
            groups = engine.holders_by_group(optimizer)
            parts = self._fetched.get(id(optimizer)) or read_parts(optimizer, groups)
            return OptimizerState(name, optimizer, groups, parts, list(owned.values()))

        sets = []
        for given, listed in self._optimizers.items():
            name = "optimizer" if self.has_one_optimizer else f"optimizer.{given}"
            sets.append(OptimizerSet(name, given, [view(name, *each) for each in listed]))
        return sets

    def statefuls(self, optimizers: list[OptimizerSet]) -> dict[str, Stateful]:
        """List the owners of non-tensor state. RNG is last, since the others may draw from it."""
        if not self.given:
            return {}
        return {
            **{f"engine/{name}": e for name, e in self.engines.items() if not _is_loose(name)},
            **{f"optimizer/{optimizer.name}": optimizer for optimizer in optimizers},
            **{f"state/{name}": value for name, value in self.extras.items()},
            GRADIENTS: PendingGradients(self.accumulation, self.engines),
            RNG: self.rng,
        }

    def _traits_of(self, group: str) -> dict[str, Traits]:
        return {name: each for name, each in self.traits().items() if group_in(name) == group}

    def _find_gpus(self, models: Models) -> None:
        """Look anew at each call, since the state may have moved."""
        own = distinct_gpus(_devices_of(models.values()))
        others = distinct_gpus(gpu for each in self.extras.values() for gpu in gpus_of(each))
        on_xla = any(engine.is_lazy for engine in self.engines.values())
        self.rng.follow(own, [gpu for gpu in others if gpu not in own], on_xla)
        self.gpus = own or others

    def _find_loose_parameters(self, models: Models, group: str) -> Engine | None:
        trained = {
            id(tensor): (name, tensor, engine)
            for name, listed in self._optimizers.items()
            for optimizer, engine in listed
            for tensor in engine.trained_by(optimizer)
        }
        members = _members(models) if trained else ()
        known = {id(each) for w in members for each in (w.member, w.holding.holder)}
        unknown = (found for key, found in trained.items() if key not in known)
        loose = [found for found in unknown if self.group_of(found[0]) == group]
        before = self.engines.pop(name := in_group(group, LOOSE), None)
        if not loose:
            return None
        _check_not_stale(
            loose, (w for w in _members(models) if id(w.holding.holder) not in trained)
        )
        module: Any = nn.Module()
        module._parameters.update({str(n): tensor for n, (_, tensor, _) in enumerate(loose)})
        if before and [*map(id, before.module.parameters())] == [*map(id, module.parameters())]:
            self.engines[name] = before  # with what it has fetched
        else:
            self.engines[name] = loose[0][2].for_part(module) or engine_for(module)
        return self.engines[name]

    def _engines_for(self, models: Mapping[str, nn.Module]) -> dict[str, Engine]:
        known, engines, by_parts = self._engines_by_parts, {}, {}
        for name, module in models.items():
            parts = (*module,) if isinstance(module, ModelParts) else (module,)
            if not (engine := known.get((name, *parts))):
                (engine := engine_for(module)).check_supported()
                _check_hooks_on_wrappers(name, module)
            engines[name] = by_parts[name, *parts] = engine
        self._engines_by_parts = by_parts
        return engines

    def _each_optimizer(self) -> Paired:
        return list(chain(*self._optimizers.values()))

    def _adopt_schedulers(self) -> None:
        """Add a DeepSpeed engine's scheduler under the name that users of other engines give."""
        for name, engine in self.engines.items():
            scheduler = engine.own_scheduler()
            if scheduler and not any(scheduler is extra for extra in self.extras.values()):
                usual = in_group(self.group_of(name), "scheduler")
                self.extras[f"{usual}.{name}" if usual in self.extras else usual] = scheduler


def devices_of(models: Iterable[ModuleState]) -> str:
    """Name the models' devices, such as `cuda:0`, or `cpu+cuda:0` with some weights offloaded."""
    return "+".join(sorted(map(str, set(_devices_of(models))))) or "cpu"


def _devices_of(models: Iterable[ModuleState]) -> list[torch.device]:
    return [weight.tensor.device for model in models for weight in model.members]


def _pair_with_engines(given: dict[str, Any], engines: dict[str, Engine]) -> dict[str, Paired]:
    paired = {name: [(own, e)] for name, e in engines.items() if (own := e.own_optimizer())}
    for name, listed in given.items():
        for optimizer in listed if isinstance(listed, list | tuple) else [listed]:
            while is_a(optimizer, "accelerate.optimizer", "AcceleratedOptimizer"):
                optimizer = optimizer.optimizer
            if any(engine.is_own_optimizer(optimizer) for engine in engines.values()):
                continue
            is_deepspeeds = is_a(
                optimizer, "deepspeed.runtime.base_optimizer", "DeepSpeedOptimizer"
            )
            if not is_optimizer(optimizer) or is_deepspeeds:
                kind = type(optimizer).__name__
                raise CheckpointError(f"{kind} is not a supported optimizer")
            if name in engines and engines[name].own_optimizer():
                raise CheckpointError(f"the DeepSpeed engine {name!r} brings its own optimizer")
            paired.setdefault(name, []).append((optimizer, Engine(nn.Module())))
    return paired


def _is_loose(model: str) -> bool:
    return model.rpartition(".")[2] == LOOSE


def _members(models: Models) -> Iterable[Weight]:
    return chain.from_iterable(model.members for model in models.values())


def _check_not_stale(loose: list[tuple[str, Tensor, Engine]], others: Iterable[Weight]) -> None:
    """Refuse an optimizer that was built before sharding or `to_empty` replaced its parameters."""
    untrained = {weight.info.shape for weight in others if weight.info.role == TRAINABLE}
    for name, tensor, engine in loose:
        if tensor.ndim and tensor.shape in untrained and not engine.own_optimizer():
            raise CheckpointError(
                f"{name!r} has a parameter of shape {list(tensor.shape)} that belongs to none of "
                "the models, while a parameter of that shape in the models is untrained. Build the "
                "optimizer after sharding, and pass every module that it trains."
            )


def _check_hooks_on_wrappers(name: str, model: nn.Module) -> None:
    for module in model.modules():
        is_xlas = type(module).__name__ == "XlaFlattenParamsWrapper"  # it has hooks of its own
        if unwrap(module) is not module and has_hooks(module) and not is_xlas:
            raise CheckpointError(
                f"{name!r} has state dict hooks on a {type(module).__name__}, which would not be "
                "run. Register them on the module that it wraps, or drop those that only strip the "
                "wrapper's prefix."
            )
