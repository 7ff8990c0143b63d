"""The `checkpoint-N` folders of an `output_dir`.

Each folder is an export with `trainer_state.json`. The commit that it was made from lies within it.
"""

import os
import re
import shutil
from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path
from typing import Any

from transformers.trainer_utils import sort_checkpoints

from orchestrator import list_checkpoints

TRAINER_STATE = "trainer_state.json"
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
        home = output_dir.removeprefix("file://")
        self.is_remote = "://" in home  # then there are none, but only the commits
        self._home = Path(home)
        self._work = self._home / _WORK
        self.empty_run = self._work / "resuming"

    def of(self, step: int) -> Path:
        return self._home / f"checkpoint-{step}"

    def by_step(self) -> dict[int, Path]:
        found = (each for each in self._home.glob("checkpoint-*") if each.is_dir())
        return dict(sorted((int(m[1]), f) for f in found if (m := _FOLDER.fullmatch(f.name))))

    def staged(self, step: int) -> Path:
        return self._work / self.of(step).name

    def holding(self, commit: str) -> str | None:
        """Return the whole folder that a commit lies in, which may be a copy under any name."""
        folder = Path(commit).parent
        is_run = folder.resolve() == self._home.resolve()  # `save_state` writes that file there
        return str(folder) if not is_run and (folder / TRAINER_STATE).is_file() else None

    def clear(self, step: int) -> None:
        """Remove what an earlier save left, before a subclass writes into the folder itself."""
        with suppress(FileNotFoundError):  # another node is at it, on a disk that they share
            self._take_commits_out(step)
            for entry in sorted(self.of(step).iterdir(), key=lambda e: e.name != TRAINER_STATE):
                if _TRAINERS_OWN.fullmatch(entry.name):
                    self._delete(entry)

    def publish(
        self, step: int, state: str, commit: str | None, is_per_node: bool, is_cleared: bool
    ) -> bool:
        """Move the staged folder into place. Return False if a node on the same disk has."""
        try:
            new = self._set_aside(self.staged(step))
        except FileNotFoundError:
            if is_per_node:
                return False
            raise
        with (new / TRAINER_STATE).open("w") as file:
            file.write(state)
            file.flush()
            os.fsync(file.fileno())
        self._take_commits_out(step)
        folder = self.of(step)
        old = self._set_aside(folder) if folder.exists() else None
        for entry in old.iterdir() if old else ():
            is_stale = not is_cleared and _TRAINERS_OWN.fullmatch(entry.name)
            if not (is_stale or (new / entry.name).exists()):
                entry.rename(new / entry.name)
        new.rename(folder)
        # Last, so that the commit is never where a restore would not look.
        if commit:
            Path(commit).rename(folder / Path(commit).name)
            for each in list_checkpoints(self._home):
                is_replaced = each.step == step and Path(each.path).name != Path(commit).name
                if is_replaced and each.is_current:
                    self._copy_linked_files(folder / Path(commit).name)
                if is_replaced and _is_this_jobs(each):
                    self._delete(Path(each.path))
        if old:
            shutil.rmtree(old)
        return True

    def rotate(
        self,
        limit: int,
        spared: Collection[str | Path | None],
        is_own_step: Callable[[int], bool],
        spares_finite: bool = True,
    ) -> None:
        """Delete down to `limit`: first what a rollback has abandoned, and then the oldest.

        Symbolic links, and checkpoints of a job that this one did not resume, stay and do not
        count. For a folder with no commit, `is_own_step` tells whose it is. A commit with no
        folder counts as the oldest.
        """
        commits = list_checkpoints(self._home)
        held: dict[Path, list[Any]] = {Path(commit.path): [commit] for commit in commits}
        for folder in map(Path, sort_checkpoints(str(self._home), use_mtime=True)):
            if (match := _FOLDER.fullmatch(folder.name)) and not folder.is_symlink():
                inside = [path for path in held if path.parent.resolve() == folder.resolve()]
                if inside or is_own_step(int(match[1])):
                    held[folder] = [commit for path in inside for commit in held.pop(path)]
        counted = [path for path, inner in held.items() if all(map(_is_this_jobs, inner))]
        counted.sort(key=lambda path: not held[path] or any(c.is_current for c in held[path]))
        finite = [c for c in commits if spares_finite and c.is_current and c.is_finite][-1:]
        kept = {Path(each).resolve() for each in spared if each}
        doomed = [
            path
            for path in counted
            if path.resolve() not in kept and not any(c in finite for c in held[path])
        ]
        for path in doomed[: max(len(counted) - limit, 0)]:
            self._delete(path)

    def clear_leftovers(self) -> None:
        shutil.rmtree(self._work, ignore_errors=True)

    def tidy(self) -> None:
        shutil.rmtree(self.empty_run, ignore_errors=True)
        with suppress(OSError):  # another node is still at work there
            self._work.rmdir()

    def _take_commits_out(self, step: int) -> None:
        """Move a folder's commits up into the run, where they outlast its replacement."""
        if (folder := self.of(step)).is_symlink():  # what it points at is not ours to replace
            folder.unlink()
        for path in (Path(commit.path) for commit in list_checkpoints(folder)):
            if not (self._home / path.name).exists():
                path.rename(self._home / path.name)

    def _copy_linked_files(self, commit: Path) -> None:
        """Replace a commit's hard links by copies, so that no two kept folders share a file."""
        for file in [f for f in commit.rglob("*") if f.is_file() and f.stat().st_nlink > 1]:
            own = shutil.copyfile(file, self._work / os.urandom(8).hex())
            with own.open("rb") as opened:
                os.fsync(opened.fileno())
            own.replace(file)

    def _delete(self, path: Path) -> None:
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(self._set_aside(path))
        else:
            path.unlink()

    def _set_aside(self, folder: Path) -> Path:
        """Move a folder away at once, so that half of one is never taken for a checkpoint."""
        self._work.mkdir(exist_ok=True)
        return folder.rename(self._work / os.urandom(8).hex())


def _is_this_jobs(commit: Any) -> bool:
    """Whether this job has gone on from the commit, or has rolled it back."""
    return bool(commit.is_current or commit.is_abandoned)
