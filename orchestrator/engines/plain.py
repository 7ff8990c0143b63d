"""Defines the engine for plain modules and DDP, which the other engines refine."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from orchestrator.errors import CheckpointError
from orchestrator.libraries import bitsandbytes, megatron
from orchestrator.libraries.assembly import Assembly, Member
from orchestrator.libraries.optimizers import offloaded_parameters
from orchestrator.libraries.owners import without_unloaded_peft
from orchestrator.libraries.wrappers import unwrap, walk
from orchestrator.tensors.devices import dtype_name
from orchestrator.tensors.info import BUFFER, FROZEN, TRAINABLE, TensorInfo
from orchestrator.tensors.live import LiveTensor, Pieces, Place, declared_place
from orchestrator.tensors.regions import Box, Shape, Span


def cut_whole(tensor: Tensor) -> Pieces:
    return [(_whole_box(tensor.shape), tensor)]


@lru_cache(maxsize=4096)  # each save asks for each tensor
def _whole_box(size: torch.Size) -> Box:
    return Box.whole(tuple(size))


@dataclass(slots=True)
class Holding:
    """How this rank holds a weight.

    `holder` has the values and is what the optimizer steps: the parameter itself, or a flat
    buffer of many. `cut` finds the weight's pieces in it, or in any tensor laid out like it.
    """

    shape: Shape
    holder: Tensor
    cut: Callable[[Tensor], Pieces]
    live_dtype: torch.dtype
    values: Tensor | None = None  # where the values are, if not in `holder`
    cut_statistic: Callable[[Tensor], Pieces] = cut_whole  # for optimizer state of another shape
    is_copy: bool = False  # whether another stage has the same weight, and saves it

    def placed(self, place: Place) -> "Holding":
        """Describe the weight as a part of a larger one."""
        if place.shape is None:
            return self
        return replace(self, shape=place.shape, cut=lambda t: place.move(self.cut(t), self.shape))


@dataclass(slots=True)
class Weight(LiveTensor):
    holding: Holding
    member: Any  # the parameter or buffer, or what stands for it where the engine has flattened it
    is_placed: bool = False  # whether something has said what it is in the whole model
    left_to_others: Pieces | None = None  # in a save, the pieces of a copy

    @property
    def tensor(self) -> Tensor:
        """The tensor that tells the weight's device. Not every engine's member is one."""
        return self.member if isinstance(self.member, Tensor) else self.holding.holder

    @property
    def is_live(self) -> bool:
        """Whether the module's own tensor has the values, so that loading into that is enough."""
        return self.holding.holder is self.member and self.holding.shape == self.member.shape


def cut_span(start: int, length: int, offset: int) -> Callable[[Tensor], Pieces]:
    """Make a `cut` for `length` elements of a weight from `start` on, at `offset` in a buffer."""
    if length <= 0:
        return lambda flat: []
    span = Span(start, start + length)
    return lambda flat: [(span, flat.view(-1)[offset : offset + length])]


class ModelParts(nn.ModuleList):
    """The parts of one model, such as a rank's stages of a pipeline."""


class Engine:
    is_sharded = False  # whether a rank may lack part of a weight; the same on every rank
    takes_gradients = True  # whether accumulation goes on from a `grad` that we assign
    steps_together = False  # whether its optimizer's step is a collective
    is_lazy = False  # whether all ranks must `fetch` before any has pieces

    def __init__(self, model: nn.Module) -> None:
        given = list(model) if isinstance(model, ModelParts) else [model]
        self.parts = [unwrap(part) for part in given]
        # The names of the parameters whose gradients DDP is told not to average.
        self.unsynced = {
            name for part in given for name in vars(part).get("parameters_to_ignore", ())
        }
        self.broadcasts_buffers = not self.unsynced and all(
            vars(part).get("forward_sync_buffers", vars(part).get("broadcast_buffers"))  # of DDP
            for part in given
        )
        self.assembly: Assembly | None = None

    @property
    def module(self) -> nn.Module:
        """All that this rank has of the model, as of the last `weights`."""
        return self.assembly.module if self.assembly else without_unloaded_peft(self.parts[0])

    @torch.no_grad()
    def weights(self, component: str) -> list[Weight]:
        """List parameters and persistent buffers. Only one object under several names is a tie."""
        members, places = self._assemble()
        found: dict[int, Weight] = {}
        for name, tensor, role in members:
            if tied := found.get(identity := id(tensor)):
                tied.info = tied.info._replace(aliases=(*tied.info.aliases, name))
                continue
            try:
                if is_lazy(tensor):
                    raise CheckpointError(
                        "its lazy module is not initialised. Run one forward pass first."
                    )
                holding, place = self.hold(tensor), places.get(identity)
                holding = holding.placed(place) if place else holding
                values = holding.holder if holding.values is None else holding.values
                dtype, live_dtype = dtype_name(values.dtype), dtype_name(holding.live_dtype)
                info = TensorInfo(f"{component}/{name}", role, dtype, holding.shape, live_dtype)
                found[identity] = Weight(info, holding.cut(values), holding, tensor, bool(place))
            except CheckpointError as error:
                raise CheckpointError(f"cannot checkpoint {name!r}: {error}") from None
        return list(found.values())

    def _assemble(self) -> tuple[list[Member], dict[int, Place]]:
        """List the members under their names in the whole model, and the places of some, by id."""
        parts = [without_unloaded_peft(part) for part in self.parts]
        members = [member for part in parts for member in self._members_in(part)]
        places = {id(tensor): place for tensor, place in self._library_places}
        places |= {id(t): place for _, t, _ in members if (place := declared_place(t))}
        names = {key: place.name for key, place in places.items() if place.name}
        self.assembly = None
        is_renamed = names and any(names.get(id(t), name) != name for name, t, _ in members)
        if len(parts) > 1 or is_renamed:
            self.assembly = Assembly(parts, self.members, names)
            members = [*self._members_in(self.assembly.module), *self.assembly.duplicates]
        return members, places

    def _members_in(self, root: nn.Module) -> Iterator[Member]:
        for prefix, module in walk(root):
            for name, tensor, role in self.members(module):
                yield prefix + name, tensor, role

    @cached_property
    def _library_places(self) -> list[tuple[Any, Place]]:
        return [found for part in self.parts for found in self.places_in(part)]

    def places_in(self, part: nn.Module) -> Iterable[tuple[Any, Place]]:
        """Yield the tensors that a library has sharded without DTensor, each with its place."""
        return megatron.places_in(part)

    def members(self, module: nn.Module) -> Iterator[Member]:
        bitsandbytes.unpack(module)
        for name, parameter in module._parameters.items():
            if parameter is not None:
                yield name, parameter, TRAINABLE if parameter.requires_grad else FROZEN
        for name, buffer in module._buffers.items():
            if buffer is not None and name not in module._non_persistent_buffers_set:
                yield name, buffer, BUFFER

    def hold(self, tensor: Any) -> Holding:
        return Holding(_whole_box(tensor.shape).size, tensor, cut_whole, tensor.dtype)

    def check_supported(self) -> None:
        """Refuse, by name, a set-up that could not be saved rightly."""

    def own_optimizer(self) -> Optimizer | None:
        return None

    def own_scheduler(self) -> Any:
        return None

    def is_own_optimizer(self, optimizer: object) -> bool:
        return False

    def holders_by_group(self, optimizer: Optimizer) -> list[list[Tensor]]:
        return [group["params"] for group in optimizer.param_groups]

    def trained_by(self, optimizer: Optimizer) -> Iterable[Tensor]:
        """The parameters that the optimizer was given."""
        offloaded = offloaded_parameters(optimizer)
        return (
            offloaded.get(id(t), t) for group in optimizer.param_groups for t in group["params"]
        )

    def holds_gradients(self) -> bool:
        """Whether the engine is accumulating gradients that the parameters do not show."""
        return False

    def for_part(self, module: nn.Module) -> "Engine | None":
        """Make an engine for further parameters that this one manages, if they need one like it."""
        return None

    def fetch(self, state_of: Callable[[Tensor], Iterable[object]]) -> None:
        """Bring the weights, and the optimizers' state of each holder, within reach."""

    def drop_host_copies(self) -> None:
        """Forget what was fetched."""

    def after_optimizer_load(self) -> None:
        """Bring what derives from the optimizer's state up to date. This follows `after_load`."""

    def after_load(self) -> None:
        """Bring whatever derives from the loaded pieces up to date. May use collectives."""

    def state_dict(self) -> dict[str, Any]:
        """Return the engine's own state, such as its counters."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Load the engine's own state, which another kind of engine may have saved."""
