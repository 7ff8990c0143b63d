"""Tells how far a `StatefulDataLoader` is through its epoch, in terms that hold at any world size.

A `DistributedSampler` deals one order out to the ranks in turn. So when each rank has taken as many
samples, all together have taken a prefix of that order, which other ranks can go on from.
"""

from copy import deepcopy
from typing import Any, NamedTuple

from torch.utils.data import BatchSampler, DistributedSampler, SequentialSampler

from orchestrator.errors import CheckpointError
from orchestrator.libraries.wrappers import is_a

_TORCHDATA = "torchdata.stateful_dataloader"
_DEALERS = (DistributedSampler.__module__, f"{_TORCHDATA}.sampler")
# Keys in the state dicts of torchdata's loaders and samplers, and of datasets' streams.
_POSITIONS = {"_sampler_iter_yielded", "yielded", "examples_iterable"}


class Layout(NamedTuple):
    """How a loader goes through its data. Under an `ElasticSampler`, a sample is a whole step."""

    samples: int
    seed: int | None  # None if it does not shuffle
    replicas: int
    batch_size: int
    workers: int
    is_elastic: bool = False


class Position(NamedTuple):
    layout: Layout
    epoch: int | None
    taken: int  # samples, by each replica
    is_at_end: bool  # no batch is left
    is_finished: bool  # the loop has seen that, and the next one begins anew


class Placed(NamedTuple):
    """What a live loader loads: its own saved state dict or, without one, a position."""

    position: Position
    state: Any = None

    def load_into(self, loader: Any) -> None:
        position = self.position
        # The loader fixes its order as it loads, before the script gets to call `set_epoch`.
        if position.epoch is not None and isinstance(_sampler_of(loader), DistributedSampler):
            _sampler_of(loader).set_epoch(position.epoch)
        loader.load_state_dict(self.state or _state_at(loader, position))


def layout_of(loader: Any, is_alone: bool) -> Layout | None:
    """Describe how a loader goes through its data, or return None if we do not know its order."""
    method = getattr(type(loader), "state_dict", None)
    if not getattr(method, "__module__", "").startswith(f"{_TORCHDATA}.stateful_dataloader"):
        return None
    if hasattr(loader.dataset, "state_dict") or not getattr(loader, "in_order", True):
        return None
    batches, sampler, workers = loader.batch_sampler, _sampler_of(loader), loader.num_workers
    if is_a(batches, "orchestrator.sampler", "ElasticSampler"):
        return Layout(len(loader.dataset), None, 1, 1, workers, is_elastic=True)
    is_plain = type(batches) is BatchSampler or type(batches).__module__ in _DEALERS
    if batches is not None and not is_plain:
        return None
    size = 1 if batches is None else int(batches.batch_size)
    if isinstance(sampler, DistributedSampler) and type(sampler).__iter__.__module__ in _DEALERS:
        seed = int(sampler.seed) if sampler.shuffle else None
        return Layout(len(loader.dataset), seed, int(sampler.num_replicas), size, workers)
    # With several ranks, each may have a dataset of its own.
    is_in_order = is_alone and type(sampler) is SequentialSampler
    return Layout(len(loader.dataset), None, 1, size, workers) if is_in_order else None


def position_of(loader: Any, layout: Layout, state: dict[str, Any]) -> Position:
    counters, sampler = _counters_in(state), _sampler_of(loader)
    taken = counters["_sampler_iter_yielded"] * layout.batch_size
    taken = (counters["_sampler_iter_state"] or {}).get("samples_yielded", taken)
    taken += state.get("_steps_since_snapshot", 0) * layout.batch_size
    drops_last = isinstance(loader.batch_sampler, BatchSampler) and loader.batch_sampler.drop_last
    least = layout.batch_size if drops_last else 1
    is_at_end = not layout.is_elastic and len(sampler) - taken < least
    epoch = int(sampler.epoch) if isinstance(sampler, DistributedSampler) else None
    return Position(layout, epoch, taken, is_at_end, state["_iterator_finished"])


def holds_position(state: Any) -> bool:
    """Whether a loader's or a stream's state dict lies somewhere in `state`."""
    if isinstance(state, dict):
        return not _POSITIONS.isdisjoint(state) or any(map(holds_position, state.values()))
    return isinstance(state, list | tuple) and any(map(holds_position, state))


def fits(saved: Layout, live: Layout) -> bool:
    """Whether a saved state dict means the same to the live loader. Unshuffled data may grow."""
    return saved == (live._replace(samples=saved.samples) if live.seed is None else live)


def converted(saved: Position, loader: Any, layout: Layout) -> Position:
    """Convert a position to `layout`. If none is exactly the same, raise with the reason."""
    old, total = saved.layout, saved.taken * saved.layout.replicas
    if saved.is_at_end and not layout.is_elastic:
        return saved._replace(layout=layout, taken=len(_sampler_of(loader)))
    if (old.samples, old.seed, old.is_elastic) != (layout.samples, layout.seed, layout.is_elastic):
        raise CheckpointError("had another order: its dataset's length, sampler or seed differs")
    # Only torchdata's own batch sampler can start in the middle of a batch.
    unit = layout.batch_size if type(loader.batch_sampler) is BatchSampler else 1
    if total % (layout.replicas * unit):
        raise CheckpointError(
            f"is {total} samples into its epoch, which {layout.replicas} ranks cannot share evenly"
        )
    taken = total // layout.replicas
    limit = taken if layout.is_elastic else len(_sampler_of(loader))
    return saved._replace(layout=layout, taken=min(taken, limit))


def _state_at(loader: Any, position: Position) -> dict[str, Any]:
    """Build the state dict of a new iterator, with its counters moved on to `position`."""
    loader.load_state_dict({})
    state: dict[str, Any] = deepcopy(loader.state_dict())
    counters, batches = _counters_in(state), -(-position.taken // position.layout.batch_size)
    counters["_sampler_iter_yielded"] = batches
    if batcher := counters["_sampler_iter_state"]:
        batcher["samples_yielded"] = position.taken
    for sampler in ((batcher or {}).get("sampler_state"), counters["_index_sampler_state"]):
        if sampler:  # a StatefulDistributedSampler
            sampler["yielded"] = position.taken
    if "_snapshot" in state:
        state["_snapshot"]["_snapshot_step"] = batches
    else:
        state["_num_yielded"] = batches
    return state | {"_iterator_finished": position.is_finished}


def _counters_in(state: dict[str, Any]) -> Any:
    return state["_snapshot"]["_main_snapshot"] if "_snapshot" in state else state


def _sampler_of(loader: Any) -> Any:
    is_batched = isinstance(loader.batch_sampler, BatchSampler)
    return loader.batch_sampler.sampler if is_batched else loader.sampler
