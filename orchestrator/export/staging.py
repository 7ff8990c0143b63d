"""An export is built whole in a staging folder, then swapped into its destination.

Where one file differs, as a rule the weights, a single rename replaces it. Otherwise the old entry
points go first and the new ones land last, so after a crash the destination is old, new, or refuses
to load. It is never a mix.
"""

import posixpath
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass

from orchestrator.errors import CheckpointError, format_names
from orchestrator.export.destination import (
    is_for_people,
    may_hold_weights,
    old_weights,
    overriding,
    weights_in,
)
from orchestrator.export.layout import Export, WeightFile
from orchestrator.formats.detect import is_ours
from orchestrator.formats.ours.shard import checksum
from orchestrator.formats.published.versions import Publication, is_version
from orchestrator.libraries.hf_names import (
    ADAPTER_CONFIG,
    DIFFUSERS_WEIGHTS,
    WEIGHTS,
    index_of,
    set_of,
)
from orchestrator.storage import Location
from orchestrator.storage.base import Bytes
from orchestrator.util.waiting import track_progress

_ENTRY_POINTS = {
    ADAPTER_CONFIG,
    WEIGHTS,
    DIFFUSERS_WEIGHTS,
    *map(index_of, (WEIGHTS, DIFFUSERS_WEIGHTS)),
    ".metadata",  # DCP's
}
_MOST_COMPARED = 64 << 20  # bytes, which any tokenizer stays below
PREFIX = ".orchestrator-export-"  # of a staging folder
_TEMPLATES = "additional_chat_templates"


@dataclass(frozen=True)
class Staging:
    destination: Location
    token: str

    @property
    def name(self) -> str:
        return f"{self._prefix}{self.token}"

    @property
    def folder(self) -> Location:
        return self._home / self.name

    def begin(self, rank: int = 0) -> None:
        """Make the staging folder, with a file by which others see that `rank` is there."""
        for place in (self.destination, self.destination.parent):
            if place.is_file():
                raise CheckpointError(f"{place} is a file; export to a folder")
        if is_ours(self.destination):
            raise CheckpointError(f"{self.destination} is a checkpoint; export to another folder")
        if Publication(self.destination).exists() or is_version(self.destination):
            raise CheckpointError(
                f"{self.destination} holds published weights; export to another folder"
            )
        self.delete_leftovers(self._home, but=self.name)
        (self.folder / str(rank)).write([])

    def ranks(self) -> list[int]:
        """Return the ranks that have begun this export on the storage that this host sees."""
        return [int(name) for name in self.folder.names() if name.isdecimal()]

    def delete_leftovers(self, home: Location, but: str = "") -> None:
        """Delete the folders that exports to this destination have left in `home`."""
        staging_name = re.compile(re.escape(self._prefix) + "[0-9a-f]{12}")
        for name in filter(staging_name.fullmatch, home.names()):
            if name != but:
                (home / name).remove()

    def write(self, name: str, chunks: Iterable[Bytes]) -> None:
        (self._output / name).write(chunks)

    def read_back(self, names: Sequence[str]) -> Export:
        """Describe the staged files that a model's own code has written as an `Export`."""
        held = {name: weights_in(self._output / name) for name in names if may_hold_weights(name)}
        weights = [WeightFile(name, tensors) for name, tensors in held.items() if tensors]
        return Export(weights, {n: (self._output / n).read for n in names if not held.get(n)})

    def delete_stale(self, names: Sequence[str]) -> list[str]:
        """Make way for `names`, which must be staged by now. Returns what it has done, as text."""
        for name in names:
            if not (self._output / name).wait_until_visible():
                raise CheckpointError(f"{self._output / name} was not written; nothing is replaced")
        folders = sorted({"", _TEMPLATES, *map(posixpath.dirname, names)})
        listed = (posixpath.join(f, name) for f in folders for name in self._at(f).names())
        present = [name for name in listed if (self.destination / name).is_file()]
        doomed, aside = old_weights(present, names), overriding(present, names)
        if aside or not set(doomed) <= set(names):  # otherwise `publish` replaces them
            self._remove(doomed)
        for name in aside:
            (self.destination / name).move_to(self.destination / f"{name}.stale")
        self._sync(aside)
        done = {
            "deleted stale": [name for name in doomed if name not in names],
            "added .stale to the name of": aside,
            "kept the destination's own": self._kept(names),
        }
        return [f"{action} {format_names(files)}" for action, files in done.items() if files]

    def publish(self, names: Sequence[str]) -> None:
        kept = self._kept(names)
        changed = [n for n in track_progress(names) if n not in kept and not self._is_in_place(n)]
        if len(changed) > 1:
            entry_points, _ = _entry_points_apart(names)
            changed = list(dict.fromkeys(changed + entry_points))
            # Some loaders need no index, so old shards must not stand beside new ones either.
            weights = [name for name in changed if set_of(name) or name in entry_points]
            self._remove([name for name in weights if (self.destination / name).is_file()])
        for group in reversed(_entry_points_apart(changed)):
            for name in track_progress(group):
                (self._output / name).move_to(self.destination / name)
            self._sync(group)
        self.discard()

    def discard(self) -> None:
        self.folder.remove()

    def _is_in_place(self, name: str) -> bool:
        """Return whether the destination has this file already. Weights always count as new."""
        old, new = self.destination / name, self._output / name
        if set_of(name) or not old.is_still_file() or old.is_link():
            return False
        return old.size() == new.size() <= _MOST_COMPARED and old.read() == new.read()

    def _remove(self, names: Sequence[str]) -> None:
        # Freeing a large file takes long, so a link puts that off until the destination loads.
        for name in names if self.destination.is_local else ():
            with suppress(OSError):
                (self.destination / name).link_to(self.folder / "old" / name)
        for group in _entry_points_apart(names):
            for name in group:
                (self.destination / name).remove()
            self._sync(group)

    def _kept(self, names: Sequence[str]) -> list[str]:
        return [n for n in names if is_for_people(n) and (self.destination / n).is_still_file()]

    def _at(self, folder: str) -> Location:
        return self.destination / folder if folder else self.destination

    def _sync(self, names: Sequence[str]) -> None:
        for folder in {(self.destination / name).parent for name in names}:
            with suppress(FileNotFoundError):  # on Mountpoint, it has gone with its last file
                folder.sync()

    @property
    def _output(self) -> Location:
        return self.folder / "output"

    @property
    def _home(self) -> Location:
        return self.destination.parent if self.destination.can_stage_beside() else self.destination

    @property
    def _prefix(self) -> str:
        name = checksum(self.destination.name.encode(errors="surrogateescape"))
        return f"{PREFIX}{name[:8]}-"


def _entry_points_apart(names: Sequence[str]) -> tuple[list[str], list[str]]:
    first = [name for name in names if name.rpartition("/")[2] in _ENTRY_POINTS]
    return first, [name for name in names if name not in first]
