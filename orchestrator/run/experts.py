"""Refuses, on opening, different experts that go by one name on several ranks."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from orchestrator.errors import DECLARE, CheckpointError

Digests = Mapping[tuple[str, str], str]  # by a key, and which piece of that tensor it is


class ExpertSamples(NamedTuple):
    """The digests of a few of a rank's weights."""

    experts: Digests
    others: Digests


def check_experts(reports: Mapping[int, ExpertSamples]) -> None:
    """Refuse experts that have one name on several ranks, and yet are not the same.

    If other weights differ too, the ranks were seeded apart, and are yet to restore.
    """
    clash = _first_clash((rank, own.experts) for rank, own in reports.items())
    if clash and not _first_clash((rank, own.others) for rank, own in reports.items()):
        key, first, second = clash
        raise CheckpointError(
            f"ranks {first} and {second} have different experts under the name {key!r}. {DECLARE} "
            "If you keep them equal yourself, declare them under the name that they have."
        )


def _first_clash(ranks: Iterable[tuple[int, Digests]]) -> tuple[str, int, int] | None:
    seen: dict[tuple[str, str], tuple[int, str]] = {}
    for rank, digests in sorted(ranks):
        for piece, digest in digests.items():
            first, known = seen.setdefault(piece, (rank, digest))
            if known != digest:
                return piece[0], first, rank
    return None
