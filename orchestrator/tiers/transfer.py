"""Copies a checkpoint's files from one tier to another, and commits them there."""

from collections import deque
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress

from orchestrator.errors import CheckpointError, DamageError
from orchestrator.formats.ours.catalog import writer_of
from orchestrator.formats.ours.manifest import MANIFEST, Manifest
from orchestrator.formats.ours.shard import FileDigest, ShardReader, checksum
from orchestrator.storage import Location
from orchestrator.util.threads import prefetch_map
from orchestrator.util.waiting import track_progress

Digests = Mapping[str, FileDigest]  # by the file's name


def copy(
    files: Digests,
    source: Location,
    destination: Location,
    previous: Location | None = None,
    verify: bool = False,
    streams: int = 1,
) -> None:
    """Copy files between two folders of one checkpoint, `streams` of them at a time.

    A file that the destination's `previous` checkpoint has too is linked. With `verify`, every
    byte is read back.
    """

    def copy_file(name: str) -> None:
        with suppress(OSError, DamageError):
            if previous:
                check_file(previous, name, files[name], verify)
                (previous / name).link_to(destination / name)
                return
        (destination / name).write_from(source / name, files[name].size)
        if verify:
            check_file(destination, name, files[name])

    largest_first = sorted(files, key=lambda name: -files[name].size)
    deque(prefetch_map(copy_file, largest_first, streams, ahead=len(files)), maxlen=0)


def commit(
    folder: Location,
    manifest: Manifest,
    shards: Digests,
    check_current: Callable[[], None] = lambda: None,
    small_files: Iterable[str] | None = None,
) -> None:
    """Write the manifest, once `shards` are seen to be in the folder and all files are durable.

    `check_current` raises if a newer job has taken over the run. `small_files` are those that
    this folder has, if not all.
    """
    check_written(folder, {name: digest.size for name, digest in shards.items()})
    for parent in {
        (folder / name).parent for name in (manifest.files if small_files is None else small_files)
    }:
        parent.sync()
    check_current()
    (folder / MANIFEST).write_atomic(manifest.encode())
    check_current()


def check_written(folder: Location, sizes: Mapping[str, int]) -> None:
    """Wait until this host sees the files that other ranks have written, at their full sizes."""

    def check(name: str) -> None:
        file = folder / name
        if not (file.wait_until_visible() and file.size() == sizes[name]):
            raise CheckpointError(f"{file} was written, but is missing or cut short")

    listed = folder.sizes()
    unseen = (name for name, size in sizes.items() if listed.get(name) != size)
    deque(track_progress(prefetch_map(check, unseen, folder.readers(1))), maxlen=0)


def check_file(folder: Location, name: str, digest: FileDigest, in_full: bool = True) -> None:
    """Raise DamageError unless a file fits its digest. `in_full` also reads a shard's data."""
    if writer_of(name) is not None:
        reader = ShardReader(folder / name, digest)
        if in_full:
            reader.verify(track_progress)
    elif checksum((folder / name).read()) != digest.checksum:
        raise DamageError(f"{folder / name} is damaged: it fails its checksum")
