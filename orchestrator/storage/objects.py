"""Object stores, through fsspec. The clients do the retrying, with back-off and a bound."""

import errno
import posixpath
import secrets
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cache
from itertools import chain, islice
from typing import Any, Self

from orchestrator.errors import CheckpointError, describe
from orchestrator.storage.base import Bytes, Location
from orchestrator.util.threads import prefetch_map

_EXTRAS = {"s3": "s3", "s3a": "s3", "gs": "gcs", "gcs": "gcs"}
STREAMS = 8  # for one file
# S3 takes 10,000 parts of at least 5 MiB, so parts grow as a file does.
PART_BYTES = 8 << 20
_PARTS_IN_A_FILE = 1500
_RIVAL_SECONDS = 2.0  # S3 also refuses a write while another to the same key is under way


@cache
def _client(protocol: str) -> Any:
    import fsspec

    # Other ranks and jobs write here too, so a cached listing is a wrong one.
    options: dict[str, Any] = {"use_listings_cache": False, "skip_instance_cache": True}
    if _EXTRAS.get(protocol) == "s3":  # botocore would allow ten connections
        users = fsspec.config.conf.get("s3", {}).get("config_kwargs", {})
        options["config_kwargs"] = {"max_pool_connections": 8 * STREAMS} | users
    try:
        return fsspec.filesystem(protocol, **options)
    except (ImportError, ValueError) as error:
        if protocol not in _EXTRAS:
            raise CheckpointError(f"{protocol}:// cannot be used ({error})") from None
        advice = f'In your clone, run: pip install ".[{_EXTRAS[protocol]}]"'
        raise CheckpointError(f"{protocol}:// needs an extra. {advice}") from None


def part_size(offset: int) -> int:
    return max(PART_BYTES, offset // _PARTS_IN_A_FILE)


def _parts_of(chunks: Iterable[Bytes]) -> Iterator[bytes]:
    """Copies, since the memory of a chunk may be used again for a later one."""
    held: list[bytes] = []
    offset, room = 0, part_size(0)
    for chunk in (memoryview(each) for each in chunks):
        while chunk:
            held.append(bytes(chunk[:room]))
            chunk, offset, room = chunk[room:], offset + len(held[-1]), room - len(held[-1])
            if not room:
                part, held, room = b"".join(held), [], part_size(offset)
                yield part
    if held:
        yield b"".join(held)


@dataclass(frozen=True, repr=False)
class ObjectPath(Location):
    """`path` is the key, with its bucket."""

    protocol: str

    def __str__(self) -> str:
        return f"{self.protocol}://{self.path}"

    @property
    def has_slow_requests(self) -> bool:
        return True

    def names(self) -> list[str]:
        with suppress(FileNotFoundError, NotADirectoryError), self._store() as store:
            prefix = f"{self.path}/"
            listed = (path.strip("/") for path in store.ls(self.path, detail=False))
            return sorted({path[len(prefix) :] for path in listed if path.startswith(prefix)})
        return []

    def sizes(self) -> dict[str, int]:
        with suppress(FileNotFoundError, NotADirectoryError), self._store() as store:
            files = (info for info in store.ls(self.path, detail=True) if info["type"] == "file")
            return {posixpath.basename(info["name"]): int(info["size"]) for info in files}
        return {}

    def size(self) -> int:
        with self._store() as store:
            info = store.info(self.path)
        if info["type"] != "file":
            raise IsADirectoryError(errno.EISDIR, "Not a file", str(self))
        return int(info["size"])

    def opening(self, most: int) -> bytes:
        return self._range(0, most)

    def read_into(self, offset: int, out: memoryview) -> None:
        data = self._range(offset, stop := offset + len(out)) if out else b""
        if len(data) < len(out):
            raise self._cut_short(stop)
        out[:] = data

    def write(self, chunks: Iterable[Bytes]) -> None:
        parts = _parts_of(chunks)
        opening = [*islice(parts, 2)]
        if len(opening) < 2:
            self.write_atomic(b"".join(opening))
        else:  # popped, so that they are not held to the end
            self._upload(chain((opening.pop(0) for _ in range(2)), parts))

    def write_atomic(self, data: bytes) -> None:
        with self._store(is_writing=True) as store:
            store.pipe_file(self.path, data)

    def claim(self) -> bool:
        """If the answer to the write is lost, the client's retry finds the file taken: by us."""
        own = secrets.token_hex(16).encode()
        try:
            with self._store(is_writing=True) as store:
                store.pipe_file(self.path, own, mode="create")
        except OSError:  # servers word a failed precondition in several ways
            if not self.wait_until_visible(_RIVAL_SECONDS):
                raise
            return self.read() == own
        return True

    def move_to(self, target: Self) -> None:
        self.link_to(target)
        with self._store() as store:
            store.rm_file(self.path)

    def link_to(self, target: Self) -> None:
        with self._store() as store:
            store.cp_file(self.path, target.path)

    def remove(self) -> None:
        inside = (replace(self, path=f"{self.path}/{name}") for name in self.names())
        deque(prefetch_map(type(self).remove, inside, STREAMS), 0)
        self._remove_object()

    def remove_files(self, names: Sequence[str]) -> None:
        # Not by the clients' own `rm`, which takes brackets and stars for patterns.
        deque(prefetch_map(lambda name: (self / name)._remove_object(), names, STREAMS), 0)

    def _range(self, start: int, stop: int) -> bytes:
        """As much of it as the file has."""
        try:
            with self._store() as store:
                return bytes(store.cat_file(self.path, start=start, end=stop))
        except OSError:
            if start < self.size():  # a range that starts past the end is refused, not cut
                raise
        return b""

    def _remove_object(self) -> None:
        with suppress(FileNotFoundError), self._store() as store:
            store.rm_file(self.path)

    def _upload(self, parts: Iterable[bytes]) -> None:
        """In one stream, which is all that fsspec has for every store."""
        with self._store(is_writing=True) as store:
            file = store.open(self.path, "wb", block_size=PART_BYTES)
        try:
            for part in parts:
                with self._store(is_writing=True):
                    file.write(part)
            with self._store(is_writing=True):
                file.close()
        except BaseException:
            # Closing, even by the garbage collector, would publish the part that was written.
            with suppress(Exception):
                file.discard()
            with suppress(AttributeError):
                file.closed = True
            raise

    @property
    def _bucket(self) -> str:
        return self.path.partition("/")[0]

    @property
    def _key(self) -> str:
        return self.path.partition("/")[2]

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
        except CheckpointError:
            raise
        except Exception as error:
            reason = " ".join(describe(error).split())
            if isinstance(error, PermissionError) or "credential" in reason.lower():
                raise CheckpointError(
                    f"no access to {self} ({reason}). Give every node credentials for this "
                    "bucket, such as AWS_ACCESS_KEY_ID or GOOGLE_APPLICATION_CREDENTIALS."
                ) from error
            raise OSError(errno.EIO, f"The object store failed ({reason})", str(self)) from error
