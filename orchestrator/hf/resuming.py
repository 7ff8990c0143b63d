"""Which checkpoint a Trainer resumes from."""

import json
import os
import warnings
from fnmatch import filter as matching
from typing import Any, NamedTuple

from orchestrator import CheckpointError, CheckpointWarning, list_checkpoints
from orchestrator.hf.folders import MANIFEST, TRAINER_STATE, Folders, is_whole
from orchestrator.storage import Location, locate


class Resume(NamedTuple):
    """What `resume_from_checkpoint` stands for. With no field set, training starts afresh."""

    newest: bool = False  # the run's newest whole state, if it has one
    source: Any = None  # for `restore`: one of the run's commits, or else a warm start
    copy: str | None = None  # a folder of ours that lies outside the run
    stock: str | None = None  # a folder that the Trainer loads itself
    folder: str | None = None  # the one that our commit lies in, where that matters

    @property
    def is_ours(self) -> bool:
        return bool(self.newest or self.source or self.copy)


def resolve_resume(output_dir: str, wanted: Any, shared_storage: bool) -> Resume:
    commits = list_checkpoints(output_dir, shared_storage=shared_storage)
    folders = Folders(output_dir).by_step()
    is_restart = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") != "0"
    if wanted is True or (is_restart and (commits or not wanted)):
        stock = _later_stock_folder(folders, commits[-1] if commits else None)
        # A restart takes only what this job may have written.
        if stock and (wanted or not matching(stock.names(), "rng_state*.pth")):
            return Resume(stock=str(stock))
        if wanted and folders and not commits:
            raise CheckpointError(
                f"no checkpoint in {output_dir} has its {TRAINER_STATE}. Name one to start from "
                "its weights, or leave out resume_from_checkpoint to start over."
            )
        return Resume(newest=True)
    if not wanted:
        return Resume()
    path = locate(wanted)
    own = commits_at(wanted, commits)
    # `get_last_checkpoint` gives the last folder, be it sound or not. An emergency save has none.
    last = max(folders, default=0)
    is_last = bool(folders and commits) and path == locate(str(folders[last]))
    if is_last and own and own[-1].is_abandoned and Folders(output_dir).has_rollback:
        warnings.warn(
            f"passed over {wanted}, which a rollback has abandoned. To go on from it, run "
            f"`orchestrator rollback` with --to {own[-1].path}",
            CheckpointWarning,
            stacklevel=1,
        )
        return Resume(newest=True)
    is_last = is_last and commits[-1].step >= last
    if own and (is_last or own[-1] == commits[-1]):
        return Resume(newest=True)
    if own:
        return Resume(source=own[-1].path)
    if commits and Folders(output_dir).is_missing(path):
        paths = ", ".join(commit.path for commit in commits[-3:])
        raise CheckpointError(
            f"{wanted} does not exist. Pass True, or a checkpoint such as {paths}"
        )
    if not is_whole(path):  # the job may have died while it moved the files in
        return Resume(newest=True) if is_last else Resume(source=wanted)
    # A folder that was copied over an earlier one has the commits of both.
    step = json.loads((path / TRAINER_STATE).read())["global_step"]
    if inside := [commit for commit in list_checkpoints(str(path)) if commit.step == step]:
        return Resume(copy=inside[-1].path)
    # The job may have died just before it moved the commit in.
    return Resume(newest=True) if is_last and commits[-1].step == last else Resume(stock=str(path))


def commits_at(path: str, commits: list[Any]) -> list[Any]:
    """Return the commits that are at `path`, or directly inside it."""
    real = locate(path)
    return [c for c in commits if real in (locate(c.path), locate(os.path.dirname(c.path)))]


def with_its_folder(resume: Resume, output_dir: str, shared_storage: bool) -> Resume:
    """Add the `checkpoint-N` folder, for a subclass or a callback that keeps files there.

    A commit that a crash has left without its folder is passed over.
    """
    folders, commit = Folders(output_dir), resume.copy or resume.source
    if resume.newest:
        commits = list_checkpoints(output_dir, shared_storage=shared_storage)
        whole = [each for each in commits if each.is_current and folders.holding(each.path)]
        commit = whole[-1].path if whole else None
        if whole and whole[-1] != commits[-1]:
            resume = Resume(source=commit)
    return resume._replace(folder=folders.holding(commit) if commit else None)


def check_has_optimizer(stock: Location) -> None:
    """Refuse a folder with no optimizer, which the Trainer would accept without a word."""
    names = stock.names()
    if not matching(names, "*optimizer*") and not matching(names, "global_step*"):  # DeepSpeed's
        raise CheckpointError(
            f"{stock} has no optimizer. If it is a copy, copy its subfolders too. To go on "
            "with a new optimizer, as after save_only_model, set resume_skip = ['optimizer']."
        )


def _later_stock_folder(folders: dict[int, Location], commit: Any) -> Location | None:
    """Return a folder after `commit` from the stock Trainer or `save_only_model`, if any."""
    for step, folder in reversed(folders.items()):
        if commit and step <= commit.step:
            break
        if is_whole(folder) and not list_checkpoints(str(folder)):
            manifest = locate(commit.path) / MANIFEST if commit else None
            # Mounts keep times for files alone.
            since = manifest.modified() if manifest and manifest.is_file() else None
            return None if ((folder / TRAINER_STATE).modified() or 0) < (since or 0) else folder
    return None
