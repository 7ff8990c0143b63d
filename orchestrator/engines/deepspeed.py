"""DeepSpeed ZeRO, stages 0 to 3. A rank reads and writes its own partitions with no collective.

Trainable weights are saved as their fp32 masters, from which the half-precision ones derive.
DeepSpeed's public accessors gather, or hide where a partition lies, so this file knows its layout.
"""

import copy
from collections.abc import Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from orchestrator.engines.plain import Engine, Holding, Weight, cut_span, cut_whole
from orchestrator.errors import CheckpointError
from orchestrator.libraries import deepspeed
from orchestrator.libraries.wrappers import walk
from orchestrator.tensors.live import Place

_COUNTERS = ("global_steps", "global_samples", "skipped_steps")
_SCALER = ("cur_scale", "cur_iter", "last_overflow_iter", "cur_hysteresis")
_STAGE_3 = "DeepSpeedZeroOptimizer_Stage3"
# For stages 1 and 2: where each optimizer keeps its groups of parameters and their masters.
_FLAT_GROUPS = {
    "DeepSpeedZeroOptimizer": ("bit16_groups", "single_partition_of_fp32_groups"),
    "BF16_Optimizer": ("bf16_groups", "fp32_groups_flat_partition"),
}
_STAGE_0 = (_UNFUSED, _FUSED) = ("FP16_UnfusedOptimizer", "FP16_Optimizer")  # in half precision
_NO_OPTIMIZER = ("NoneType", "DeepSpeedZeRoOffload", "DummyOptim")


def is_managed_by_deepspeed(parameter: Tensor) -> bool:
    return hasattr(parameter, "ds_id") or hasattr(parameter, "_hp_mapping")


class PartitionedEngine(Engine):
    """Counts the parameters of a module that DeepSpeed manages, given without its engine."""

    def hold(self, tensor: Any) -> Holding:
        if not hasattr(tensor, "ds_id"):
            return super().hold(tensor)
        return _stage_3_holding(tensor, tensor.ds_tensor, 0)

    def check_supported(self) -> None:
        raise CheckpointError(
            "this model belongs to DeepSpeed, which keeps the master weights outside it. Pass the "
            "engine that deepspeed.initialize returned."
        )


class DeepSpeedEngine(PartitionedEngine):
    takes_gradients = False
    steps_together = True

    def __init__(self, engine: Any) -> None:
        super().__init__(engine)
        self._engine = engine
        self._zero = engine.optimizer
        self._kind = type(self._zero).__name__
        self._trained: list[Tensor] = []
        self._masters: dict[int, Holding] = {}
        is_sliced = engine.autotp_size() > 1
        self.is_sharded = (
            engine.zero_optimization_stage() > 0 or self._kind in _FLAT_GROUPS or is_sliced
        )

    def check_supported(self) -> None:
        engine = self._engine
        offloads = [engine.zero_offload_optimizer(), engine.zero_offload_param()]
        known = self._kind in (_STAGE_3, *_STAGE_0, *_FLAT_GROUPS, *_NO_OPTIMIZER)
        refused = {
            "NVMe offload": any(offload and offload.device == "nvme" for offload in offloads),
            "partial optimizer offload": self._kind == _STAGE_3 and 0 < self._offload_ratio() < 1,
            "quantized frozen weights": engine.zero_quantized_nontrainable_weights(),
            f"with {self._kind}": not known and self._zero is not engine.basic_optimizer,
        }
        for feature, in_use in refused.items():
            if in_use:
                raise CheckpointError(
                    f"DeepSpeed {feature} is not supported. Use ZeRO stage 1, 2 or 3 without it, "
                    "or save with engine.save_checkpoint."
                )

    def weights(self, component: str) -> list[Weight]:
        found = list(self._find_masters())
        self._trained = [parameter for parameter, _ in found]
        self._masters = {id(parameter): holding for parameter, holding in found}
        return super().weights(component)

    def places_in(self, part: nn.Module) -> Iterable[tuple[Any, Place]]:
        return (*super().places_in(part), *deepspeed.places_in(walk(part)))

    def hold(self, tensor: Any) -> Holding:
        return self._masters.get(id(tensor)) or super().hold(tensor)

    def own_optimizer(self) -> Optimizer | None:
        if self._kind in _NO_OPTIMIZER:
            return None
        is_bare = self._zero is self._engine.basic_optimizer
        optimizer: Optimizer = self._zero if is_bare else self._zero.optimizer
        return optimizer

    def is_own_optimizer(self, optimizer: object) -> bool:
        return optimizer is self._zero or optimizer is self._engine.basic_optimizer

    def own_scheduler(self) -> Any:
        return self._engine.lr_scheduler

    def holders_by_group(self, optimizer: Optimizer) -> list[list[Tensor]]:
        if self._kind != _STAGE_3:
            return super().holders_by_group(optimizer)
        groups: list[list[Tensor]] = [[] for _ in optimizer.param_groups]  # emptied between steps
        for sub_group, flat in enumerate(self._zero.fp32_partitioned_groups_flat):
            groups[self._zero.sub_group_to_group_id[sub_group]].append(flat)
        return groups

    def trained_by(self, optimizer: Optimizer) -> Iterable[Tensor]:
        return self._trained or super().trained_by(optimizer)

    def holds_gradients(self) -> bool:
        engine = self._engine
        if (is_boundary := engine._is_gradient_accumulation_boundary) is not None:
            return not is_boundary  # it was set by hand, as Accelerate does
        return bool(engine.micro_steps % engine.gradient_accumulation_steps())

    def for_part(self, module: nn.Module) -> Engine:
        part = copy.copy(self)
        part.parts = [module]
        return part

    @torch.no_grad()
    def after_load(self) -> None:
        zero = self._zero
        if self._kind == _STAGE_3:
            zero.checkpoint_event_prologue()  # drops gathered copies of the old weights
            self._drop_secondary_partitions()
            for parameter, master in self._find_masters():
                for _, values in master.cut(master.holder):
                    parameter.ds_tensor[: len(values)].copy_(values)
            zero.checkpoint_event_epilogue()
        elif self._kind == "DeepSpeedZeRoOffload":
            zero.partition_all_parameters()
            self._drop_secondary_partitions()
        elif self._kind in _FLAT_GROUPS:
            zero.update_lp_params()
        else:
            for parameter, master in self._find_masters():
                for _, values in master.cut(master.holder):
                    parameter.copy_(values.view(parameter.shape))

    def after_optimizer_load(self) -> None:
        if self._kind in _FLAT_GROUPS:
            # safe_get_full_optimizer_state reads through links that a step would have made.
            self._zero._hp_optimizer_states_linked = False
            if any(
                isinstance(slots, dict) and slots for slots in self._zero.optimizer.state.values()
            ):
                self._zero._lazy_init_hp_params_optimizer_state()

    def state_dict(self) -> dict[str, Any]:
        scaler, autocast = self._loss_scaler(), self._autocast_scaler()
        return {
            "autocast_scaler": autocast.state_dict() if autocast else {},
            "counters": {name: getattr(self._engine, name) for name in _COUNTERS},
            "scaler": {name: getattr(scaler, name) for name in _SCALER if hasattr(scaler, name)},
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        engine = self._engine
        for name in state.get("counters", {}).keys() & _COUNTERS:
            setattr(engine, name, state["counters"][name])
        # DeepSpeed's gradients are not saved, so a resumed run starts a fresh accumulation.
        engine.micro_steps = engine.global_steps * engine.gradient_accumulation_steps()
        if scaler := self._loss_scaler():
            for name in state.get("scaler", {}).keys() & _SCALER:
                setattr(scaler, name, state["scaler"][name])
        if (autocast := self._autocast_scaler()) and state.get("autocast_scaler"):
            autocast.load_state_dict(state["autocast_scaler"])

    def _drop_secondary_partitions(self) -> None:
        """Drop the copies that ZeRO++ gathers from. A step does too, but not for frozen weights."""
        parameters: Iterator[Any] = self._engine.module.parameters()
        for parameter in parameters:
            parameter.ds_secondary_tensor = None

    def _autocast_scaler(self) -> Any:
        of_optimizer = getattr(self._zero, "torch_autocast_gradscaler", None)
        return of_optimizer or self._engine.torch_autocast_z0_gradscaler

    def _loss_scaler(self) -> Any:
        if config := getattr(self._zero, "loss_scale_config", None):  # at stage 0
            return config if config.dynamic_loss_scale else None
        scaler = getattr(self._zero, "loss_scaler", None)
        return scaler if getattr(scaler, "dynamic", False) else None

    def _offload_ratio(self) -> float:
        return float(self._zero.partial_offload) if self._zero.offload_optimizer else 0

    def _find_masters(self) -> Iterator[tuple[Any, Holding]]:
        zero = self._zero
        if self._kind == _STAGE_3:
            for group, flat in zip(
                zero.fp16_groups, zero.fp32_partitioned_groups_flat, strict=True
            ):
                offset = 0
                for parameter in group:
                    yield parameter, _stage_3_holding(parameter, flat, offset)
                    offset += parameter.partition_numel()
        elif self._kind in _FLAT_GROUPS:
            groups, flats = (getattr(zero, name) for name in _FLAT_GROUPS[self._kind])
            for group, flat in zip(groups, flats, strict=True):
                for parameter in group:
                    yield parameter, _fragment_holding(parameter, flat)
        elif self._kind == _UNFUSED:
            for group, masters in zip(zero.fp16_groups, zero.fp32_groups, strict=True):
                for low, master in zip(group, masters, strict=True):
                    yield low, Holding(tuple(low.shape), master, cut_whole, low.dtype)
        elif self._kind == _FUSED:
            for group, flat in zip(zero.fp16_groups, zero.fp32_groups_flat, strict=True):
                offset = 0
                for low in group:
                    cut = cut_span(0, low.numel(), offset)
                    yield low, Holding(tuple(low.shape), flat, cut, low.dtype)
                    offset += low.numel()


def _stage_3_holding(parameter: Any, flat: Tensor, offset: int) -> Holding:
    """Locate this rank's partition. All are of one size, and the last ones end in padding."""
    size = parameter.partition_numel()
    start = size * dist.get_rank(parameter.ds_process_group)
    cut = cut_span(start, min(size, parameter.ds_numel - start), offset)
    return Holding(tuple(parameter.ds_shape), flat, cut, parameter.ds_tensor.dtype)


def _fragment_holding(parameter: nn.Parameter, flat: Tensor) -> Holding:
    cut = cut_span(0, 0, 0)
    if fragment := getattr(parameter, "_hp_mapping", None):
        place = fragment.lp_fragment_address
        cut = cut_span(place.start, place.numel, fragment.hp_fragment_address.start)
    is_tied = getattr(parameter, "ds_pipe_replicated", False)  # to a layer of an earlier stage
    return Holding(tuple(parameter.shape), flat, cut, parameter.dtype, is_copy=is_tied)
