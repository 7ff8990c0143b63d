"""Copies a checkpoint's files from one tier to another, and commits them there."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial

from orchestrator.errors import CheckpointError, DamageError
from orchestrator.formats.ours.catalog import writer_of
from orchestrator.formats.ours.manifest import MANIFEST, Manifest
from orchestrator.formats.ours.shard import FileDigest, ShardReader, checksum
from orchestrator.storage import Location
from orchestrator.util.threads import prefetch_map
from orchestrator.util.waiting import track_progress

Digests = Mapping[str, FileDigest]  # by the file's name

_CHUNK_BYTES = 4 << 20
_READERS = 4


def copy(
    files: Digests,
    source: Location,
    destination: Location,
    previous: Location | None = None,
    verify: bool = False,
) -> None:
    """Copy files between two folders of one checkpoint.

    A file that the destination's `previous` checkpoint has too is linked. With `verify`, every
    byte is read back.
    """
    for name, digest in files.items():
        with suppress(OSError, DamageError):
            if previous:
                check_file(previous, name, digest, verify)
                (previous / name).link_to(destination / name)
                continue
        read = partial(_read_chunk, source / name, digest.size)
        chunks = prefetch_map(read, range(0, digest.size, _CHUNK_BYTES), _READERS)
        (destination / name).write(track_progress(chunks))
        if verify:
            check_file(destination, name, digest)


def commit(
    folder: Location,
    manifest: Manifest,
    shards: Digests,
    check_current: Callable[[], None] = lambda: None,
) -> None:
    """Write the manifest, once `shards` are seen to be in the folder and all files are durable.

    `check_current` raises if a newer job has taken over the run.
    """

    def check(name: str) -> None:
        file = folder / name
        if not (file.wait_until_visible() and file.size() == shards[name].size):
            raise CheckpointError(f"{file} was written, but is missing or cut short")

    listed = folder.sizes()
    unseen = (name for name, digest in shards.items() if listed.get(name) != digest.size)
    for _ in track_progress(prefetch_map(check, unseen, folder.readers(1))):
        pass
    for parent in {(folder / name).parent for name in manifest.files}:
        parent.sync()
    check_current()
    (folder / MANIFEST).write_atomic(manifest.encode())
    check_current()


def check_file(folder: Location, name: str, digest: FileDigest, in_full: bool = True) -> None:
    """Raise DamageError unless a file fits its digest. `in_full` also reads a shard's data."""
    if writer_of(name) is not None:
        reader = ShardReader(folder / name, digest)
        if in_full:
            reader.verify(track_progress)
    elif checksum((folder / name).read()) != digest.checksum:
        raise DamageError(f"{folder / name} is damaged: it fails its checksum")


def _read_chunk(file: Location, size: int, offset: int) -> bytes:
    return file.read(offset, min(_CHUNK_BYTES, size - offset))
