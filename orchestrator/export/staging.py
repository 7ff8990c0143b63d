"""An export is built whole in a staging folder, then swapped into its destination.

The old entry points go first and the new ones land last, so after a crash the destination is old,
new, or refuses to load. It is never a mix.
"""

import posixpath
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from orchestrator.control.progress import track_progress
from orchestrator.errors import CheckpointError, DamageError
from orchestrator.export.files import METADATA
from orchestrator.formats import limits
from orchestrator.formats.containers.safetensors import read_header
from orchestrator.formats.detect import is_ours
from orchestrator.formats.ours.shard import checksum
from orchestrator.libraries.hf_names import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    CONFIG,
    DIFFUSERS_WEIGHTS,
    MODEL_CARD,
    WEIGHTS,
    index_of,
    set_of,
    would_override,
)
from orchestrator.storage import Location
from orchestrator.storage.base import Bytes

_ENTRY_POINTS = {
    ADAPTER_CONFIG,
    WEIGHTS,
    DIFFUSERS_WEIGHTS,
    *map(index_of, (WEIGHTS, DIFFUSERS_WEIGHTS)),
}
_TEMPLATES = "additional_chat_templates"


@dataclass(frozen=True)
class Staging:
    destination: Location
    token: str

    @property
    def folder(self) -> Location:
        return self._home / f"{self._prefix}{self.token}"

    def begin(self) -> bool:
        """Several nodes may begin the same export. For each destination, one gets True."""
        if self.destination.is_file():
            raise CheckpointError(f"{self.destination} is a file; export to a folder")
        if is_ours(self.destination):
            raise CheckpointError(f"{self.destination} is a checkpoint; export to another folder")
        for name in self._home.names():  # left by exports that died
            if (
                re.fullmatch(re.escape(self._prefix) + "[0-9a-f]{12}", name)
                and self.token not in name
            ):
                (self._home / name).remove()
        return (self.folder / "publisher").claim()

    def write(self, name: str, chunks: Iterable[Bytes]) -> None:
        (self._output / name).write(chunks)

    def delete_stale(self, names: Sequence[str]) -> list[str]:
        """Delete the files that would load in place of `names`, which must be staged by now."""
        for name in names:
            if not (self._output / name).wait_until_visible():
                raise CheckpointError(f"{self._output / name} was not written; nothing is replaced")
        folders = {"", _TEMPLATES, *(posixpath.dirname(name) for name in names)}
        present = [posixpath.join(f, name) for f in sorted(folders) for name in self._at(f).names()]
        # Weights in another format lose against safetensors.
        sets = {set_of(re.sub(r"\bpytorch_model\.bin", WEIGHTS, name)) for name in names} - {None}
        doomed = {
            ADAPTER_CONFIG,
            ADAPTER_WEIGHTS,
            *(n for n in names if n.endswith(ADAPTER_CONFIG)),
        }
        full = [name for name in present if set_of(name) in (WEIGHTS, DIFFUSERS_WEIGHTS)]
        is_adapter = any(name.endswith(ADAPTER_CONFIG) for name in names) and WEIGHTS not in sets
        if full and is_adapter and self._replaces_full_model(full, names):
            doomed |= {*full, CONFIG}
        stale = [
            name
            for name in present
            if name in doomed
            or set_of(name) in sets
            or (name not in names and would_override(name, names))
        ]
        stale = [name for name in stale if (self.destination / name).is_file()]
        for group in _entry_points_apart(stale):
            for name in group:
                (self.destination / name).remove()
            self._sync(group)
        return stale

    def publish(self, names: Sequence[str]) -> None:
        names = [name for name in names if name != MODEL_CARD or not self.has_model_card()]
        for group in reversed(_entry_points_apart(names)):
            for name in track_progress(group):
                (self._output / name).move_to(self.destination / name)
            self._sync(group)
        self.discard()

    def has_model_card(self) -> bool:
        """People write in it, so it is never replaced."""
        return (self.destination / MODEL_CARD).is_file()

    def discard(self) -> None:
        self.folder.remove()

    def _replaces_full_model(self, full: Sequence[str], names: Sequence[str]) -> bool:
        """An adapter replaces an earlier export of ours, but never what may be its base model."""
        try:
            for name in names:
                if name.endswith(ADAPTER_CONFIG):
                    config = limits.parse_json((self._output / name).read())
                    base = str(config.get("base_model_name_or_path")).rstrip("/")
                    if base.rpartition("/")[2] in (self.destination.name, "."):
                        return False
            weights = (self.destination / name for name in full if not name.endswith(".json"))
            return all(METADATA.items() <= read_header(file).metadata.items() for file in weights)
        except DamageError:
            return False

    def _at(self, folder: str) -> Location:
        return self.destination / folder if folder else self.destination

    def _sync(self, names: Sequence[str]) -> None:
        for folder in {(self.destination / name).parent for name in names}:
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
        return f".orchestrator-export-{name[:8]}-"


def _entry_points_apart(names: Sequence[str]) -> tuple[list[str], list[str]]:
    first = [name for name in names if name.rpartition("/")[2] in _ENTRY_POINTS]
    return first, [name for name in names if name not in first]
