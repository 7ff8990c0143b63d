"""Fits a saved state dict to the sharded tensors of the live one, as DCP does."""

from collections import Counter
from collections.abc import Container, Iterable, Sequence
from copy import copy
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from orchestrator.errors import CheckpointError, parsing
from orchestrator.formats.foreign import trees
from orchestrator.libraries.wrappers import is_dtensor, is_sharded, walk
from orchestrator.restore.targets import Match, Targets
from orchestrator.state import codec
from orchestrator.state.codec import Sharded
from orchestrator.state.extras import LiveDict, Refill, label_of
from orchestrator.state.loaders import Placed
from orchestrator.state.optimizer_set import OptimizerSet
from orchestrator.state.sharded import children, holds_sharded, pieces_of, with_items
from orchestrator.state.subclasses import local_of
from orchestrator.tensors.devices import as_stored, torch_dtype
from orchestrator.tensors.pieces import Readable
from orchestrator.tensors.regions import Box

_ABSENT = object()


def reshard(found: Match, targets: Targets) -> None:
    """Give the states that are to be loaded their tensors, where those are or were sharded."""

    @cache
    def fillable() -> set[int]:
        frames = (each.frame for own in targets.optimizers for each in own.optimizers)
        return _unaliased([*targets.templates.values(), *frames], targets.views)

    def fitted(name: str, saved: Any, live: Any) -> Any:
        if not (holds_sharded(saved) or holds_sharded(live)):
            return saved
        # A dict knows itself which of its values to fill in place.
        addresses = () if isinstance(targets.statefuls[name], LiveDict) else fillable()
        return _Fitter(found, name, addresses).fit(saved, live)

    for name, saved in found.states.items():
        live = targets.templates.get(name.removeprefix("state/"))
        if isinstance(targets.statefuls[name], OptimizerSet):
            saved[:] = [
                (o, own | {"frame": fitted(name, own["frame"], o.frame)}) for o, own in saved
            ]
        elif isinstance(saved, Refill):
            found.states[name] = saved._replace(state=fitted(name, saved.state, live))
        elif name.startswith("state/") and not isinstance(saved, Placed):
            found.states[name] = fitted(name, saved, live)


class _Fitter:
    """For one entry. It notes in `found` what is to be loaded, and what does not fit."""

    def __init__(self, found: Match, entry: str, fillable: Container[int]) -> None:
        """`fillable` has the addresses of the live tensors that are to be filled in place."""
        self._found, self._fillable = found, fillable
        self._name, self._label = entry.partition("/")[2], label_of(entry)

    def fit(self, saved: Any, live: Any, path: str = "") -> Any:
        """Return `saved` with a tensor that a load will fill in place of each sharded one.

        `live` is None where no process group can shard anything.
        """
        if isinstance(saved, Sharded):
            with parsing(saved.key):
                saved = self._found.entries[saved.key][1]
        if saved is live and is_sharded(live):  # another tool's checkpoint has left it as it was
            self._found.mismatches.missing.add(self._name + path)
        elif trees.is_tensor(saved) or (isinstance(saved, Tensor) and is_sharded(live)):
            return self._target(
                as_stored(saved) if isinstance(saved, Tensor) else saved, live, path
            )
        elif isinstance(saved, dict) and isinstance(live, dict) and live:
            lacking = (key for key in live.keys() - saved.keys() if holds_sharded(live[key]))
            self._found.mismatches.missing.update(f"{self._name}{path}.{key}" for key in lacking)
            saved = self._without_other_stages(saved, live, path)
        fitted = (
            (key, self.fit(each, _item_of(live, key), f"{path}.{key}"))
            for key, each in children(saved)
        )
        return with_items(saved, fitted)

    def _without_other_stages(self, saved: Any, live: dict[Any, Any], path: str) -> Any:
        """Drop the layers that only other ranks hold. It is a mismatch if no rank does."""
        others = saved.keys() - live.keys()
        if not (holds_sharded(live) and any(holds_sharded(saved[key]) for key in others)):
            return saved
        saved = copy(saved)
        for key in others:
            del saved[key]
            self._found.mismatches.unexpected.add(f"{self._name}{path}.{key}")
        return saved

    def _target(self, stored: Readable, live: Any, path: str) -> Any:
        mismatches, name = self._found.mismatches, self._name + path
        if live is _ABSENT:
            mismatches.cannot_go_on[self._name] = (
                f"{name!r} was sharded, and the state_dict() of {self._label} has no such tensor "
                "yet to show how it is sharded now (have it make its tensors first, as "
                "get_state_dict does, or give an optimizer as optimizer=)"
            )
            return None
        if not is_sharded(live):
            whole = torch.empty(stored.shape, dtype=torch_dtype(stored.dtype), device="cpu")
            self._found.sharded.append((name, [(Box.whole(stored.shape), whole)], stored))
            return whole
        if tuple(live.shape) != stored.shape:
            shapes = f"{list(stored.shape)} saved, {list(live.shape)} here"
            mismatches.wrong_shape.add(f"{name!r} ({shapes})")
        elif is_dtensor(live) and local_of(live).data_ptr() not in self._fillable:
            live = torch.empty_like(live)
        self._found.sharded.append((name, pieces_of(name, live), stored))
        return live


def _unaliased(templates: Iterable[Any], weights: Iterable[Tensor]) -> set[int]:
    """Find the addresses of the sharded tensors that no other entry or weight shares.

    A copy of the best weights, say, often begins as the model's own state dict.
    """
    inside = (local_of(each) for each in tree_leaves([*templates]) if is_dtensor(each))
    counts = Counter(each.data_ptr() for each in (*inside, *weights) if not each.is_meta)
    return {address for address, count in counts.items() if count == 1}


def lacks_layers(saved: Any, live: Any) -> bool:
    """Whether the live dict has sharded tensors that this saved one does not."""
    if not (isinstance(saved, dict) and isinstance(live, dict)):
        return False
    return any(
        lacks_layers(saved[key], each) if key in saved else holds_sharded(each)
        for key, each in children(live)
    )


def join_ranks(versions: Sequence[Any], buffers: Container[str] = (), name: object = "") -> Any:
    """Join the state dicts of ranks that held different layers. Raise if they contradict.

    Of the buffers with those names, such as running means, the first rank's count.
    """
    if all(isinstance(each, dict) for each in versions):
        joined = copy(versions[0])
        if any(map(holds_sharded, versions)) or all(e.keys() == joined.keys() for e in versions):
            for key in dict.fromkeys(key for each in versions for key in each):
                joined[key] = join_ranks([e[key] for e in versions if key in e], buffers, key)
            return joined
    if len(versions) > 1 and name not in buffers and not codec.are_equal(versions, "its state"):
        raise CheckpointError(f"differed by rank in {name!r}" if name else "differed by rank")
    return versions[0]


def buffer_names(owner: object) -> set[str]:
    """Name the buffers of the modules that an object in `state=` holds."""
    held = tree_leaves(getattr(owner, "__dict__", {}))
    modules = (each for model in held if isinstance(model, nn.Module) for each in walk(model))
    return {prefix + name for prefix, module in modules for name in module._buffers}


def _item_of(live: Any, key: Any) -> Any:
    if isinstance(live, dict):
        return live.get(key, _ABSENT)
    is_there = isinstance(live, list | tuple) and isinstance(key, int) and key < len(live)
    return live[key] if is_there else None if live is None else _ABSENT
