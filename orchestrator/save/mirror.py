"""With node-local disks: each disk takes a copy of another's shards, before the commit."""

from contextlib import suppress
from functools import partial

from orchestrator.control.progress import track_progress
from orchestrator.control.rank import Rank
from orchestrator.errors import DamageError
from orchestrator.formats.ours.catalog import writer_of
from orchestrator.formats.ours.shard import FileDigest, ShardReader
from orchestrator.run.writer import RunWriter, Target
from orchestrator.save.commit import Contents
from orchestrator.storage import Location
from orchestrator.util.threads import prefetch_map

_CHUNK_BYTES = 16 << 20
_READERS = 2


def mirror(rank: Rank, writer: RunWriter, target: Target, contents: Contents) -> None:
    mains = list(rank.world.disks)
    other = mains[mains.index(rank.index) - 1]
    node, ranks = rank.world.nodes[other], rank.world.disks[other]
    theirs = rank.disks.pool(writer.run.folder, {node: writer.folders[node]}) / target.attempt.name
    for name, digest in contents.ranks.shards.items():
        if writer_of(name) in ranks:
            file = target.folder / name
            if not (target.previous and _link(target.previous / name, file, digest)):
                read = partial(_read_chunk, theirs / name, digest.size)
                chunks = prefetch_map(read, range(0, digest.size, _CHUNK_BYTES), _READERS)
                file.write(track_progress(chunks))
                ShardReader(file, digest).verify(track_progress)


def _link(earlier: Location, file: Location, digest: FileDigest) -> bool:
    with suppress(OSError, DamageError):
        ShardReader(earlier, digest).verify(track_progress)
        earlier.link_to(file)
        return True
    return False


def _read_chunk(file: Location, size: int, offset: int) -> bytes:
    return file.read(offset, min(_CHUNK_BYTES, size - offset))
