"""Reads our own checkpoints, as docs/format.md describes them."""

import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import copy_context
from functools import cached_property, partial

from orchestrator.errors import DamageError, parsing
from orchestrator.formats import limits
from orchestrator.formats.containers.safetensors import tensors_in
from orchestrator.formats.limits import check_not_lfs_pointer
from orchestrator.formats.ours.catalog import (
    CATALOG,
    FILE_KINDS,
    Catalog,
    Layout,
    shard_name,
    slot_name,
    writer_of,
)
from orchestrator.formats.ours.manifest import MANIFEST, Manifest
from orchestrator.formats.ours.shard import (
    FileDigest,
    PooledShardReader,
    ShardReader,
    Windows,
    checksum,
)
from orchestrator.formats.source import Model, Source
from orchestrator.storage import Location
from orchestrator.storage.pooled import Pooled, from_any_copy
from orchestrator.tensors.info import BUFFER, TRAINABLE, WEIGHT_ROLES, TensorInfo
from orchestrator.tensors.pieces import Piece, Readable, StoredTensor, Tiling, read_raw
from orchestrator.tensors.regions import Box, Shape
from orchestrator.util.threads import spawn

STATE = "state"
# A lone tensor, as non-tensor state encodes it.
_A_TENSOR = re.compile(rb'\{"(cuda_)?tensor":(0|\[0,\d+\])\}')


class Checkpoint:
    """One commit. A shard's header is read only when one of its pieces is wanted."""

    def __init__(
        self,
        folder: Location,
        just_written: bool = False,
        hold: bool = False,
        manifest: Manifest | None = None,
    ) -> None:
        """With `hold`, the files stay open, so a job may prune the checkpoint meanwhile."""
        self.folder = self._files = folder
        self._just_written = just_written
        self._readers: dict[str, ShardReader] = {}
        self._opening: dict[str, threading.Lock] = {}
        self._windows = Windows()
        self._adapters: dict[str, dict[str, StoredTensor]] = {}
        self._rank: int | None = None
        with self._expecting(MANIFEST):
            self.manifest = manifest or Manifest.read(folder)
        if hold:
            shards = sorted(self.manifest.shards, key=lambda n: FILE_KINDS[TRAINABLE] not in n)
            self._files = folder.holding([*self.manifest.files, *shards])

    @cached_property
    def entries(self) -> dict[str, tuple[TensorInfo, StoredTensor]]:
        """Each tensor's description and stored pieces, by its key."""
        with parsing(self.folder / CATALOG):
            catalog = Catalog.decode(self.read_file(CATALOG))
            tilings: dict[tuple[Shape, int], Tiling] = {}
            entries = {}
            for info, index in catalog.tensors:
                if info.role in WEIGHT_ROLES and info.component not in self.manifest.models:
                    raise ValueError(f"{info.key!r} belongs to none of the models")
                if info.in_adapter:
                    entries[info.key] = (info, self._in_adapter(info))
                    continue
                layout = catalog.layouts[index]
                if (info.shape, index) not in tilings:
                    regions = [region for _, region in layout]
                    tilings[info.shape, index] = Tiling(info.key, info.shape, regions)
                tiling, piece = tilings[info.shape, index], partial(self._piece, info, layout)
                entries[info.key] = (info, StoredTensor(info.dtype, tiling, piece))
            return entries

    def open_ahead(self, rank: int) -> None:
        """Start to open the shards of `rank` in parallel. Errors are raised when one is read."""
        names = {shard_name(rank, kind) for kind in (STATE, *FILE_KINDS.values())}
        for name in names & self.manifest.shards.keys() if self.folder.has_slow_requests else ():
            spawn(partial(copy_context().run, self.shard, name))  # to retry as the step does

    def read_as(self, rank: int) -> None:
        """Where pieces differed by rank, read those that `rank` wrote from now on."""
        self._rank = rank

    def read_file(self, name: str) -> bytes:
        def read(file: Location) -> bytes:
            data = limits.read_small(file) if name == CATALOG else file.read()
            if FileDigest(len(data), checksum(data)) != self.manifest.files.get(name):
                raise DamageError(f"{file} is damaged: it fails its checksum")
            return data

        with self._expecting(name):
            return from_any_copy(self._files / name, read)

    def shard(self, name: str) -> ShardReader:
        if name not in self._readers:
            if name not in self.manifest.shards:
                raise DamageError(f"the manifest of {self.folder} does not list {name!r}")
            with self._opening.setdefault(name, threading.Lock()), self._expecting(name):
                if name not in self._readers:  # or another thread has just opened it
                    file, digest = self._files / name, self.manifest.shards[name]
                    kind = PooledShardReader if isinstance(file, Pooled) else ShardReader
                    self._readers[name] = kind(file, digest, self._windows)
        return self._readers[name]

    def model(self, component: str) -> Model:
        named = {
            name: (info, stored)
            for info, stored in self.entries.values()
            if info.component == component
            for name in (info.name, *info.aliases)
        }
        paths = self.manifest.models[component]
        omitted, prefix = self.manifest.omitted.items(), f"{component}/"
        return Model(
            tensors={name: stored for name, (_, stored) in named.items()},
            buffers=frozenset(name for name, (info, _) in named.items() if info.role == BUFFER),
            derived=frozenset(name for name, (info, _) in named.items() if info.is_derived),
            live_dtypes={name: info.live_dtype for name, (info, _) in named.items()},
            omitted={key.removeprefix(prefix): d for key, d in omitted if key.startswith(prefix)},
            extra_state=partial(self._extra_state, component),
            files={name: partial(self.read_file, path) for name, path in paths.items()},
        )

    def as_source(self) -> Source:
        return Source(
            format="orchestrator",
            folder=self.folder,
            tensors={key.replace("/", "."): stored for key, (_, stored) in self.entries.items()},
            models={component: self.model(component) for component in self.manifest.models},
            step=self.manifest.step,
            ranks=len(self.manifest.nodes),
            notes=("this checkpoint is not finite",) if self.manifest.non_finite else (),
            read_rest=self.verify_files,
        )

    def verify_files(self, all_shards: bool = False) -> None:
        """Check the small files, and the shards that reading every tensor does not cover."""
        for name in self.manifest.files:
            self.read_file(name)
        for name in self.manifest.shards:
            reader = self.shard(name)
            if all_shards or name.endswith(f"-{STATE}.safetensors") or self.manifest.per_rank:
                reader.verify()

    def _extra_state(self, component: str) -> dict[str, Readable | None]:
        found: dict[str, Readable | None] = {}
        for entry, ranks in self.manifest.state_ranks.items():
            if (name := entry.removeprefix(f"module/{component}/")) != entry:
                reader = self.shard(shard_name(ranks[0], STATE))
                encoded = _whole(reader, entry)
                is_tensor = _A_TENSOR.fullmatch(
                    read_raw(encoded, Box.whole(encoded.shape)).tobytes()
                )
                found[name] = _whole(reader, f"0:{entry}") if is_tensor else None
        return found

    def _in_adapter(self, info: TensorInfo) -> StoredTensor:
        file, name = info.in_adapter
        path = self.manifest.models[info.component][file]
        if path not in self._adapters:
            self._adapters[path] = tensors_in(str(self.folder / path), self.read_file(path))
        stored = self._adapters[path][name]
        if (stored.dtype, stored.shape) != (info.dtype, info.shape):
            raise DamageError(f"{self.folder / path} and the catalog disagree about {name!r}")
        return stored

    def _piece(self, info: TensorInfo, layout: Layout, index: int) -> Piece:
        rank, region = layout[index]
        name, kind = slot_name(info.key, region, info.shape), FILE_KINDS[info.role]
        if self._rank is not None and (own := shard_name(self._rank, kind)) in self.manifest.shards:
            rank = self._rank if name in self.shard(own).slots else rank
        if not (reader := self._readers.get(shard := shard_name(rank, kind))):
            with parsing(self.folder / CATALOG):
                reader = self.shard(shard)
        if reader.slot(name)[:2] != (info.dtype, region.size):
            raise DamageError(f"{reader.file} and the catalog disagree about {name!r}")
        return Piece(partial(reader.read, name))

    @contextmanager
    def _expecting(self, name: str) -> Iterator[None]:
        try:
            if self._just_written:
                (self.folder / name).wait_until_visible()
            yield
        except DamageError:
            check_not_lfs_pointer(self.folder / name)
            raise
        except (FileNotFoundError, IsADirectoryError) as error:
            raise DamageError(f"{self.folder / name} is missing{self._origin(name)}") from error

    def _origin(self, name: str) -> str:
        if name == MANIFEST:
            return ""
        rank, advice = writer_of(name), ""
        if self.manifest.origin:  # a snapshot, whose small files are rank 0's
            rank, advice = rank or 0, "; copy the snapshot_path of every node into one folder"
        if rank is None or rank >= len(self.manifest.nodes):
            return ""
        return f" (rank {rank} wrote it on {self.manifest.nodes[rank]}{advice})"


def _whole(reader: ShardReader, name: str) -> StoredTensor:
    slot = reader.slot(name)
    return StoredTensor.whole(name, slot.dtype, slot.shape, Piece(partial(reader.read, name)))
