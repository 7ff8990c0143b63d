"""Google Cloud Storage, where an upload in several streams is composed from temporary objects."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import count
from typing import Any

from orchestrator.errors import CheckpointError
from orchestrator.storage.objects import STREAMS, ObjectPath
from orchestrator.util.threads import prefetch_map

_PART = ".orchestrator-part-"  # after a file's name, and before a number
_COMPOSED_AT_ONCE = 32


@dataclass(frozen=True, repr=False)
class GcsPath(ObjectPath):
    def owner_of(self, name: str) -> str:
        return name.partition(_PART)[0]

    def remove(self) -> None:
        super().remove()
        if self._key:  # a hierarchical bucket keeps an empty folder; other buckets ignore this
            with suppress(FileNotFoundError), self._store() as store:
                store.rmdir(self.path)

    def _upload(self, parts: Iterable[bytes]) -> None:
        numbers, temporary = count(), []

        def new_object() -> "GcsPath":
            temporary.append(name := f"{self.name}{_PART}{next(numbers)}")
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

    @contextmanager
    def _store(self, is_writing: bool = False) -> Iterator[Any]:
        with super()._store(is_writing) as store:
            if is_writing and _is_zonal(store, self._bucket):
                raise CheckpointError(
                    f"{self} is in a zonal bucket, which shows files before they are whole. Write "
                    "to a regional bucket."
                )
            yield store


def _is_zonal(store: Any, bucket: str) -> bool:
    """gcsfs has no public way to ask, and its older versions know no such buckets."""
    from fsspec.asyn import sync

    ask = getattr(store, "_is_zonal_bucket", None)
    return bool(ask and sync(store.loop, ask, bucket))
