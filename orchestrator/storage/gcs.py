"""Google Cloud Storage, where an upload in several streams is composed from temporary objects."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import count

from orchestrator.storage.objects import STREAMS, ObjectPath
from orchestrator.util.threads import prefetch_map

PART = ".orchestrator-part-"  # after a file's name, and before a number
_COMPOSED_AT_ONCE = 32


@dataclass(frozen=True, repr=False)
class GcsPath(ObjectPath):
    def _upload(self, parts: Iterable[bytes]) -> None:
        if self._is_zonal():  # such a bucket cannot compose
            super()._upload(parts)
            return
        numbers, temporary = count(), []

        def new_object() -> "GcsPath":
            temporary.append(name := f"{self.name}{PART}{next(numbers)}")
            return self.parent / name

        def upload(part: bytes) -> "GcsPath":
            (uploaded := new_object()).write_atomic(part)
            return uploaded

        try:
            level = [*prefetch_map(upload, parts, STREAMS)]
            while len(level) > _COMPOSED_AT_ONCE:
                starts = range(0, len(level), _COMPOSED_AT_ONCE)
                groups = [level[start : start + _COMPOSED_AT_ONCE] for start in starts]
                level = [*prefetch_map(lambda each: new_object()._compose(each), groups, STREAMS)]
            self._compose(level)
        finally:
            with suppress(Exception):  # they go with their checkpoint at the latest
                self.parent.remove_files(temporary)

    def _compose(self, sources: Sequence["GcsPath"]) -> "GcsPath":
        with self._store(is_writing=True) as store:
            store.merge(self.path, [source.path for source in sources])
        return self

    def _is_zonal(self) -> bool:
        from fsspec.asyn import sync

        with self._store() as store:
            # gcsfs has no public way to ask, and its older versions know no such buckets.
            ask = getattr(store, "_is_zonal_bucket", None)
            return bool(ask and sync(store.loop, ask, self._bucket))
