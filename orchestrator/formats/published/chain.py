"""Reads a version through its bases, back to a full version or to the one that a follower holds."""

from collections import deque
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from orchestrator.errors import DamageError, reading
from orchestrator.formats.ours.checkpoint import Checkpoint
from orchestrator.formats.ours.manifest import Manifest, Published
from orchestrator.formats.ours.shard import FileDigest, ShardReader, checksum
from orchestrator.formats.published.files import Folder, InMemory, Patched, Patching
from orchestrator.formats.published.patch import FRAME_BYTES
from orchestrator.formats.published.versions import VERSION_MANIFEST, Version, stored_name
from orchestrator.formats.source import Model
from orchestrator.storage import Location
from orchestrator.util.threads import default_workers, prefetch_map

MOST_PATCHES = 128  # in a row. However small, each costs a newcomer some requests.


@dataclass(frozen=True)
class Link:
    """One committed version."""

    folder: Location
    manifest: Manifest
    published: Published

    @classmethod
    def read(cls, folder: Location) -> "Link":
        with reading():
            manifest = Manifest.read(folder, VERSION_MANIFEST)
        if not (published := manifest.published) or not (published.is_full or published.base):
            raise DamageError(f"{folder / VERSION_MANIFEST} describes no published version")
        return cls(folder, manifest, published)

    @cached_property
    def files(self) -> dict[str, FileDigest]:
        return self.manifest.files | self.manifest.shards

    @property
    def stored(self) -> dict[str, int]:
        """The size of each file in its folder, by its name there."""
        files, published = self.files, self.published
        whole = files if published.is_full else files.keys() & published.replaced
        sizes = {stored_name(name): files[name].size for name in whole}
        return sizes | {stored_name(n, True): file.size for n, file in published.patches.items()}


class Loaded(Checkpoint):
    """A version in memory, verified as a whole. It never changes."""

    def __init__(self, link: Link, files: dict[str, InMemory]) -> None:
        super().__init__(Folder(str(link.folder), files), manifest=link.manifest)
        self.link, self.files = link, files
        self._readers = {n: _LoadedShard(files[n], d) for n, d in link.manifest.shards.items()}

    def model(self, component: str) -> Model:
        model = super().model(component)
        del self.entries  # they refer back to this, so only the collector would free its memory
        return model

    def verify(self, names: set[str]) -> None:
        for name in names & self.manifest.files.keys():
            if checksum(self.files[name].data.data) != self.manifest.files[name].checksum:
                raise DamageError(f"{self.files[name]} is damaged: it fails its checksum")
        readers = [(self.files[n], self._readers[n]) for n in names & self._readers.keys()]
        checks = (
            partial(reader.check, name, 0, file.data.data[slot.start : slot.stop])
            for file, reader in readers
            for name, slot in reader.slots.items()
        )
        deque(prefetch_map(lambda check: check(), checks, default_workers(), ahead=8), maxlen=0)


class _LoadedShard(ShardReader):
    def read(self, name: str, offset: int, out: memoryview) -> None:
        self.file.read_into(self.slots[name].start + offset, out)


def open_version(link: Link, hold: bool = False) -> Checkpoint:
    """Open a version for reading from storage. With `hold`, its files stay open."""
    files: dict[str, Location] = {}
    for name, (base, patches) in _sources(link, None, hold).items():
        patching = Patching(base, patches, link.files[name].size)
        files[name] = Patched(str(base), patching) if patches else base
    return Checkpoint(Folder(str(link.folder), files), manifest=link.manifest)


def load_version(link: Link, held: Loaded | None) -> Loaded:
    """Read a version into memory. It shares the files that have not changed with `held`."""
    files, due = dict[str, InMemory](), dict[str, Patching]()
    for name, (base, patches) in _sources(link, held, hold=not held).items():
        if isinstance(base, InMemory) and not patches:
            files[name] = base
        else:
            due[name] = Patching(base, patches, link.files[name].size)
    deque(prefetch_map(Patching.fetch, due.values(), link.folder.readers(1)), maxlen=0)
    for name, patching in due.items():
        files[name] = InMemory(str(patching.base), np.empty(patching.size, np.uint8))
    frames = (
        partial(patching.fill, index, files[name].data[start : start + FRAME_BYTES])
        for name, patching in due.items()
        for index, start in enumerate(range(0, patching.size, FRAME_BYTES))
    )
    workers = max((each.base.readers(default_workers()) for each in due.values()), default=1)
    deque(prefetch_map(lambda fill: fill(), frames, workers), maxlen=0)
    loaded, known = Loaded(link, files), held.link.files if held else {}
    loaded.verify({n for n, digest in link.files.items() if n in due or digest != known.get(n)})
    return loaded


_Source = tuple[Location, list[tuple[Location, FileDigest]]]  # a whole file, and its patches


def _sources(link: Link, held: Loaded | None, hold: bool) -> dict[str, _Source]:
    chain, reaches_held = _chain(link, held.link.folder if held else None)
    whole = {**held.files} if held and reaches_held else {}
    sources: dict[str, _Source] = {name: (file, []) for name, file in whole.items()}
    for each in reversed(chain):
        folder = each.folder.holding(each.stored) if hold else each.folder
        is_start = each is chain[-1] and not reaches_held
        for name in each.files if is_start else each.published.replaced:
            sources[name] = folder / stored_name(name), []
        for name, digest in () if is_start else each.published.patches.items():
            if name in sources:
                sources[name][1].append((folder / stored_name(name, is_patch=True), digest))
    if lacking := link.files.keys() - sources.keys():
        raise DamageError(f"neither {link.folder} nor its bases have {min(lacking)!r}")
    return {name: sources[name] for name in link.files}


def _chain(link: Link, held: Location | None) -> tuple[list[Link], bool]:
    """List a version and its bases, newest first. Also tell whether they end at `held`."""
    chain, home = [link], link.folder.parent
    goal = Version.named(held.name, home) if held else None
    to_full: list[Link] = []
    allowed = 0  # in bytes: what that full version would cost
    while len(chain) <= 4 * MOST_PATCHES:
        last = chain[-1]
        base = Version.named(last.published.base or "", home)
        if base and base == goal:
            return chain, True
        if last.published.is_full and not to_full:
            to_full, allowed = [*chain], last.manifest.size
        allowed -= sum(file.size for file in last.published.patches.values())
        is_on_the_way = base and goal and base.publisher == goal.publisher and base > goal
        if not base or (to_full and not (is_on_the_way and allowed > 0)):
            break
        chain.append(Link.read(base.folder))
    if not to_full:
        raise DamageError(f"the bases of {link.folder} lead to no full version")
    return to_full, False
