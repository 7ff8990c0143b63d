"""Object stores, through fsspec. The clients do the retrying, with back-off and a bound."""

import errno
import posixpath
import secrets
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cache
from itertools import chain, count, islice
from typing import Any, Self, TypeVar

from orchestrator.errors import CheckpointError, describe
from orchestrator.storage.base import Bytes, Location
from orchestrator.util.threads import prefetch_map

_EXTRAS = {"s3": "s3", "s3a": "s3", "gs": "gcs", "gcs": "gcs"}
_STREAMS = 8  # for one file
# S3 takes 10,000 parts of at least 5 MiB, so parts grow as a file does.
PART_BYTES = 8 << 20
_PARTS_IN_A_FILE = 1500
_RIVAL_SECONDS = 2.0  # S3 also refuses a write while another to the same key is under way

T = TypeVar("T")

_COPY_BYTES = 64 << 20
_DELETES_AT_ONCE = 1000

_PART = ".orchestrator-part-"  # after a file's name, and before a number
_COMPOSED_AT_ONCE = 32


@cache
def _client(protocol: str) -> Any:
    import fsspec

    # Other ranks and jobs write here too, so a cached listing is a wrong one.
    options: dict[str, Any] = {"use_listings_cache": False, "skip_instance_cache": True}
    if _EXTRAS.get(protocol) == "s3":  # botocore would allow ten connections
        users = fsspec.config.conf.get("s3", {}).get("config_kwargs", {})
        options["config_kwargs"] = {"max_pool_connections": 8 * _STREAMS} | users
    try:
        return fsspec.filesystem(protocol, **options)
    except (ImportError, ValueError) as error:
        if protocol not in _EXTRAS:
            raise CheckpointError(f"{protocol}:// cannot be used ({error})") from None
        advice = f'In your clone, run: pip install ".[{_EXTRAS[protocol]}]"'
        raise CheckpointError(f"{protocol}:// needs an extra. {advice}") from None


def _part_size(offset: int) -> int:
    return max(PART_BYTES, offset // _PARTS_IN_A_FILE)


def _parts_of(chunks: Iterable[Bytes]) -> Iterator[bytes]:
    """Regroup chunks into upload parts. They are copied, since a chunk's memory may be reused."""
    held: list[bytes] = []
    offset, space = 0, _part_size(0)
    for chunk in (memoryview(each) for each in chunks):
        while chunk:
            held.append(bytes(chunk[:space]))
            chunk, offset, space = chunk[space:], offset + len(held[-1]), space - len(held[-1])
            if not space:
                part, held, space = b"".join(held), [], _part_size(offset)
                yield part
    if held:
        yield b"".join(held)


@dataclass(frozen=True, repr=False)
class ObjectPath(Location):
    """A file or folder in an object store. `path` is its key, with the bucket."""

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
        """Create the object with a random token, by which a retry knows its own lost write."""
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
        deque(prefetch_map(type(self).remove, inside, _STREAMS), 0)
        self._remove_object()

    def remove_files(self, names: Sequence[str]) -> None:
        # Not by the clients' own `rm`, which takes brackets and stars for patterns.
        deque(prefetch_map(lambda name: (self / name)._remove_object(), names, _STREAMS), 0)

    def _range(self, start: int, stop: int) -> bytes:
        """Return as much of the byte range as the file has."""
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
        """Upload the parts in one stream, which is all that fsspec offers for every store."""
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
        """Yield the client, and translate its many kinds of error into ours."""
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


@dataclass(frozen=True, repr=False)
class S3Path(ObjectPath):
    """S3, which uploads parts side by side and deletes in bulk, unlike fsspec's general calls."""

    def is_file(self) -> bool:
        """Ask with one request, where s3fs would go on to look for a folder."""
        with suppress(FileNotFoundError):
            return self.path != self._bucket and bool(self._call("head_object", is_writing=False))
        return False

    def link_to(self, target: Self) -> None:
        if (size := self.size()) <= _COPY_BYTES:
            super().link_to(target)
            return
        length = max(_COPY_BYTES, _part_size(size))
        source = {"Bucket": self._bucket, "Key": self._key}

        def copy(start: int, **place: Any) -> Any:
            span = f"bytes={start}-{min(start + length, size) - 1}"
            place |= {"CopySource": source, "CopySourceRange": span}
            return target._call("upload_part_copy", is_writing=False, **place)["CopyPartResult"]

        target._assemble(copy, range(0, size, length))

    def remove_files(self, names: Sequence[str]) -> None:
        for start in range(0, len(names), _DELETES_AT_ONCE):
            # Some stores lack this call, or ask for a checksum that botocore no longer sends.
            if not self._remove_in_bulk(batch := names[start : start + _DELETES_AT_ONCE]):
                super().remove_files(batch)

    def _remove_in_bulk(self, names: Sequence[str]) -> bool:
        wanted = {"Objects": [{"Key": (self / name)._key} for name in names], "Quiet": True}
        with suppress(OSError, CheckpointError), self._store() as store:
            answer = store.call_s3("delete_objects", Bucket=self._bucket, Delete=wanted)
            return not answer.get("Errors")
        return False

    def _upload(self, parts: Iterable[bytes]) -> None:
        self._assemble(lambda part, **place: self._call("upload_part", Body=part, **place), parts)

    def _assemble(self, put: Callable[..., Any], parts: Iterable[T]) -> None:
        """Run a multipart upload, whose object shows only once it is complete."""
        own = {"upload": secrets.token_hex(16)}
        upload = self._call("create_multipart_upload", Metadata=own)["UploadId"]

        def send(numbered: tuple[int, T]) -> dict[str, Any]:
            number, part = numbered
            answer = put(part, UploadId=upload, PartNumber=number)
            return {"PartNumber": number, "ETag": answer["ETag"]}

        try:
            sent = {"Parts": [*prefetch_map(send, enumerate(parts, 1), _STREAMS)]}
            self._call("complete_multipart_upload", UploadId=upload, MultipartUpload=sent)
        except BaseException as error:
            # If the answer to the completion is lost, the client's retry finds no such upload.
            with suppress(Exception):
                if isinstance(error, Exception) and self._call("head_object")["Metadata"] == own:
                    return
            with suppress(Exception):
                self._call("abort_multipart_upload", UploadId=upload)
            raise

    def _call(self, method: str, is_writing: bool = True, **arguments: Any) -> Any:
        with self._store(is_writing) as store:
            return store.call_s3(method, Bucket=self._bucket, Key=self._key, **arguments)


@dataclass(frozen=True, repr=False)
class GcsPath(ObjectPath):
    """Google Cloud Storage, where a parallel upload is composed from temporary objects."""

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
            level = [*prefetch_map(upload, parts, _STREAMS)]
            while len(level) > _COMPOSED_AT_ONCE:
                starts = range(0, len(level), _COMPOSED_AT_ONCE)
                groups = [level[start : start + _COMPOSED_AT_ONCE] for start in starts]
                level = [*prefetch_map(lambda each: new_object()._compose(each), groups, _STREAMS)]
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
    """Return whether a bucket is zonal. gcsfs has no public call, and older versions have none."""
    from fsspec.asyn import sync

    ask = getattr(store, "_is_zonal_bucket", None)
    return bool(ask and sync(store.loop, ask, bucket))
