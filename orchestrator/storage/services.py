"""What S3, GCS and Azure do better than fsspec's general calls, such as parallel uploads."""

import secrets
from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import count
from typing import Any, Self, TypeVar

from orchestrator.errors import CheckpointError
from orchestrator.storage.clients import STREAMS, client_for
from orchestrator.storage.objects import Entry, ObjectPath, part_size
from orchestrator.util.threads import prefetch_map
from orchestrator.util.waiting import shortcut

T = TypeVar("T")

_COPY_BYTES = 64 << 20
_DELETES_AT_ONCE = 1000

_PART = ".orchestrator-part-"  # after a file's name, and before a number
_COMPOSED_AT_ONCE = 32


@dataclass(frozen=True, repr=False)
class S3Path(ObjectPath):
    """S3, which has multipart uploads and deletes in bulk."""

    def is_file(self) -> bool:
        """Ask with one request, where s3fs would go on to look for a folder."""
        with suppress(FileNotFoundError):
            return bool(self._address["Key"] and self._call("head_object"))
        return False

    def link_to(self, target: Self) -> None:
        if (size := self.size()) <= _COPY_BYTES:
            super().link_to(target)
            return
        length = max(_COPY_BYTES, part_size(size))

        def copy(start: int, **place: Any) -> Any:
            span = f"bytes={start}-{min(start + length, size) - 1}"
            place |= {"CopySource": self._address, "CopySourceRange": span}
            return target._call("upload_part_copy", **place)["CopyPartResult"]

        target._assemble(copy, range(0, size, length))

    def remove_files(self, names: Sequence[str]) -> None:
        for start in range(0, len(names), _DELETES_AT_ONCE):
            batch, prefix = names[start : start + _DELETES_AT_ONCE], self._prefix
            # Some stores lack this call, or ask for a checksum that botocore no longer sends.
            with shortcut():
                wanted = {"Objects": [{"Key": prefix + name} for name in batch], "Quiet": True}
                if not self._call("delete_objects", Delete=wanted).get("Errors"):
                    continue
            super().remove_files(batch)

    def _entries(self) -> list[Entry]:
        """List this folder alone. Where it is empty, s3fs would also list all of its parent."""
        prefix, following = self._prefix, dict[str, str]()
        found: list[Entry] = []
        while True:
            page = self._call("list_objects_v2", Prefix=prefix, Delimiter="/", **following)
            found += [(each["Key"], each["Size"]) for each in page.get("Contents", ())]
            found += [(each["Prefix"], None) for each in page.get("CommonPrefixes", ())]
            if not page.get("IsTruncated"):
                return [(key[len(prefix) :].rstrip("/"), size) for key, size in found]
            following = {"ContinuationToken": page["NextContinuationToken"]}

    @property
    def _address(self) -> dict[str, str]:
        bucket, key, _ = client_for(str(self)).split_path(str(self))
        return {"Bucket": bucket, "Key": key}

    @property
    def _prefix(self) -> str:
        return f"{self._address['Key']}/".lstrip("/")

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
            sent = {"Parts": [*prefetch_map(send, enumerate(parts, 1), STREAMS)]}
            self._call("complete_multipart_upload", UploadId=upload, MultipartUpload=sent)
        except BaseException as error:
            # If the answer to the completion is lost, the client's retry finds no such upload.
            with suppress(Exception):
                if isinstance(error, Exception) and self._call("head_object")["Metadata"] == own:
                    return
            with suppress(Exception):
                self._call("abort_multipart_upload", UploadId=upload)
            raise

    def _call(self, method: str, **arguments: Any) -> Any:
        """Call botocore. s3fs leaves the key out of the calls that take none."""
        return self._ask(lambda s3, _: s3.call_s3(method, s3.req_kw, self._address, arguments))


@dataclass(frozen=True, repr=False)
class GcsPath(ObjectPath):
    """Google Cloud Storage, where a parallel upload is composed from temporary objects."""

    def owner_of(self, name: str) -> str:
        return name.partition(_PART)[0]

    def remove(self) -> None:
        super().remove()
        if "/" in self.path:  # a hierarchical bucket keeps an empty folder; others ignore this
            with suppress(FileNotFoundError):
                self._ask(lambda store, path: store.rmdir(path))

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
            with shortcut():  # they go with their checkpoint at the latest
                self.parent.remove_files(temporary)

    def _compose(self, sources: Sequence["GcsPath"]) -> "GcsPath":
        self._ask(lambda store, path: store.merge(path, [source.path for source in sources]))
        return self

    def _ask(self, call: Callable[[Any, str], T], is_writing: bool = False) -> T:
        if is_writing and super()._ask(_is_zonal):
            raise CheckpointError(
                f"{self} is in a zonal bucket, which shows files before they are whole. Write "
                "to a regional bucket."
            )
        return super()._ask(call, is_writing)


def _is_zonal(store: Any, path: str) -> bool:
    """Return whether a bucket is zonal. gcsfs has no public call, and older versions have none."""
    from fsspec.asyn import sync

    ask = getattr(store, "_is_zonal_bucket", None)
    return bool(ask and sync(store.loop, ask, store.split_path(path)[0]))


@dataclass(frozen=True, repr=False)
class AzurePath(ObjectPath):
    """Azure Blob Storage, where a blob shows once the list of its blocks is committed."""

    def link_to(self, target: Self) -> None:
        """Copy on the server. adlfs would return while the copy is still pending."""

        async def check(box: Any, key: str) -> None:
            if (
                copy := (await box.get_blob_client(key).get_blob_properties()).copy
            ).status != "success":
                kind = TimeoutError if copy.status == "pending" else OSError
                raise kind(f"the copy is {copy.status}: {copy.status_description or copy.progress}")

        super().link_to(target)
        try:
            target._call(check)
        except BaseException:
            with shortcut():  # a pending copy blocks all other writes, and ends with its blob
                target._remove_object()
            raise

    def _identity(self) -> object:
        return self._ask(lambda store, path: (store.service_client.account_name, path))

    def _entries(self) -> list[Entry]:
        """List this folder alone. adlfs would also list each whose name begins the same."""

        async def walk(box: Any, key: str) -> list[Entry]:
            blobs = box.walk_blobs(prefix := f"{key}/".lstrip("/"))
            return [(b.name[len(prefix) :].rstrip("/"), b.get("size")) async for b in blobs]

        return self._call(walk)

    def _upload(self, parts: Iterable[bytes]) -> None:
        def stage(part: bytes) -> str:
            block = secrets.token_hex(16)
            self._call(lambda box, key: box.get_blob_client(key).stage_block(block, part))
            return block

        blocks = [*prefetch_map(stage, parts, STREAMS)]
        self._call(lambda box, key: box.get_blob_client(key).commit_block_list(blocks))

    def _call(self, call: Callable[[Any, str], Awaitable[T]]) -> T:
        """Call Azure's own library, with the container's client and the blob's name."""
        from fsspec.asyn import sync

        def run(store: Any, path: str) -> Any:
            container, key, _ = store.split_path(path)
            return sync(store.loop, call, store.service_client.get_container_client(container), key)

        return self._ask(run)  # type: ignore[no-any-return]
