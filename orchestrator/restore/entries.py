"""Finds the state that an entry of `state=` goes on with, when the ranks may have changed."""

from typing import Any

from orchestrator.errors import CheckpointError, parsing
from orchestrator.restore.documents import StoredDocuments
from orchestrator.state import loaders
from orchestrator.state.dicts import LiveDict, Refill
from orchestrator.state.extras import MainRankState, belongs_to_rank, naming
from orchestrator.state.listed import items_of, states_in


class CannotGoOnError(Exception):
    """Says why, as what follows the entry's name in a sentence."""


def state_for(name: str, value: Any, stored: StoredDocuments, ranks: int) -> Any:
    """`ranks` is the world size now."""
    document, position = f"state/{name}", f"position/{name}"
    if position in stored.names and (layout := loaders.layout_of(value, ranks == 1)):
        return _place_loader(value, layout, stored, document, position)
    versions = stored.versions(document)
    if stored.is_own(document):
        state = stored.read(document, versions[0])
    elif hasattr(type(value), "reshard_state_dict"):
        states = [stored.read(document, rank) for rank in stored.ranks_with(document)]
        with naming(f"the reshard_state_dict() of state[{name!r}]"):
            return value.reshard_state_dict(states)
    elif isinstance(value, MainRankState):
        state = stored.read(document, (versions or stored.ranks_with(document))[0])
    else:
        state = stored.read(document, versions[0]) if versions else None
        is_position = belongs_to_rank(value) or loaders.holds_position(state)
        if is_position or len(versions) != 1:
            what = "is a position in each rank's data" if is_position else "differed by rank"
            raise CannotGoOnError(
                f"{what}, and this rank did not save it (resume on the {stored.ranks} rank(s) of "
                "the save, or give it a reshard_state_dict() method)"
            )
    if isinstance(value, LiveDict) and (paths := f"in_place/{name}") in stored.names:
        return Refill(state, stored.read(paths, stored.versions(paths)[0]))
    if (saved := len(states_in(state, live := len(items_of(value))))) != live:
        raise CannotGoOnError(f"was a list of {saved} that differed, and has {live} here")
    return state


def _place_loader(
    loader: Any, layout: loaders.Layout, stored: StoredDocuments, document: str, position: str
) -> loaders.Placed:
    rank, *others = stored.versions(position)
    with parsing(position):
        fields, *rest = stored.read(position, rank)
        saved = loaders.Position(loaders.Layout(*fields), *rest)
    if stored.is_own(document) and loaders.fits(saved.layout, layout):
        return loaders.Placed(saved, stored.read(document, rank))
    try:
        if others:
            raise CheckpointError("was not equally far on all ranks")
        return loaders.Placed(loaders.converted(saved, loader, layout))
    except CheckpointError as reason:
        raise CannotGoOnError(f"{reason} (build it, and the ranks, as they were)") from None
