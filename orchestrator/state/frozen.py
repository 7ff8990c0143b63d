"""Finds the weights that `save_frozen=False` leaves out: frozen, and as they were on opening.

The script builds those again before it restores. One that has changed, as in an EMA, is saved.
"""

from collections.abc import Iterator
from itertools import islice

from orchestrator.state.replicas import joined
from orchestrator.state.training_state import TrainingState
from orchestrator.tensors.devices import boxed, raw_array, to_host
from orchestrator.tensors.fingerprints import fingerprints
from orchestrator.tensors.info import FROZEN
from orchestrator.tensors.live import LiveTensor
from orchestrator.tensors.pieces import Shares, share_of

Signs = dict[str, list[bytes]]  # the fingerprints of a tensor's pieces, by the type of its device


class FrozenWeights:
    def __init__(self, state: TrainingState) -> None:
        self._state = state
        self._known: dict[str, Signs] | None = None  # by key, as on opening
        self.shares: dict[str, Shares] = {}  # by key, of those that may be left out

    def check(self) -> set[str]:
        """Return the keys that this rank cannot leave out. The first call records the values."""
        if self._state.is_lazy:
            self._state.fetch()
        try:
            frozen = {live.info.key: live for live in self._frozen()}
            blank = {key for key, live in frozen.items() if any(v.is_meta for _, v in live.pieces)}
            held = {key: live for key, live in frozen.items() if key not in blank}
            prints = iter(fingerprints([v for live in held.values() for _, v in live.pieces]))
            now = {key: [*islice(prints, len(live.pieces))] for key, live in held.items()}
            if self._known is None:
                self._known = {key: {_device_type(held[key]): now[key]} for key in now}
                self.shares = {key: shares_of(live) for key, live in held.items()}
            for key in self.shares.keys() & held.keys():
                known, place = self._known[key], _device_type(held[key])
                if place not in known and shares_of(held[key]) == self.shares[key]:  # it has moved
                    known[place] = now[key]
            same = {k for k in self.shares if k in now and now[k] in self._known[k].values()}
            return blank | (self.shares.keys() - same)
        finally:
            self._state.drop_host_copies()

    def give_up(self, keys: set[str]) -> None:
        self.shares = {key: shares for key, shares in self.shares.items() if key not in keys}

    def _frozen(self) -> Iterator[LiveTensor]:
        for model in self._state.models().values():
            tensors = (*model.weights, *model.derived_tensors())
            yield from joined([live for live in tensors if live.info.role == FROZEN])


def _device_type(live: LiveTensor) -> str:
    return live.pieces[0][1].device.type if live.pieces else ""


def shares_of(live: LiveTensor) -> Shares:
    return {
        region: sum(
            share_of(box, raw_array(to_host(part)))
            for box, part in boxed(region, view, live.info.shape)
        )
        for region, view in live.pieces
    }
