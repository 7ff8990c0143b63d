"""`consolidate --format dcp`: what `dcp.save` writes for the dicts of `get_state_dict`.

`dcp.save` itself wants every tensor in memory, so this writes chunk by chunk with its classes.
"""

import io
import pickle
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache, partial
from typing import Any

import torch
from torch.distributed.checkpoint import metadata as dcp
from torch.distributed.checkpoint._nested_dict import flatten_state_dict
from torch.distributed.checkpoint.filesystem import CURRENT_DCP_VERSION, _StorageInfo

from orchestrator.errors import CheckpointError, format_names
from orchestrator.export.completion import with_omitted
from orchestrator.export.destination import FiniteCheck, check_nothing_is_lost
from orchestrator.export.opening import open_source
from orchestrator.export.staging import PREFIX, Staging
from orchestrator.formats.containers.values import Opaque
from orchestrator.formats.foreign import progress, trees
from orchestrator.formats.foreign.progress import SavedOptimizer
from orchestrator.formats.source import MASTER, select, usual_model
from orchestrator.reading.optimizers import as_in_memory
from orchestrator.reading.weights import OpenedModel, loaded
from orchestrator.state import slots
from orchestrator.storage import Location, new_token
from orchestrator.tensors import dtypes
from orchestrator.tensors.derived import cast
from orchestrator.tensors.devices import dtype_name, load, raw_array, torch_dtype
from orchestrator.tensors.info import PART
from orchestrator.tensors.pieces import CHUNK_BYTES, Readable, byte_size, zeros
from orchestrator.tensors.regions import Box, chunks_of

_FILES = (_DATA, _METADATA) = ("orchestrator.distcp", ".metadata")
# `dcp.load` wants every setting that the live optimizer has. These are torch's defaults.
_OF_A_PROCESS = {"foreach": None, "fused": None, "capturable": False, "differentiable": False}
_OF_ADAMW = {"amsgrad": False, "maximize": False, "decoupled_weight_decay": True}


class DcpExport:
    def __init__(self, opened: OpenedModel, dtype: str | None, base: Location | None) -> None:
        self._opened, self._base = opened, base and open_source(base)
        model = opened.model
        if self._base and not model.omitted:
            raise CheckpointError("the checkpoint holds all its weights; leave out --base")
        if model.omitted:
            if not self._base:
                raise CheckpointError(
                    "it was saved with save_frozen=False; name the model that it was trained on "
                    "with --base"
                )
            model = with_omitted(model, select(self._base, None))
        model = as_in_memory(model)
        weights = {**model.tensors, **{n: t for n, t in model.extra_state().items() if t}}
        if composite := {name.partition(PART)[0] for name in weights if PART in name}:
            raise CheckpointError(
                f"only the model that saved them can load {format_names(composite)}"
            )
        self.notes = (
            [] if opened.optimizers or not weights else ["it holds no optimizer for this model"]
        )
        optimizer = _optimizer(opened.optimizers, weights)
        state: dict[str, Any] = {"model": {n: cast(t, dtype, n) for n, t in weights.items()}}
        state = state if weights else {}  # `state=` may have an entry of that name
        state |= {"optimizer": optimizer} if opened.optimizers else {}
        state |= {} if opened.step is None else {"step": opened.step}
        models = opened.source.models.items() if opened.model is usual_model(opened.source) else ()
        others = {n: dict(m.tensors) for n, m in models if m is not opened.model and n not in state}
        if others:
            self.notes.append(f"of {format_names(others)}, it takes the weights and no optimizer")
        self.keys = [*(state := others | self._others() | state)]
        self._entries, self._paths = flatten_state_dict(state)
        self.size = sum(byte_size(t) for t in self._entries.values() if trees.is_tensor(t))

    def check_replaces_the_like(self, destination: Location) -> None:
        check_nothing_is_lost(destination, _earlier_output(destination), self._entries)

    def write(self, destination: Location, advance: Callable[[int], None]) -> None:
        finite = FiniteCheck(destination, cache(partial(_earlier_output, destination)))
        staging = Staging(destination, new_token())
        listing = dcp.Metadata({}, self._paths, {}, dcp.StorageMeta(), CURRENT_DCP_VERSION)
        try:
            staging.begin()
            with self._opened.verified():
                staging.write(_DATA, self._chunks(listing, finite, advance))
            if self._base:
                self._base.verify_reads()
            staging.write(_METADATA, [pickle.dumps(listing)])
            staging.publish(_FILES)
        finally:
            staging.discard()

    def _others(self) -> dict[str, Any]:
        """Return all of our own `state=`, or another tool's schedulers and scalers."""
        opened = self._opened
        if opened.checkpoint:
            return {name: opened.state(name) for name in opened.state_names}
        found: dict[str, Any] = {}
        for kind, state in progress.helpers_in(opened.source).values():
            number = sum(name.startswith(kind) for name in found)
            found[f"{kind}_{number}" if number else kind] = loaded(state)
        return found

    def _chunks(
        self, listing: dcp.Metadata, finite: FiniteCheck, advance: Callable[[int], None]
    ) -> Iterator[memoryview]:
        position = 0
        for key, value in self._entries.items():
            listing.state_dict_metadata[key], parts = _described(key, value)
            for start, part in parts:
                if isinstance(part, torch.Tensor) and part.is_floating_point():
                    finite.check(key, raw_array(part), dtype_name(part.dtype))
                torch.save(part, buffer := io.BytesIO())
                place = _StorageInfo(_DATA, position, buffer.tell())
                listing.storage_data[dcp.MetadataIndex(key, start)] = place
                position += buffer.tell()
                yield buffer.getbuffer()
                advance(part.nbytes if trees.is_tensor(value) else 0)


def _described(key: str, value: Any) -> tuple[Any, Iterator[tuple[Sequence[int] | None, Any]]]:
    """Return an entry's DCP metadata, and its chunks with their offsets."""
    if isinstance(value, Opaque):
        raise CheckpointError(f"{key!r} is a {value.class_name}, which only its own code can write")
    if not (is_stored := trees.is_tensor(value)) and not isinstance(value, torch.Tensor):
        return dcp.BytesStorageMetadata(), iter([(None, value)])
    whole = Box.whole(tuple(value.shape))
    boxes = [whole]
    if is_stored and all(whole.size):
        boxes = list(chunks_of(whole, 4 * CHUNK_BYTES // dtypes.size_of(value.dtype)))
    chunks = [dcp.ChunkStorageMetadata(*map(torch.Size, box)) for box in boxes]
    properties = dcp.TensorProperties(torch_dtype(value.dtype) if is_stored else value.dtype)
    parts = ((box.start, load(value, box) if is_stored else value) for box in boxes)
    return dcp.TensorStorageMetadata(properties, torch.Size(whole.size), chunks), parts


def _optimizer(saved: Sequence[SavedOptimizer], weights: dict[str, Any]) -> dict[str, Any]:
    """Join the optimizers as `get_state_dict` does, and put their masters into `weights`."""
    state: dict[Any, Any] = {}
    groups = []
    for optimizer in saved:
        names = {slot for own in optimizer.state.values() for slot in own}
        if optimizer.extras or optimizer.shared_state or any(map(slots.is_packed, names)):
            raise CheckpointError(
                "its optimizer has state that is quantized, tied to one sharding, or not of any "
                "parameter. Restore it in your script, and call dcp.save there."
            )
        for group in optimizer.groups:
            is_adam = "bias_correction" in group.settings  # DeepSpeed's or Apex's
            settings = _OF_A_PROCESS | (_OF_ADAMW if is_adam else {}) | loaded(group.settings)
            if is_adam:  # whose rate is a tensor if it is capturable
                settings["lr"] = float(settings["lr"])
            groups.append(settings | {"params": group.members})
            example = next((optimizer.state[m] for m in group.members if m in optimizer.state), {})
            for name in map(str, group.members):
                own = dict(optimizer.state.get(name) or _unstepped(example, weights[name]))
                weights[name] = own.pop(MASTER, weights[name])
                if isinstance(own.get("step"), int | float):
                    own["step"] = torch.tensor(float(own["step"]))
                state[name] = own
    return {"state": state, "param_groups": groups}


def _unstepped(example: Mapping[str, Any], weight: Readable) -> dict[str, Any]:
    """Make up the state that `get_state_dict` wants of a weight that never had a gradient."""
    if not example.keys() <= {"step", "exp_avg", "exp_avg_sq", "max_exp_avg_sq", "momentum_buffer"}:
        return {}  # zeros may not be how this optimizer starts
    return {slot: 0 if slot == "step" else zeros(weight.dtype, weight.shape) for slot in example}


def _earlier_output(folder: Location) -> dict[str, Readable]:
    with suppress(CheckpointError):  # there is none, or it is damaged
        return dict(open_source(folder).tensors)
    return {}


def check_destination(folder: Location) -> None:
    """Refuse a folder that holds anything but an earlier output of this command."""
    names = {name for name in folder.names() if not name.startswith(PREFIX)}
    if names not in (set(), {_DATA}, set(_FILES)):
        raise CheckpointError(f"{folder} already holds {format_names(names)}; name an empty folder")
