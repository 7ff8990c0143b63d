"""Object stores, through fsspec. The clients do the retrying, with back-off and a bound."""

import errno
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, Self

from orchestrator.errors import CheckpointError, describe
from orchestrator.storage.base import Bytes, Location

_EXTRAS = {"s3": "s3", "s3a": "s3", "gs": "gcs", "gcs": "gcs"}
# S3 takes 10,000 parts of at least 5 MiB, so parts grow as a file does.
PART_BYTES = 16 << 20
_PARTS_IN_A_FILE = 1000


@cache
def _client(protocol: str) -> Any:
    import fsspec

    try:
        # Other ranks and jobs write here too, so a cached listing is a wrong one.
        return fsspec.filesystem(protocol, use_listings_cache=False, skip_instance_cache=True)
    except (ImportError, ValueError) as error:
        if protocol not in _EXTRAS:
            raise CheckpointError(f"{protocol}:// cannot be used ({error})") from None
        advice = f'In your clone, run: pip install ".[{_EXTRAS[protocol]}]"'
        raise CheckpointError(f"{protocol}:// needs an extra. {advice}") from None


@dataclass(frozen=True, repr=False)
class ObjectPath(Location):
    """`path` is the key, with its bucket."""

    protocol: str

    def __str__(self) -> str:
        return f"{self.protocol}://{self.path}"

    def names(self) -> list[str]:
        with suppress(FileNotFoundError, NotADirectoryError), self._store() as store:
            prefix = f"{self.path}/"
            listed = (path.strip("/") for path in store.ls(self.path, detail=False))
            return sorted({path[len(prefix) :] for path in listed if path.startswith(prefix)})
        return []

    def size(self) -> int:
        with self._store() as store:
            info = store.info(self.path)
        if info["type"] != "file":
            raise IsADirectoryError(errno.EISDIR, "Not a file", str(self))
        return int(info["size"])

    def read_into(self, offset: int, out: memoryview) -> None:
        if not out:
            return
        data, stop = b"", offset + len(out)
        try:
            with self._store() as store:
                data = store.cat_file(self.path, start=offset, end=stop)
        except OSError:
            if offset < self.size():  # a range that starts past the end is refused, not cut
                raise
        if len(data) < len(out):
            raise self._cut_short(stop)
        out[:] = data

    def write(self, chunks: Iterable[Bytes]) -> None:
        with self._store(is_writing=True) as store:
            file = store.open(self.path, "wb", block_size=PART_BYTES)
        try:
            for chunk in chunks:
                with self._store(is_writing=True):
                    for start in range(0, len(chunk), PART_BYTES):
                        file.write(chunk[start : start + PART_BYTES])
                        file.blocksize = max(PART_BYTES, file.tell() // _PARTS_IN_A_FILE)
            with self._store(is_writing=True):
                file.close()
        except BaseException:
            # Closing, even by the garbage collector, would publish the part that was written.
            with suppress(Exception):
                file.discard()
            with suppress(AttributeError):
                file.closed = True
            raise

    def write_atomic(self, data: bytes) -> None:
        with self._store(is_writing=True) as store:
            store.pipe_file(self.path, data)

    def claim(self) -> bool:
        try:
            with self._store(is_writing=True) as store:
                store.pipe_file(self.path, b"", mode="create")
        except OSError:  # servers word a failed precondition in several ways
            if not self.is_file():
                raise
            return False
        return True

    def move_to(self, target: Self) -> None:
        self.link_to(target)
        with self._store() as store:
            store.rm_file(self.path)

    def link_to(self, target: Self) -> None:
        with self._store() as store:
            store.cp_file(self.path, target.path)

    def remove(self) -> None:
        # One by one, because the clients' own `rm` takes brackets and stars for patterns.
        for name in self.names():
            replace(self, path=f"{self.path}/{name}").remove()
        with suppress(FileNotFoundError), self._store() as store:
            store.rm_file(self.path)

    @contextmanager
    def _store(self, is_writing: bool = False) -> Iterator[Any]:
        """The client, with its many kinds of error told as ours."""
        client = _client(self.protocol)
        try:
            yield client
        except FileNotFoundError as error:
            if is_writing or "NoSuchBucket" in str(error.__cause__):
                raise CheckpointError(
                    f"the bucket of {self} does not exist. Create it, or correct its name."
                ) from error
            raise FileNotFoundError(errno.ENOENT, "No such object", str(self)) from error
        except Exception as error:
            reason = " ".join(describe(error).split())
            if isinstance(error, PermissionError) or "credential" in reason.lower():
                raise CheckpointError(
                    f"no access to {self} ({reason}). Give every node credentials for this "
                    "bucket, such as AWS_ACCESS_KEY_ID or GOOGLE_APPLICATION_CREDENTIALS."
                ) from error
            raise OSError(errno.EIO, f"The object store failed ({reason})", str(self)) from error
