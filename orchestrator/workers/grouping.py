"""Numbers a driver's workers, and sorts them into groups by the names that they have attached."""

from collections import defaultdict
from collections.abc import Sequence

from orchestrator.control.world import group_in
from orchestrator.errors import CheckpointError, format_names, format_ranks
from orchestrator.state.given import Named
from orchestrator.workers.worker import Report, Seat


def order_of(reports: Sequence[Report]) -> list[int]:
    """Sort the workers by process group and by their ranks there, however they were listed."""
    groups = [*dict.fromkeys(report.seat.group for report in reports)]
    places = {group: place for place, group in enumerate(groups)}
    seats = [(places[report.seat.group], report.seat.rank) for report in reports]
    return sorted(range(len(reports)), key=seats.__getitem__)


def groups_of(reports: Sequence[Report], driver: Named) -> dict[str, list[int]]:
    """List the ranks of each name, given the workers in their order. Rank 0 is the driver."""
    groups: dict[str, list[int]] = defaultdict(list)
    for rank, report in enumerate(reports, 1):
        for name in report.names:
            groups[name].append(rank)
    for name in (name for own in driver for name in own if group_in(name) in groups):
        raise CheckpointError(
            f"the driver has a {name!r} of its own, and workers have attached "
            f"{group_in(name)!r}; rename one of them"
        )
    _check_none_is_missing(reports)
    return dict(groups)


def _check_none_is_missing(reports: Sequence[Report]) -> None:
    """Refuse a part of a process group. A restore would leave the other replicas behind."""
    listed: dict[tuple[str, int], set[int]] = defaultdict(set)
    for seat in (Seat.here(), *(report.seat for report in reports)):
        listed[seat.group, seat.size].add(seat.rank)
    for report in reports:
        group, _, size = report.seat
        if len(listed[group, size]) < size:
            missing = set(range(size)) - listed[group, size]
            raise CheckpointError(
                f"workers= lacks {format_ranks(missing)} of the process group of "
                f"{format_names(report.names)}. List all of its {size} actors. One that has "
                "nothing to save can call attach() with a name alone."
            )
