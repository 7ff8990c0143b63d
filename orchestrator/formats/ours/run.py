"""A run's folder: its attempts at checkpoints, and their order."""

import json
import os
import posixpath
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from functools import cached_property
from itertools import compress
from operator import attrgetter
from typing import Any

from orchestrator.errors import CheckpointError
from orchestrator.formats.ours.generations import Fenced
from orchestrator.formats.ours.manifest import FORMAT, MANIFEST, VERSION, Lineage, Manifest, Metric
from orchestrator.formats.ours.rollback import Rollback, last_rollback
from orchestrator.formats.ours.shard import checksum
from orchestrator.storage import Location
from orchestrator.util.threads import prefetch_map

CONTROL = ".orchestrator"
MARK = ".orchestrator-attempt"
_DAMAGED = ".orchestrator-damaged"
UPLOADED = ".orchestrator-uploaded"  # in a snapshot that has become a checkpoint
_ATTEMPT = re.compile(r"step-([0-9]+)_e([0-9]+)_s([0-9]+)")
_TRAINERS = re.compile(r"checkpoint-[0-9]+")  # a commit may be moved into such a folder
_AWAITING_HOOK = "on-commit-"
_IDENTITY = re.compile(r"run-([0-9a-f]{12})")
_SNAPSHOTS = re.compile(r".*\.snapshots-[0-9a-f]{8}-[0-9a-f]{12}")
_ALWAYS_OURS = re.compile(
    r"rank-[0-9]+-[a-z]+\.safetensors|tensors\.json|manifest\.json\.partial"
    rf"|{re.escape(_DAMAGED)}|{re.escape(UPLOADED)}"
)

# How often a reader moves on to a newer checkpoint, when a job prunes the one that it is reading.
MOST_REREADS = 20
PRUNED_TOO_FAST = (
    "the job deletes its checkpoints faster than they can be read. Have it keep more checkpoints, "
    "with keep_last, or publish less often."
)


@dataclass(frozen=True, order=True)
class SaveAttempt:
    """One try at a save. Later ones sort last, whatever their step or their files' times."""

    generation: int
    sequence: int
    step: int
    run: Location = field(compare=False)
    within: str = field(default="", compare=False)  # a folder of the run

    @classmethod
    def named(cls, name: str, run: Location, within: str = "") -> "SaveAttempt | None":
        match = _ATTEMPT.fullmatch(name)
        attempt = cls(int(match[2]), int(match[3]), int(match[1]), run, within) if match else None
        return attempt if attempt and attempt.name == name else None

    @classmethod
    def at(cls, folder: Location) -> "SaveAttempt | None":
        """Return the attempt that a folder is, by its name. It may lie in a `checkpoint-N`."""
        if holds_commits(within := folder.parent) and not Run(within).control.is_folder():
            return cls.named(folder.name, within.parent, within.name)
        return cls.named(folder.name, within)

    @cached_property  # each save goes over all of a run's attempts, which may be thousands
    def name(self) -> str:
        return f"step-{self.step:08}_e{self.generation}_s{self.sequence}"

    @property
    def position(self) -> tuple[int, int]:
        return self.generation, self.sequence

    @cached_property
    def path(self) -> str:
        return posixpath.join(self.within, self.name)

    @property
    def folder(self) -> Location:
        return self.run / self.path

    def begin(self, files: Iterable[str], lineage: Lineage) -> None:
        """Mark the folder as ours. `files` will be written besides the shards and manifest."""
        mark = {"format": FORMAT, "version": VERSION, "files": sorted(files)}
        mark["lineage"] = asdict(lineage)
        (self.folder / MARK).write([json.dumps(mark).encode()])
        self.folder.sync()  # or a power cut could keep the other files and lose the mark

    def check_current(self) -> None:
        """Delete the attempt and raise if a newer job, which may have pruned it, has begun."""
        try:
            Run(self.run).check_not_superseded(self.generation)
        except CheckpointError:
            self.delete()
            raise

    def is_committed(self) -> bool:
        return (self.folder / MANIFEST).is_still_file()

    def is_ours(self) -> bool:
        """Return whether the folder is no link and has our mark. We delete nothing else."""
        is_linked = self.folder.is_link() or (self.within and self.folder.parent.is_link())
        return not is_linked and self._mark() is not None

    def marked_lineage(self) -> Lineage | None:
        """Return the lineage in the mark, for when the manifest is damaged or not yet there."""
        with suppress(FileNotFoundError, ValueError, LookupError, TypeError, AttributeError):
            if (mark := self._mark()) and mark["version"] < 3:
                return Lineage.unrecorded("", self.generation, self.sequence)
            return Lineage.decode((mark or {})["lineage"])
        return None

    def is_marked_damaged(self) -> bool:
        return (self.folder / _DAMAGED).is_file()

    def mark_damaged(self) -> None:
        if self.is_ours():
            (self.folder / _DAMAGED).claim()

    def delete(self) -> None:
        """Delete our files, manifest first and mark last, so a crash leaves a folder we know.

        What others have put into the folder stays, and the folder with it.
        """
        with suppress(FileNotFoundError):  # someone else is deleting it too
            files = self._small_files()
            self.folder.remove_files([MANIFEST])
            self.folder.sync()
            always = filter(_ALWAYS_OURS.fullmatch, map(self.folder.owner_of, self.folder.names()))
            remove_listed(self.folder, {*files, *always})
            self.folder.sync()
            is_empty = set(self.folder.names()) <= {MARK}
            self.folder.remove_files([MARK])
            if is_empty:
                self.folder.remove()

    def _small_files(self) -> Iterable[str]:
        if "files" in (mark := self._mark() or {}):
            return map(str, mark["files"])
        with suppress(CheckpointError, FileNotFoundError):  # in format 1, only the manifest knows
            return Manifest.read(self.folder).files
        return ()

    def _mark(self) -> dict[str, Any] | None:
        names = self.folder.names()
        if MARK not in names:
            return {} if not names and self.folder.is_folder() else None
        text = (self.folder / MARK).read()
        with suppress(ValueError, LookupError, TypeError):
            mark = dict(json.loads(text))
            return mark if mark["format"] == FORMAT and mark["version"] <= VERSION else None
        # A job that died while it wrote the mark has left nothing else.
        opening = json.dumps({"format": FORMAT}).encode()[:-1]
        return {} if names == [MARK] and opening.startswith(text[: len(opening)]) else None


def holds_commits(folder: Location) -> bool:
    """Return whether commits may lie in this subfolder of a run, as in `checkpoint-N`."""
    return bool(_TRAINERS.fullmatch(folder.name))


def name_for_snapshots(run: str, identity: str) -> str:
    """Name a run's folder in a `snapshot_path`. A copy of the run has another."""
    label = re.sub(r"[^A-Za-z0-9_-]", "_", posixpath.basename(run))[:64]
    return f"{label}.snapshots-{checksum(os.fsencode(run))[:8]}-{identity}"


def snapshot_folders(place: Location) -> list[Location]:
    """Return the runs' folders in `place`, if that is a `snapshot_path`."""
    return [place / name for name in place.names() if _SNAPSHOTS.fullmatch(name)]


def remove_listed(folder: Location, paths: Collection[str]) -> None:
    """Remove `paths` under `folder`, and the folders that become empty. No link is followed."""
    inside = defaultdict(list)
    for name, _, rest in (path.partition("/") for path in paths if "/" in path):
        inside[name].append(rest)
    names = folder.names()
    for name in (name for name in names if name in inside and not (folder / name).is_link()):
        remove_listed(folder / name, inside[name])
        if not (folder / name).names():
            (folder / name).remove()
    folder.remove_files([name for name in names if folder.owner_of(name) in paths])


@dataclass(frozen=True)
class Run(Fenced):
    control_name = CONTROL
    # By name, since each save lists the run, which may hold thousands.
    _parsed: dict[str, SaveAttempt | None] = field(default_factory=dict, init=False, compare=False)
    # The metrics of each file of annotations, which never changes.
    annotated: dict[str, dict[str, Metric]] = field(default_factory=dict, init=False, compare=False)

    def exists(self) -> bool:
        return self.control.is_folder() or bool(self.attempts())

    def attempts(self, names: Sequence[str] | None = None) -> list[SaveAttempt]:
        """`names` are the folder's, if the caller has listed it."""
        names = self.folder.names() if names is None else names
        known = self._parsed
        found = [known.get(name) or SaveAttempt.named(name, self.folder) for name in names]
        known.clear()
        known.update(zip(names, found, strict=True))
        for within in filter(_TRAINERS.fullmatch, names):
            inside = (self.folder / within).names()
            found += [SaveAttempt.named(name, self.folder, within) for name in inside]
        return sorted(filter(None, found), key=attrgetter("generation", "sequence", "step"))

    def commits(self) -> list[SaveAttempt]:
        listed, attempts = None, self.attempts()
        while attempts != listed:  # those that were listed may have made way for a new one
            answers = prefetch_map(SaveAttempt.is_committed, attempts, self.folder.readers(1))
            if commits := [*compress(attempts, [*answers])]:
                return commits
            listed, attempts = attempts, self.attempts()
        return []

    def awaiting_hook(self) -> set[str]:
        """Return the names of the attempts for which `on_commit` has yet to return."""
        names = self.control.names()
        return {n.removeprefix(_AWAITING_HOOK) for n in names if n.startswith(_AWAITING_HOOK)}

    def hook_marker(self, name: str) -> Location:
        """Return the marker of a pending `on_commit`. A copy of the checkpoint lacks it."""
        return self.control / (_AWAITING_HOOK + name)

    def identity(self) -> str | None:
        """Return the random name that ties snapshots on the nodes' disks to this very folder."""
        matches = map(_IDENTITY.fullmatch, self.control.names())
        return min((match[1] for match in matches if match), default=None)

    def identity_marker(self, identity: str) -> Location:
        return self.control / f"run-{identity}"

    def _generations_in_names(self) -> Iterable[int]:
        names = self.folder.names()
        return [last_rollback(names), *(attempt.generation for attempt in self.attempts(names))]

    def _superseded(self, who: str) -> CheckpointError:
        last = last_rollback(self.folder.names())
        if last and last + 1 >= self.latest_generation():  # a rollback claims the one after its own
            return CheckpointError(Rollback.read(self.folder, last).describe(self.folder))
        return CheckpointError(
            f"a newer job is saving to {self.folder}, so {who} is superseded. Stop it, or give it "
            "a run folder of its own."
        )
