"""`read` and `follow`: the weights of a checkpoint as torch tensors, outside a job."""

from collections.abc import ItemsView, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import timedelta
from functools import cached_property
from math import prod
from operator import index as to_index
from typing import Any

import torch
from torch import Tensor

from orchestrator.errors import (
    CheckpointError,
    DamageError,
    format_names,
    parsing,
    reading,
)
from orchestrator.export.completion import check_complete
from orchestrator.export.following import Update, updates
from orchestrator.export.opening import PUBLISHED, open_resolved
from orchestrator.formats.detect import (
    check_can_be_followed,
    checkpoints_of,
    is_ours,
    read_newest,
)
from orchestrator.formats.foreign import progress, trees
from orchestrator.formats.foreign.progress import SavedOptimizer
from orchestrator.formats.ours.annotations import Annotations
from orchestrator.formats.ours.checkpoint import Checkpoint
from orchestrator.formats.ours.manifest import MANIFEST, Metric
from orchestrator.formats.ours.run import Run, SaveAttempt
from orchestrator.formats.published.versions import VERSION_MANIFEST
from orchestrator.formats.source import Model, Source, select
from orchestrator.reading import optimizers
from orchestrator.restore.upgrade import open_state
from orchestrator.state.codec import Sharded
from orchestrator.state.sharded import children, with_items
from orchestrator.storage import Address, Location, locate
from orchestrator.tensors import dtypes
from orchestrator.tensors.devices import load, raw_array, torch_dtype
from orchestrator.tensors.pieces import CHUNK_BYTES, Readable
from orchestrator.tensors.regions import Box, chunks_of
from orchestrator.util.threads import default_workers, prefetch_map
from orchestrator.util.units import parse_duration


class NotThereError(CheckpointError, KeyError):
    def __str__(self) -> str:
        return str(self.args[0])  # a KeyError would quote it


class OpenedModel:
    """One model of one checkpoint, with the training state that goes with it."""

    def __init__(self, source: Source, model: Model, checkpoint: Checkpoint | None) -> None:
        self.source, self.model, self.checkpoint = source, model, checkpoint
        self.place = source.place

    @classmethod
    def at(
        cls, path_chain: Sequence[Location], model: str | None, option: str = "model="
    ) -> "OpenedModel":
        own = checkpoints_of(path_chain[-1])[0] if is_ours(path_chain[-1]) else None
        checkpoint = Checkpoint(own, hold=True) if own else None
        source = checkpoint.as_source() if checkpoint else open_resolved(path_chain, hold=True)
        is_state_alone = checkpoint and not source.models and model is None
        opened = cls(
            source, Model({}) if is_state_alone else select(source, model, option), checkpoint
        )
        opened.place = path_chain[-1]
        check_complete(source)
        return opened

    @property
    def is_ours(self) -> bool:
        return bool(self.checkpoint) or self.source.format == PUBLISHED

    @contextmanager
    def verified(self) -> Iterator[None]:
        """Verify what the block reads, and tell a pruned checkpoint from a damaged one."""
        try:
            with reading():
                yield
                self.source.verify_reads()
        except DamageError:
            manifest = MANIFEST if self.checkpoint else VERSION_MANIFEST
            if self.is_ours and not (self.place / manifest).is_still_file():
                advice = "Have the job keep more checkpoints, with keep_last"
                raise CheckpointError(
                    f"{self.place} was deleted while it was read. "
                    f"{advice if self.checkpoint else 'Read it again, or use follow()'}."
                ) from None
            raise

    @cached_property
    def step(self) -> int | None:
        with self.verified():
            return progress.step_of(self.source)

    @cached_property
    def optimizers(self) -> list[SavedOptimizer]:
        """The optimizers that train the model, with its names for their parameters."""
        with self.verified():
            if self.checkpoint:
                found = optimizers.of_ours(self.checkpoint, self.model)
            else:
                found = optimizers.of_another_tool(self.source, self.model)
            return [each.with_own_counts() for each in found]

    @property
    def state_names(self) -> list[str]:
        if self.checkpoint:
            return open_state(self.checkpoint).under("state/")
        return [*self.source.state]

    def state(self, name: str) -> Any:
        """Return an entry of the saved state. If it differed by rank, return the first rank's."""
        with self.verified():
            if self.checkpoint and name in self.state_names:
                stored = open_state(self.checkpoint)
                state = stored.read(key := f"state/{name}", [*stored.versions(key), 0][0])
                return _made_whole(state, self.checkpoint)
            if len(named := progress.entries_named(self.source, name)) == 1:
                return loaded(named[0])
        names = format_names(self.state_names) or "none"
        raise NotThereError(f"{self.place} has no state {name!r}; it has: {names}")


def _made_whole(value: Any, checkpoint: Checkpoint) -> Any:
    """Read the tensors that were sharded within an entry of `state=`."""
    if isinstance(value, Sharded):
        with parsing(value.key):
            return loaded(checkpoint.entries[value.key][1])
    return with_items(
        value, ((key, _made_whole(each, checkpoint)) for key, each in children(value))
    )


def loaded(value: Any) -> Any:
    return trees.map_tensors(lambda tensor: load(tensor, Box.whole(tensor.shape)), value)


def read(source: Address, model: str | None = None) -> "Weights":
    """Return the weights of a checkpoint of any format, or of a run's newest finite one.

    `model` chooses among several, or takes the tensors under a prefix.
    """
    opened = read_newest(locate(source), lambda found: OpenedModel.at(found, model), finite=True)
    extra = {name: tensor for name, tensor in opened.model.extra_state().items() if tensor}
    return Weights(opened, {**opened.model.tensors, **extra})


class Weights(Mapping[str, Tensor]):
    """Whole tensors on the CPU, by name. They are verified, and each access makes a copy."""

    def __init__(
        self,
        opened: OpenedModel,
        tensors: Mapping[str, Readable],
        changed: frozenset[str] | None = None,
    ) -> None:
        self._opened, self._tensors = opened, tensors
        # Of a published version, those that differ from the last that `follow` gave. Otherwise all.
        self.changed = frozenset(tensors) if changed is None else changed
        self.path = str(opened.place)

    @property
    def step(self) -> int | None:
        return self._opened.step

    @property
    def metrics(self) -> dict[str, Metric]:
        """Those of the save, with what `annotate` has added by now."""
        if not (checkpoint := self._opened.checkpoint):
            return {}
        commit = SaveAttempt.at(checkpoint.folder)
        added = Annotations(Run(commit.run)).metrics(commit) if commit else {}
        return checkpoint.manifest.metrics | added

    def __getitem__(self, name: str) -> Tensor:
        return self.get_slice(name)[...]

    def __contains__(self, name: object) -> bool:
        return name in self._tensors

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)

    def __repr__(self) -> str:
        return f"<{len(self)} weights of {self.path!r}>"

    def items(self) -> ItemsView[str, Tensor]:
        """Iterate over names and tensors, while the next tensor is read in the background."""
        return _Items(self)

    def get_slice(self, name: str) -> "Slices":
        """Return an object that is indexed like the tensor, and reads only that part."""
        if name not in self._tensors:
            raise self._lacks(name)
        return Slices(self._opened, self._tensors[name])

    def optimizer_state(self, name: str) -> dict[str, Any]:
        """Return `optimizer.state[parameter]` with whole tensors, empty if never stepped."""
        optimizers, tensors = self._opened.optimizers, self._opened.model.tensors
        if not optimizers:
            raise NotThereError(f"{self.path} holds no optimizer for this model")
        tied = [n for n, tensor in tensors.items() if tensor is tensors.get(name)]
        found = [each.state[n] for each in optimizers for n in (name, *tied) if n in each.state]
        if not found and not tied:
            raise self._lacks(name)
        with self._opened.verified():
            return dict(loaded(found[0] if found else {}))

    def state(self, name: str) -> Any:
        """Return what was saved under `name` beside the weights, such as a scheduler's state."""
        return self._opened.state(name)

    def _lacks(self, name: object) -> NotThereError:
        return NotThereError(f"{self.path} has no weight {name!r}; it has {format_names(self)}")


class _Items(ItemsView[str, Tensor]):
    _mapping: Weights

    def __iter__(self) -> Iterator[tuple[str, Tensor]]:
        opened, tensors = self._mapping._opened, self._mapping._tensors
        if not opened.is_ours:  # checking a CRC would read what is half fetched a second time
            return super().__iter__()
        wanted = ((tensor, Box.whole(tensor.shape)) for tensor in tensors.values())
        workers = opened.place.readers(default_workers())
        return zip(tensors, _stream(opened, wanted, workers), strict=True)


class Slices:
    def __init__(self, opened: OpenedModel, tensor: Readable) -> None:
        self._opened, self._tensor = opened, tensor
        self.shape, self.dtype = torch.Size(tensor.shape), torch_dtype(tensor.dtype)

    def get_shape(self) -> list[int]:
        """Return the shape as a list, as a slice of the safetensors library does."""
        return list(self.shape)

    def __getitem__(self, index: Any) -> Tensor:
        parts = list(index) if isinstance(index, tuple) else [index]
        if not all(p is ... or isinstance(p, slice) or hasattr(p, "__index__") for p in parts):
            raise TypeError("a slice takes whole numbers, ranges and `...` alone")
        torch.empty(self.shape, device="meta")[tuple(parts)]  # for torch's errors
        at = next((at for at, part in enumerate(parts) if part is ...), len(parts))
        rest = parts[at + 1 :]
        parts[at:] = [slice(None)] * (len(self.shape) - at - len(rest)) + rest
        box, within = Box.whole(self._tensor.shape), list[Any]()
        for dim, part in enumerate(parts):
            every = range(self.shape[dim])
            taken = every[part] if isinstance(part, slice) else every[to_index(part) :][:1]
            box = box.narrow(dim, *((taken[0], taken[-1] + 1 - taken[0]) if taken else (0, 0)))
            within.append(slice(None, None, taken.step) if isinstance(part, slice) else 0)
        is_large = prod(box.size) * self.dtype.itemsize > CHUNK_BYTES
        workers = self._opened.place.readers(default_workers()) if is_large else 1
        (tensor,) = _stream(self._opened, [(self._tensor, box)], workers)
        return tensor[tuple(within)].contiguous()


def _stream(
    opened: OpenedModel, wanted: Iterable[tuple[Readable, Box]], workers: int
) -> Iterator[Tensor]:
    """Yield the wanted boxes as tensors. Threads read a few chunks ahead, into the next tensor."""

    def jobs() -> Iterator[tuple[Tensor, Readable, Box, Box | None]]:
        for stored, box in wanted:
            result = torch.empty(box.size, dtype=torch_dtype(stored.dtype), device="cpu")
            for chunk in chunks_of(box, CHUNK_BYTES // dtypes.size_of(stored.dtype)):
                yield result, stored, box, chunk
            yield result, stored, box, None

    def run(job: tuple[Tensor, Readable, Box, Box | None]) -> Tensor | None:
        result, stored, box, chunk = job
        if chunk is None:
            return result
        place: Any = (*chunk.slices_in(box), ...)
        stored.fill(chunk, raw_array(result)[place])
        return None

    results = prefetch_map(run, jobs(), workers)
    while True:
        with opened.verified():
            tensor = next((each for each in results if each is not None), None)
        if tensor is None:
            return
        yield tensor


def follow(
    run: Address,
    model: str | None = None,
    *,
    timeout: float | str | timedelta | None = None,
    newest_only: bool = False,
) -> Iterator[Weights]:
    """Yield the newest weights and each later set, named as exported.

    `run` is a run's folder, or one that a job publishes to. It ends once it has waited `timeout`
    seconds. With `newest_only`, a consumer that has fallen behind skips those in between.
    """
    seconds = None if timeout is None else parse_duration("timeout", timeout)
    check_can_be_followed(folder := locate(run))
    return _follow(updates(folder, model, seconds, newest_only, "model="))


def _follow(found: Iterator[Update]) -> Iterator[Weights]:
    for update in found:
        opened = OpenedModel(update.source, update.model, update.checkpoint)
        yield Weights(opened, update.export.main_file.tensors, update.changed)
        del update, opened  # which hold files open
