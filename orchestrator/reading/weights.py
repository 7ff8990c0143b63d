"""`read`."""

from collections.abc import ItemsView, Iterable, Iterator, Mapping
from math import prod
from operator import index as to_index
from typing import Any

import torch
from torch import Tensor

from orchestrator.errors import format_names
from orchestrator.formats.detect import read_newest
from orchestrator.reading.opened import NotThereError, Opened, loaded
from orchestrator.storage import Address, locate
from orchestrator.tensors import dtypes
from orchestrator.tensors.devices import raw_array, torch_dtype
from orchestrator.tensors.pieces import CHUNK_BYTES, Readable
from orchestrator.tensors.regions import Box, chunks_of
from orchestrator.util.threads import default_workers, prefetch_map


def read(source: Address, model: str | None = None) -> "Weights":
    """The weights of a checkpoint of any format or, of a run, the newest finite one.

    `model` chooses among several, or takes the tensors under a prefix.
    """
    opened = read_newest(locate(source), lambda found: Opened(found, model), finite=True)
    extra = {name: tensor for name, tensor in opened.model.extra_state().items() if tensor}
    return Weights(opened, {**opened.model.tensors, **extra})


class Weights(Mapping[str, Tensor]):
    """Whole tensors on the CPU, by name. Each access reads and verifies anew."""

    def __init__(self, opened: Opened, tensors: Mapping[str, Readable]) -> None:
        self._opened, self._tensors = opened, tensors
        self.path = str(opened.place)

    @property
    def step(self) -> int | None:
        return self._opened.step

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
        """One tensor after another, while the next is being read."""
        return _Items(self)

    def get_slice(self, name: str) -> "Slices":
        """Index it as the tensor, to read only that part."""
        if name not in self._tensors:
            raise self._lacks(name)
        return Slices(self._opened, self._tensors[name])

    def optimizer_state(self, name: str) -> dict[str, Any]:
        """As `optimizer.state[parameter]`, with whole tensors. Empty if it was never stepped."""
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
        """What was saved under this name beside the weights, such as a scheduler's state dict."""
        return self._opened.state(name)

    def _lacks(self, name: object) -> NotThereError:
        return NotThereError(f"{self.path} has no weight {name!r}; it has {format_names(self)}")


class _Items(ItemsView[str, Tensor]):
    _mapping: Weights

    def __iter__(self) -> Iterator[tuple[str, Tensor]]:
        opened, tensors = self._mapping._opened, self._mapping._tensors
        if not opened.checkpoint:  # checking a CRC would read what is half fetched a second time
            return super().__iter__()
        wanted = ((tensor, Box.whole(tensor.shape)) for tensor in tensors.values())
        return zip(
            tensors, _stream(opened, wanted, opened.place.readers(default_workers())), strict=True
        )


class Slices:
    def __init__(self, opened: Opened, tensor: Readable) -> None:
        self._opened, self._tensor = opened, tensor
        self.shape, self.dtype = torch.Size(tensor.shape), torch_dtype(tensor.dtype)

    def get_shape(self) -> list[int]:
        """As in safetensors."""
        return list(self.shape)

    def __getitem__(self, index: Any) -> Tensor:
        parts = list(index) if isinstance(index, tuple) else [index]
        if not all(
            part is ... or isinstance(part, slice) or hasattr(part, "__index__") for part in parts
        ):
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
    opened: Opened, wanted: Iterable[tuple[Readable, Box]], workers: int
) -> Iterator[Tensor]:
    """Threads read a few chunks ahead, across the ends of tensors."""

    def jobs() -> Iterator[tuple[Tensor, Readable, Box, Box | None]]:
        for stored, box in wanted:
            room = torch.empty(box.size, dtype=torch_dtype(stored.dtype), device="cpu")
            for chunk in chunks_of(box, CHUNK_BYTES // dtypes.size_of(stored.dtype)):
                yield room, stored, box, chunk
            yield room, stored, box, None

    def run(job: tuple[Tensor, Readable, Box, Box | None]) -> Tensor | None:
        room, stored, box, chunk = job
        if chunk is None:
            return room
        place: Any = (*chunk.slices_in(box), ...)
        stored.fill(chunk, raw_array(room)[place])
        return None

    results = prefetch_map(run, jobs(), workers)
    while True:
        with opened.verified():
            tensor = next((each for each in results if each is not None), None)
        if tensor is None:
            return
        yield tensor
