"""Presents checkpoints of formats 1 and 2 in the terms of the present format, as they are read.

docs/format.md lists the differences. `Manifest.read` upgrades the manifest's own fields.
"""

from collections.abc import Collection, Iterable, Mapping
from functools import cached_property
from typing import Any

from torch import nn

from orchestrator.control.world import RankInfo
from orchestrator.engines.plain import Weight
from orchestrator.errors import parsing
from orchestrator.formats.ours.checkpoint import Checkpoint
from orchestrator.formats.ours.manifest import Manifest
from orchestrator.restore.mismatches import Mismatches
from orchestrator.restore.stored import StoredState
from orchestrator.restore.targets import Match, ModelMatch
from orchestrator.state.accumulation import GRADIENTS
from orchestrator.state.module import EXTRA_STATE, ModuleState
from orchestrator.state.optimizer_dict import has_own_state_dict
from orchestrator.state.placement import Placement

_ADDED_BY_FORMAT_3 = (GRADIENTS, "buffer/")


def open_state(
    checkpoint: Checkpoint, rank: RankInfo | None = None, placement: Placement | None = None
) -> StoredState:
    """Open the non-tensor state of a checkpoint of any format."""
    kind = {1: _Format1State, 2: _Format2State}.get(checkpoint.manifest.version, StoredState)
    return kind(checkpoint, rank, placement)


def is_known_finite(manifest: Manifest) -> bool:
    """Whether the save found every tensor sound. Before format 3, it checked only trained ones."""
    return manifest.version >= 3 and not manifest.non_finite


def adapt_model(found: ModelMatch, stored: StoredState, mismatches: Mismatches) -> None:
    """Keep a checkpoint of format 1, which holds no state dict, away from the model's hooks."""
    if isinstance(stored, _Format1State):
        extra_states = stored.extra_states(found.saved_as)
        mismatches.absent.update(
            found.prefix + name
            for name in found.live.added_names()
            if not (extra_states and name.endswith(EXTRA_STATE))
        )
        found.live = _Format1Model(found.live, extra_states)


def check_optimizers(found: Match) -> None:
    """Report each optimizer that has a state dict of its own, which format 1 never asked for."""
    for name, matched in found.states.items():
        for optimizer, saved in matched if name.startswith("optimizer/") else ():
            if saved["frame"] is None and has_own_state_dict(optimizer.optimizer):
                fault = (
                    f"this checkpoint has format 1, which did not store what {optimizer.name!r} "
                    "adds to its state_dict()"
                )
                found.mismatches.conflict(fault, name.partition("/")[2])


class _Format2State(StoredState):
    """Format 2 has no pending gradients, and only a sample of each non-persistent buffer."""

    def read(self, name: str, rank: int | None = None, packages: Collection[str] = ()) -> Any:
        if name.startswith(_ADDED_BY_FORMAT_3):
            return self._added[name]
        return super().read(name, rank, packages)

    def _list_names(self) -> set[str]:
        return super()._list_names() | self._added.keys()

    def _distinct_ranks(self, name: str) -> list[int]:
        return [0] if name.startswith(_ADDED_BY_FORMAT_3) else super()._distinct_ranks(name)

    @cached_property
    def _added(self) -> dict[str, Any]:
        added: dict[str, Any] = {GRADIENTS: {}}
        for name in self._checkpoint.manifest.state_ranks:
            if (model := name.removeprefix("buffers/")) != name:
                with parsing(f"the buffers of {model!r}"):
                    samples = self.read(name).items()
                added |= {f"buffer/{model}/{buffer}": [sample] for buffer, sample in samples}
        return added


class _Format1State(_Format2State):
    """The manifest of format 1 lists only the entries that were the same on all ranks."""

    def read(self, name: str, rank: int | None = None, packages: Collection[str] = ()) -> Any:
        state = super().read(name, rank, packages)
        with parsing(name):
            return {"frame": None} | state if name.startswith("optimizer/") else state

    def extra_states(self, model: str) -> dict[str, Any]:
        """Read the layers' extra state, by their prefixes, from the engine's entry."""
        with parsing(name := f"engine/{model}"):
            return {
                prefix: value
                for rank in reversed(self.versions(name))
                for prefix, value in self.read(name, rank)["modules"].items()
            }

    def _list_names(self) -> set[str]:
        in_file = self._file(min(self.own_ranks, default=0)).slots
        return super()._list_names() | {name for name in in_file if not name[0].isdigit()}

    def _distinct_ranks(self, name: str) -> list[int]:
        is_portable = name.startswith(("engine/", "optimizer/"))  # to other ranks
        return super()._distinct_ranks(name) or (self.ranks_with(name) if is_portable else [])


class _Format1Model(ModuleState):
    """A live model as format 1 saw it: parameters, buffers and extra state, with no state dict."""

    def __init__(self, live: ModuleState, extra_states: Mapping[str, Any]) -> None:
        vars(self).update(vars(live))
        self.has_own_rules, self.derived, self.objects = False, {}, {}
        self._extra_states = extra_states

    def load(self, entries: Mapping[str, Any], filled: Iterable[Weight]) -> set[str]:
        for prefix, module in self.modules:
            takes_it = type(module).set_extra_state is not nn.Module.set_extra_state
            if takes_it and prefix in self._extra_states:
                module.set_extra_state(self._extra_states[prefix])
        return set()
