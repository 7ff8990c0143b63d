"""Finds the weights that `save_frozen=False` leaves out: frozen, and as they were on opening.

The script builds those again before it restores. One that has changed, as in an EMA, is saved.
"""

from collections.abc import Iterator

from orchestrator.state.replicas import joined
from orchestrator.state.training_state import TrainingState
from orchestrator.tensors.devices import boxed, fingerprint, raw_array, to_host
from orchestrator.tensors.info import FROZEN
from orchestrator.tensors.live import LiveTensor
from orchestrator.tensors.pieces import Shares, share_of


class FrozenWeights:
    def __init__(self, state: TrainingState) -> None:
        self._state = state
        self._at_opening: dict[str, list[bytes]] | None = None
        self.shares: dict[str, Shares] = {}  # by key, of those that may be left out

    def check(self) -> set[str]:
        """Return the keys that this rank cannot leave out. The first call records the values."""
        if self._state.is_lazy:
            self._state.fetch()
        try:
            frozen = {live.info.key: live for live in self._frozen()}
            blank = {key for key, live in frozen.items() if any(v.is_meta for _, v in live.pieces)}
            now = {k: [fingerprint(v) for _, v in frozen[k].pieces] for k in frozen.keys() - blank}
            if self._at_opening is None:
                self._at_opening = now
                self.shares = {key: shares_of(frozen[key]) for key in now}
            return blank | {key for key in self.shares if now.get(key) != self._at_opening[key]}
        finally:
            self._state.drop_host_copies()

    def give_up(self, keys: set[str]) -> None:
        self.shares = {key: shares for key, shares in self.shares.items() if key not in keys}

    def _frozen(self) -> Iterator[LiveTensor]:
        for model in self._state.models().values():
            tensors = (*model.weights, *model.derived_tensors())
            yield from joined([live for live in tensors if live.info.role == FROZEN])


def shares_of(live: LiveTensor) -> Shares:
    return {
        region: sum(
            share_of(box, raw_array(to_host(part)))
            for box, part in boxed(region, view, live.info.shape)
        )
        for region, view in live.pieces
    }
