"""The `checkpoint-N` folders of an `output_dir`.

Each folder is an export with `trainer_state.json`. The commit that it was made from lies within it.
"""

import os
import re
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from fnmatch import filter as matching
from pathlib import PurePath
from typing import Any

from orchestrator import list_checkpoints
from orchestrator.storage import Location, locate, new_token

TRAINER_STATE = "trainer_state.json"
MANIFEST = "manifest.json"  # of a commit
# Without these files, a folder is not taken for a checkpoint.
_ENTRY_POINTS = (TRAINER_STATE, MANIFEST)
_FOLDER = re.compile(r"checkpoint-([0-9]+)")
# Where folders are built and deleted. The Trainer keeps names with an underscore from the Hub.
_WORK = "_orchestrator"
# What a Trainer, stock or managed, writes into a folder. Beside a later save it would make a mix.
_TRAINERS_OWN = re.compile(
    r"(adapter_|pytorch_)?model(-[0-9]+-of-[0-9]+|_fsdp)?\.(safetensors|bin)(\.index\.json)?"
    r"|adapter_config\.json|trainer_state\.json"
    r"|(optimizer|scheduler|scaler)\.(pt|bin)|rng_state(_[0-9]+)?\.pth|training_args\.bin"
    r"|global_step[0-9]+|latest|zero_to_fp32\.py|(optimizer|pytorch_model_fsdp)_[0-9]+"
    r"|step-[0-9]+_e[0-9]+_s[0-9]+"
)


class Folders:
    def __init__(self, output_dir: str) -> None:
        self._home = locate(output_dir)
        self._as_given = PurePath(str(self._home) if ":" in output_dir else output_dir)
        self.is_remote = not self._home.is_local  # then there are none, but only the commits
        self._work = self._home / _WORK
        self._deleted = self._work / "deleted"  # NFS keeps the files that a reader has open
        self.empty_run = self._work / "resuming"

    @property
    def has_rollback(self) -> bool:
        return bool(matching(self._home.names(), "rollback-e*.json"))

    def of(self, step: int) -> Location:
        return self._home / f"checkpoint-{step}"

    def path_of(self, step: int) -> str:
        """Return a folder's path as the stock Trainer would spell it."""
        return str(self.of(step) if self.is_remote else self._as_given / self.of(step).name)

    def by_step(self) -> dict[int, Location]:
        matches = map(_FOLDER.fullmatch, [] if self.is_remote else self._home.names())
        found = {int(match[1]): self._home / match[0] for match in matches if match}
        return {step: found[step] for step in sorted(found) if found[step].is_folder()}

    def is_missing(self, path: Location) -> bool:
        """Return whether `path` names a `checkpoint-N` of this run that is not there."""
        is_named = _FOLDER.fullmatch(path.name) and path.parent.is_same(self._home)
        return bool(is_named) and not path.is_folder()

    def staged(self, step: int) -> Location:
        return self._work / self.of(step).name

    def holding(self, commit: str) -> str | None:
        """Return the whole folder that a commit lies in, which may be a copy under any name."""
        folder = locate(os.path.dirname(commit))
        is_run = folder == self._home  # `save_state` writes that file there
        return str(folder) if not is_run and is_whole(folder) else None

    def join(self, rank: int) -> None:
        """Leave a file by which nodes that turn out to share a disk see each other."""
        (self._work / str(rank)).write([])

    def is_first(self, rank: int) -> bool:
        """Return whether no lower rank has joined on this disk."""
        return all(int(name) >= rank for name in self._work.names() if name.isdecimal())

    def clear(self, step: int) -> None:
        """Remove what an earlier save left in a folder. Files of other code stay."""
        self._take_commits_out(step)
        for name in sorted(self.of(step).names(), key=lambda name: name != TRAINER_STATE):
            if _TRAINERS_OWN.fullmatch(name):
                self._delete(self.of(step) / name)

    def publish(self, step: int, state: str, commit: str | None, is_cleared: bool) -> None:
        """Move the staged folder into place or, where that cannot be done, its files."""
        new, folder = self.staged(step), self.of(step)
        (new / TRAINER_STATE).write([state.encode()])
        (self._take_commits_out if is_cleared else self.clear)(step)
        if folder.is_listed() or not new.rename(folder):
            for name in (name for name in new.names() if (new / name).is_folder()):
                (folder / name).remove()
            for name in _files_in(new):
                (new / name).move_to(folder / name)
            new.remove()
        # Last, so that the commit is never where a restore would not look.
        if commit:
            _move(locate(commit), moved := folder / locate(commit).name)
            for each in list_checkpoints(str(self._home)):
                is_replaced = each.step == step and locate(each.path).name != moved.name
                if is_replaced and each.is_current:
                    self._copy_linked_files(moved)
                # What a rollback has abandoned is left to the rotation, so that it can be undone.
                if is_replaced and (
                    each.is_current or (each.is_abandoned and not self.has_rollback)
                ):
                    self._delete_unless_pinned(self._within(each), [each])
        self._deleted.remove()  # only now, since freeing large files takes long

    def rotate(
        self,
        limit: int,
        spared: Collection[str | None],
        is_own_step: Callable[[int], bool],
        spares_finite: bool = True,
    ) -> None:
        """Delete down to `limit`: first what a rollback has abandoned, and then the oldest.

        Symbolic links, pinned checkpoints, and those of a job that this one did not resume, stay
        and do not count. For a folder with no commit, `is_own_step` tells whose it is. A commit
        with no folder counts as the oldest.
        """
        commits = list_checkpoints(str(self._home))
        held: dict[Location, list[Any]] = {self._within(commit): [commit] for commit in commits}
        for step, folder in self.by_step().items():  # mounts keep no times for folders
            inside = [place for place in held if place.parent == folder]
            if not folder.is_link() and (inside or is_own_step(step)):
                held[folder] = [commit for place in inside for commit in held.pop(place)]
        counted = [
            place
            for place, inner in held.items()
            if all(_is_this_jobs(c) and not c.is_pinned for c in inner)
        ]
        counted.sort(key=lambda place: not held[place] or any(c.is_current for c in held[place]))
        finite = [c for c in commits if spares_finite and c.is_current and c.is_finite][-1:]
        kept = {locate(each) for each in spared if each}
        doomed = [
            place
            for place in counted
            if locate(str(place)) not in kept and not any(c in finite for c in held[place])
        ]
        for place in doomed[: max(len(counted) - limit, 0)]:
            self._delete_unless_pinned(place, held[place])
        self._deleted.remove()

    def clear_leftovers(self) -> None:
        with suppress(OSError):
            if not self.is_remote:
                self._work.remove()

    def tidy(self, rank: int) -> None:
        """Remove what this rank has left. A newer job may be at work there already."""
        if self.is_remote:
            return
        with suppress(OSError):
            for own in (self.empty_run, self._deleted, self._work / str(rank)):
                own.remove()
            if not self._work.names():
                self._work.remove()

    def _within(self, commit: Any) -> Location:
        """Return a commit's folder. Unlike `locate`, this follows no link."""
        return self._home / str(PurePath(commit.path).relative_to(str(self._home)))

    def _take_commits_out(self, step: int) -> None:
        """Move a folder's commits up into the run, where they outlast its replacement."""
        if (folder := self.of(step)).is_link():  # what it points at is not ours to replace
            folder.remove()
        for commit in map(self._within, list_checkpoints(str(folder))):
            if not list_checkpoints(str(self._home / commit.name)):
                _move(commit, self._home / commit.name)

    def _copy_linked_files(self, commit: Location) -> None:
        """Replace a commit's hard links by copies, so that no two kept folders share a file."""
        for file in (commit / name for name in _files_in(commit)):
            if file.has_other_names():
                (own := self._work / new_token()).write(file.chunks())
                own.move_to(file)

    def _delete_unless_pinned(self, place: Location, commits: Collection[Any]) -> None:
        """Announce it before the look for a pin, as docs/format.md asks of any deletion."""
        names = [f"deleting-{PurePath(commit.path).name}" for commit in commits]
        with suppress(OSError):  # a full disk needs the deletion most
            for name in names:
                (self._home / ".orchestrator" / name).write([])
        if not any(now.is_pinned for commit in commits for now in list_checkpoints(commit.path)):
            self._delete(place)
        (self._home / ".orchestrator").remove_files(names)

    def _delete(self, place: Location) -> None:
        """Move it away at once if possible, so that half a folder is never seen."""
        if not place.rename(self._deleted / new_token()):
            _remove(place)


def is_whole(folder: Location) -> bool:
    """Return whether a Trainer has finished writing this folder, and could load it."""
    return folder.is_local and (folder / TRAINER_STATE).is_file()


def _move(commit: Location, target: Location) -> None:
    """Rename a commit or, on a mount that cannot, copy it. One of the two is always whole."""
    target.remove()  # a copy that was cut short
    if not commit.rename(target):
        for name in _files_in(commit):
            (target / name).write((commit / name).chunks())
        _remove(commit)


def _remove(place: Location) -> None:
    for name in [] if place.is_link() else reversed(_files_in(place)):
        (place / name).remove()
    place.remove()


def _files_in(folder: Location) -> list[str]:
    """Return the paths within a folder, with our hidden mark first and the entry points last."""

    def walk(place: Location) -> Iterator[str]:
        for name in place.names():
            is_folder = (place / name).is_folder() and not (place / name).is_link()
            yield from (f"{name}/{path}" for path in walk(place / name)) if is_folder else [name]

    return sorted(walk(folder), key=lambda path: (path.endswith(_ENTRY_POINTS), path))


def _is_this_jobs(commit: Any) -> bool:
    """Whether this job has gone on from the commit, or has rolled it back."""
    return bool(commit.is_current or commit.is_abandoned)
