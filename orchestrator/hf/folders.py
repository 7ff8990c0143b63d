"""The `checkpoint-N` folders of an `output_dir`.

Each is an export with `trainer_state.json`, and the commit that it was made from lies within it.
"""

import os
import re
import shutil
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from transformers.trainer_utils import sort_checkpoints

from orchestrator import list_checkpoints

TRAINER_STATE = "trainer_state.json"
_FOLDER = re.compile(r"checkpoint-([0-9]+)")
# Where folders are built and deleted. The Trainer keeps names with an underscore from the Hub.
_WORK = "_orchestrator"
# What a Trainer, stock or managed, writes into a folder. Beside a later save it would make a mix.
_TRAINERS_OWN = re.compile(
    r"(adapter_|pytorch_)?model([-._].*)?\.(safetensors|bin|index\.json)|adapter_config\.json"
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

    def publish(self, step: int, state: str, commit: str | None, has_rivals: bool) -> bool:
        """False if another node has done it, on a disk that they share."""
        try:
            new = self._set_aside(self.staged(step))
        except FileNotFoundError:
            if has_rivals:
                return False
            raise
        with (new / TRAINER_STATE).open("w") as file:
            file.write(state)
            file.flush()
            os.fsync(file.fileno())
        folder = self.of(step)
        if folder.is_symlink():  # of the first release; its commit stays in the run
            folder.unlink()
        old = self._set_aside(folder) if folder.exists() else None
        for entry in old.iterdir() if old else ():
            if not (_TRAINERS_OWN.fullmatch(entry.name) or (new / entry.name).exists()):
                entry.rename(new / entry.name)
        new.rename(folder)
        # Last, so that the commit is never where a restore would not look.
        if commit:
            Path(commit).rename(folder / Path(commit).name)
        if old:
            shutil.rmtree(old)
        return True

    def rotate(self, limit: int, spared: Collection[str | Path | None]) -> None:
        """By the Trainer's rule. A commit that has no folder counts as the oldest."""
        folders = [Path(each) for each in sort_checkpoints(str(self._home), use_mtime=True)]
        folders = [each for each in folders if _FOLDER.fullmatch(each.name)]
        commits = list_checkpoints(self._home)
        paths = [Path(commit.path) for commit in commits]
        linked = {folder.resolve() for folder in folders}
        bare = [each for each in paths if not linked & {each.resolve(), each.parent.resolve()}]
        finite = next((Path(c.path) for c in reversed(commits) if c.is_finite), None)
        kept = {
            Path(each).resolve() for each in (*spared, finite, finite and finite.parent) if each
        }
        doomed = [each for each in (*bare, *folders) if each.resolve() not in kept]
        for folder in doomed[: max(len(bare) + len(folders) - limit, 0)]:
            if folder.is_symlink():
                target = folder.resolve()
                folder.unlink()
                if target not in {each.resolve() for each in paths}:  # the user's own link
                    continue
                folder = target
            shutil.rmtree(self._set_aside(folder))

    def clear_debris(self) -> None:
        shutil.rmtree(self._work, ignore_errors=True)

    def tidy(self) -> None:
        shutil.rmtree(self.empty_run, ignore_errors=True)
        with suppress(OSError):  # another node is still at work there
            self._work.rmdir()

    def _set_aside(self, folder: Path) -> Path:
        """In one move, so that no half of a folder is ever taken for a checkpoint."""
        self._work.mkdir(exist_ok=True)
        return folder.rename(self._work / os.urandom(8).hex())
