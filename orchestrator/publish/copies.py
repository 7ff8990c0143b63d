"""A rank's files as they were last published. Bringing them up to date gives their patches."""

from collections.abc import Callable, Iterable
from itertools import cycle
from typing import NamedTuple

import numpy as np

from orchestrator.formats.ours.shard import TABLE, FileDigest, block_sums, checksum, digest_of
from orchestrator.formats.published import patch
from orchestrator.formats.published.patch import FRAME_BYTES, Change
from orchestrator.publish.casting import CastShard
from orchestrator.storage.base import Bytes
from orchestrator.tensors.dtypes import Array
from orchestrator.tensors.host_memory import HostBuffer
from orchestrator.util.threads import prefetch_map
from orchestrator.util.waiting import track_progress

Fill = Callable[[int, Array], None]  # puts the new bytes from an offset on into an array


class Updated(NamedTuple):
    """A file of the new version. It holds until the next update."""

    data: Array
    digest: FileDigest
    patch: list[Bytes] | None  # empty if the file is unchanged, and None if it is to be replaced

    def patch_digest(self) -> FileDigest:
        chunks = self.patch or ()
        return FileDigest(sum(map(len, chunks)), checksum(*chunks))


class Copies:
    def __init__(self, workers: int) -> None:
        self._workers = workers
        self._files: dict[str, Array] = {}
        self._sequence: int | None = None  # of the version that the files are of, if all are
        self._are_base = False

    def begin(self, base: int | None) -> None:
        """Begin the next version. Files get patches only if they are still those of `base`."""
        self._are_base, self._sequence = base is not None and base == self._sequence, None

    def end(self, sequence: int, names: Iterable[str]) -> None:
        self._files, self._sequence = {name: self._files[name] for name in names}, sequence

    def clear(self) -> None:
        self._files, self._sequence = {}, None

    def update_shard(self, name: str, shard: CastShard) -> Updated:
        header = shard.header
        data, changes = self._take(name, header.file_size)
        tensors, table = len(header.raw), header.slots[TABLE].start
        self._update(data, changes, 0, tensors, _from(header.raw, 0))
        self._update(data, changes, tensors, table, shard.fill)
        views = (data.data[s.start : s.stop] for slot, s in header.slots.items() if slot != TABLE)
        rows = prefetch_map(lambda view: b"".join(block_sums(view)), views, self._workers, ahead=8)
        sums = b"".join(track_progress(rows))
        self._update(data, changes, table, len(data), _from(sums, table))
        return _updated(data, digest_of(header, sums), changes)

    def update_file(self, name: str, new: bytes, digest: FileDigest) -> Updated:
        data, changes = self._take(name, len(new))
        self._update(data, changes, 0, len(new), _from(new, 0))
        return _updated(data, digest, changes)

    def _take(self, name: str, size: int) -> tuple[Array, list[Change] | None]:
        """Give the file's memory and, if that holds its last version, a list for the changes."""
        if name in self._files and len(self._files[name]) == size:
            return self._files[name], [] if self._are_base else None
        self._files.pop(name, None)  # first, so that there are never two
        self._files[name] = np.frombuffer(HostBuffer(size).view, np.uint8, size)
        return self._files[name], None

    def _update(
        self, data: Array, changes: list[Change] | None, start: int, stop: int, fill: Fill
    ) -> None:
        def update(job: tuple[tuple[int, int], Array]) -> Change | None:
            (offset, end), scratch = job
            if changes is None:
                fill(offset, data[offset:end])
                return None
            fill(offset, new := scratch[: end - offset])
            return patch.update(data[offset:end], new, offset)

        workers = self._workers if stop - start > FRAME_BYTES else 1
        size = min(FRAME_BYTES, stop - start)
        scratches = [np.empty(size, np.uint8) for _ in range(workers + (workers > 1))]
        jobs = zip(patch.ranges(start, stop), cycle(scratches))
        found: Iterable[Change | None] = [*track_progress(prefetch_map(update, jobs, workers))]
        if changes is not None:
            changes += filter(None, found)


def _from(source: bytes, start: int) -> Fill:
    def fill(offset: int, out: Array) -> None:
        out[:] = np.frombuffer(source, np.uint8, len(out), offset - start)

    return fill


def _updated(data: Array, digest: FileDigest, changes: list[Change] | None) -> Updated:
    chunks = patch.encode(changes) if changes else []
    is_of_use = changes is not None and sum(map(len, chunks)) < max(len(data), 1)
    return Updated(data, digest, chunks if is_of_use else None)
