"""The folder that weights are published to: its versions, their order, and which of them may go."""

import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from urllib.parse import quote

from orchestrator.errors import CheckpointError
from orchestrator.formats.ours.catalog import CATALOG
from orchestrator.formats.ours.generations import Fenced
from orchestrator.storage import Location

VERSION_MANIFEST = "published.json"
_VERSION = re.compile(r"version-([0-9]+)\.([0-9]+)_step-([0-9]+)_([0-9a-f]{12})_(full|patch)")
_OUR_FILES = re.compile(r".+\.(whole|zpatch)|published\.json\.partial")


@dataclass(frozen=True, order=True)
class Version:
    """A version's folder, committed or not. Later ones sort last, whatever their step."""

    generation: int
    sequence: int
    step: int
    publisher: str  # random, so that no name comes twice even if the folder is emptied
    is_full: bool
    home: Location = field(compare=False)

    @classmethod
    def named(cls, name: str, home: Location) -> "Version | None":
        if not (match := _VERSION.fullmatch(name)):
            return None
        generation, sequence, step = map(int, match.groups()[:3])
        version = cls(generation, sequence, step, match[4], match[5] == "full", home)
        return version if version.name == name else None

    @property
    def name(self) -> str:
        number, kind = f"{self.generation}.{self.sequence:06}", "full" if self.is_full else "patch"
        return f"version-{number}_step-{self.step}_{self.publisher}_{kind}"

    @property
    def folder(self) -> Location:
        return self.home / self.name

    def is_committed(self) -> bool:
        return (self.folder / VERSION_MANIFEST).is_still_file()

    def delete(self) -> None:
        """Delete our files, the manifest first. What others have put into the folder stays."""
        if (folder := self.folder).is_link():
            return
        with suppress(FileNotFoundError):  # someone else is deleting it too
            folder.remove_files([VERSION_MANIFEST])
            folder.sync()
            folder.remove_files(
                [n for n in folder.names() if _OUR_FILES.fullmatch(folder.owner_of(n))]
            )
            if not folder.names():
                folder.remove()


def stored_name(name: str, is_patch: bool = False) -> str:
    """Name a file within its version. No loader takes that for a model, and we know it as ours."""
    return f"{quote(name, safe='')}.{'zpatch' if is_patch else 'whole'}"


def is_version(folder: Location) -> bool:
    """Tell it by its name or, if it is a full one that was renamed, by its files."""
    is_named = bool(Version.named(folder.name, folder.parent))
    return is_named or {VERSION_MANIFEST, stored_name(CATALOG)} <= {*folder.names()}


@dataclass(frozen=True)
class Publication(Fenced):
    control_name = ".orchestrator-published"

    def exists(self) -> bool:
        names = self.folder.names()
        return self.control_name in names or any(map(_VERSION.fullmatch, names))

    def versions(self) -> list[Version]:
        return sorted(filter(None, (Version.named(n, self.folder) for n in self.folder.names())))

    def commits(self) -> list[Version]:
        return [version for version in self.versions() if version.is_committed()]

    def newest(self) -> Version:
        listed, versions = None, self.versions()
        while versions != listed:  # those that were listed may have made way for a new one
            if found := newest_committed(versions):
                return found
            listed, versions = versions, self.versions()
        raise CheckpointError(f"nothing has been published to {self.folder} yet")

    def line(self) -> list[Version]:
        """List the committed versions, oldest first, without those that a rollback went behind."""
        line: list[Version] = []
        for version in self.commits():
            line = [*(each for each in line if each.step < version.step), version]
        return line

    def prunable(self, keep_last: int | None) -> tuple[list[Version], list[Version]]:
        """Return the versions that no kept one builds on, and the incomplete ones."""
        if not (commits := self.commits()):
            return [], []
        earlier = (each for each in self.versions() if each < commits[-1])
        expired = unneeded(commits, commits[-keep_last:][0]) if keep_last else []
        return expired, [each for each in earlier if not each.is_committed()]

    def _generations_in_names(self) -> Iterable[int]:
        return (version.generation for version in self.versions())

    def _superseded(self, who: str) -> CheckpointError:
        return CheckpointError(
            f"a newer job is publishing to {self.folder}, so {who} is superseded. Stop it, or "
            "publish to another folder."
        )


def newest_committed(versions: Sequence[Version]) -> Version | None:
    return next(filter(Version.is_committed, reversed(versions)), None)


def unneeded(versions: Sequence[Version], oldest_kept: Version) -> list[Version]:
    """Return the versions before the full one that `oldest_kept` builds on, newest first.

    Deleted in that order, no patch outlasts its base.
    """
    full = newest_committed([each for each in versions if each.is_full and each <= oldest_kept])
    return [each for each in reversed(versions) if full and each < full]


def versions_at(folder: Location) -> list[Version]:
    """Return the committed versions of a publication, or the one that `folder` is."""
    itself = Version.named(folder.name, folder.parent)
    return [*filter(Version.is_committed, [itself] if itself else Publication(folder).versions())]
