"""Replicas whose optimizer state differs, as under local SGD.

A save normally stores one copy of a replicated piece. Whether that will do must be known before
the snapshot, so ranks send a digest when they arrive. Once two differ, all store their own.
"""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from orchestrator.formats.ours.shard import checksum
from orchestrator.tensors.regions import Region

PieceId = tuple[str, Region]
Digests = dict[str, str]  # of some pieces' values, by a digest of which pieces they are

_FINGERPRINT = np.dtype("u8")


def digests_of(*groups: Mapping[PieceId, bytes]) -> Digests:
    """Each group of fingerprints is compared among the ranks that have just these pieces."""
    return {
        checksum(repr(list(group)).encode()): checksum(*group.values()) for group in groups if group
    }


def any_differ(reports: Iterable[Digests]) -> bool:
    seen: Digests = {}
    return any(
        seen.setdefault(pieces, values) != values
        for digests in reports
        for pieces, values in digests.items()
    )


def dissenters(pieces: Sequence[PieceId], prints: Mapping[int, bytes]) -> dict[str, list[int]]:
    """By key: the ranks whose fingerprint of that tensor is not the first rank's."""
    if len(set(prints.values())) == 1:
        return {}
    ranks = np.array(sorted(prints))
    table = np.stack([np.frombuffer(prints[rank], _FINGERPRINT) for rank in ranks])
    differs = table != table[0]
    found = np.flatnonzero(differs.any(0)).tolist()
    return {pieces[index][0]: ranks[differs[:, index]].tolist() for index in found}
