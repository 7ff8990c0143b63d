"""What S3 does faster than fsspec's general calls: parts side by side, and deleting in bulk."""

import secrets
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self, TypeVar

from orchestrator.errors import CheckpointError
from orchestrator.storage.objects import STREAMS, ObjectPath, part_size
from orchestrator.util.threads import prefetch_map

Part = TypeVar("Part")

_COPY_BYTES = 64 << 20
_DELETES_AT_ONCE = 1000


@dataclass(frozen=True, repr=False)
class S3Path(ObjectPath):
    def is_file(self) -> bool:
        """s3fs would go on to look for a folder."""
        with suppress(FileNotFoundError):
            return self.path != self._bucket and bool(self._call("head_object", is_writing=False))
        return False

    def link_to(self, target: Self) -> None:
        if (size := self.size()) <= _COPY_BYTES:
            super().link_to(target)
            return
        length, source = (
            max(_COPY_BYTES, part_size(size)),
            {"Bucket": self._bucket, "Key": self._key},
        )

        def copy(start: int, **place: Any) -> Any:
            span = f"bytes={start}-{min(start + length, size) - 1}"
            copied = target._call(
                "upload_part_copy",
                is_writing=False,
                CopySource=source,
                CopySourceRange=span,
                **place,
            )
            return copied["CopyPartResult"]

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

    def _assemble(self, put: Callable[..., Any], parts: Iterable[Part]) -> None:
        """A multipart upload, which shows only once it is complete."""
        own = {"upload": secrets.token_hex(16)}
        upload = self._call("create_multipart_upload", Metadata=own)["UploadId"]

        def send(numbered: tuple[int, Part]) -> dict[str, Any]:
            number, part = numbered
            return {
                "PartNumber": number,
                "ETag": put(part, UploadId=upload, PartNumber=number)["ETag"],
            }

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

    def _call(self, method: str, is_writing: bool = True, **arguments: Any) -> Any:
        with self._store(is_writing) as store:
            return store.call_s3(method, Bucket=self._bucket, Key=self._key, **arguments)
