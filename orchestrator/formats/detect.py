"""Finds the checkpoint that a path means, its format, and the small files beside it."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from types import ModuleType
from typing import TypeVar

from orchestrator.errors import CheckpointError, DamageError, format_names
from orchestrator.formats.foreign import (
    dcp,
    dcp_safetensors,
    deepspeed,
    huggingface,
    series,
    torch_save,
    verl,
    xla_fsdp,
)
from orchestrator.formats.foreign.companions import with_companions
from orchestrator.formats.limits import check_not_lfs_pointer, visible_names
from orchestrator.formats.ours.catalog import CATALOG
from orchestrator.formats.ours.history import History
from orchestrator.formats.ours.manifest import MANIFEST
from orchestrator.formats.ours.pointer import POINTER, pointed_at
from orchestrator.formats.ours.run import (
    MARK,
    MOST_REREADS,
    PRUNED_TOO_FAST,
    Run,
    SaveAttempt,
    snapshot_folders,
)
from orchestrator.formats.published.versions import Publication, Version, is_version
from orchestrator.formats.source import Source
from orchestrator.libraries.hf_names import ADAPTER_CONFIG
from orchestrator.storage import Location

T = TypeVar("T")
PathChain = tuple[Location, ...]  # from the place that the user named down to one checkpoint

# Each has `recognises(names)` and `read(folder)`. Sharded formats come first, since a Trainer
# leaves a rounded or stale copy of the weights beside them.
_FOREIGN = (deepspeed, verl, dcp_safetensors, dcp, xla_fsdp, huggingface)


def is_ours(folder: Location) -> bool:
    names = folder.names()
    return MARK in names or (MANIFEST in names and CATALOG in names)


def run_or_snapshots(folder: Location) -> Location:
    """Return `folder` or, if that is a `snapshot_path`, the folder of the run's snapshots in it."""
    inside = [each for each in snapshot_folders(folder) if Run(each).commits()]
    if not inside or Run(folder).exists():
        return folder
    if len(inside) > 1:
        names = format_names(each.name for each in inside)
        raise CheckpointError(f"{folder} has the snapshots of several runs; name one: {names}")
    return inside[0]


def checkpoints_of(folder: Location) -> list[Location]:
    """Return our commits in a run, oldest first. A single checkpoint counts as a run of one."""
    if is_ours(folder):
        if not (folder / MANIFEST).is_file():
            raise DamageError(f"{folder / MANIFEST} is missing: this save was never committed")
        return [folder]
    if commits := Run(folder).commits():
        return [commit.folder for commit in commits]
    raise _nothing_found(folder)


def run_at(folder: Location) -> Run:
    if is_ours(folder):
        raise CheckpointError(f"{folder} is one checkpoint; name its run, {folder.parent}")
    if not Run(folder).exists():
        raise _nothing_found(folder)
    return Run(folder)


def check_can_be_followed(folder: Location) -> None:
    """Refuse all but a run or a publication of ours, which need not exist yet."""
    if is_version(folder):
        raise CheckpointError(f"{folder} is one version; name the folder above it, {folder.parent}")
    if is_ours(folder) or folder.is_file():
        run_at(folder)
    if not Run(folder).exists() and (_format_of(folder) or series.checkpoints_in(folder)):
        raise CheckpointError(
            f"{folder} is a model's folder or another tool's run, in which a finished save cannot "
            "be told from one in progress. Follow a Checkpointer's run or published weights, or "
            "use read()."
        )


def holds_checkpoint(folder: Location) -> bool:
    with suppress(CheckpointError):
        return bool(resolve_source(folder))
    return False


def is_taken(folder: Location) -> bool:
    """Return whether readers take the folder for a run or a checkpoint, committed or not."""
    return is_ours(folder) or Run(folder).exists() or holds_checkpoint(folder)


def read_newest(place: Location, read: Callable[[PathChain], T], finite: bool = False) -> T:
    """Call `read` on the resolved `place`, and again if a job prunes that checkpoint meanwhile."""
    for _ in range(MOST_REREADS):
        path_chain = resolve_source(place, finite)
        try:
            return read(path_chain)
        except (CheckpointError, OSError):
            named = path_chain[-1].name, path_chain[-1].parent
            attempt = SaveAttempt.named(*named) or Version.named(*named)
            if len(path_chain) == 1 or not attempt or attempt.is_committed():
                raise
    raise CheckpointError(f"cannot read {place}: {PRUNED_TOO_FAST}")


def open_foreign(path_chain: Sequence[Location]) -> Source:
    """Open another tool's checkpoint, which ends `path_chain`."""
    return with_companions(_read_foreign(path_chain[-1]), path_chain)


def resolve_source(place: Location, finite: bool = False) -> PathChain:
    """Follow `place` down to one checkpoint: a run's newest or, with `finite`, newest finite."""
    path_chain = [place]
    while not place.is_file() and not is_ours(place) and not is_version(place):
        if Publication(place).exists():
            return (*path_chain, Publication(place).newest().folder)
        if history := History(Run(place)):
            newest = (finite and history.newest_finite()) or next(history.line())
            return (*path_chain, newest.attempt.folder)
        if not (inner := _inner(place)):
            break
        if len(path_chain) > 8:
            raise CheckpointError(f"{path_chain[0]} leads round in a circle")
        path_chain.append(place := inner)
    return tuple(path_chain)


def _inner(folder: Location) -> Location | None:
    if (snapshots := run_or_snapshots(folder)) != folder:
        return snapshots
    names = visible_names(folder)
    if POINTER in names:
        return pointed_at(folder)
    for pointer in series.POINTERS:
        if pointer in names and (folder / pointer).is_file():
            return series.pointed_at(folder / pointer)
    if "actor" in names and verl.recognises(visible_names(folder / "actor")):
        return folder / "actor"
    if series.TRAINERS_FSDP in names:
        return folder / series.TRAINERS_FSDP
    if format := _format_of(folder):
        return series.newer_than_final(folder) if format is huggingface else None
    if newest := series.newest(folder):
        return newest
    inside = _models_inside(folder)
    if len(inside) == 1 and (folder / inside[0] / ADAPTER_CONFIG).is_file():
        return folder / inside[0]  # PEFT gives an adapter with a name a folder of that name
    raise _nothing_found(folder)


def _format_of(folder: Location) -> ModuleType | None:
    names = visible_names(folder)
    return next((format for format in _FOREIGN if format.recognises(names)), None)


def _models_inside(folder: Location) -> list[str]:
    return [name for name in visible_names(folder)[:100] if _format_of(folder / name)]


def _read_foreign(place: Location) -> Source:
    try:
        if format := _format_of(place):
            source: Source = format.read(place)
            return source
        if huggingface.is_its_file(place.name) and place.is_file() and not is_ours(place.parent):
            return huggingface.read_file(place)
        if xla_fsdp.recognises([place.name]):
            return xla_fsdp.read(place.parent, like=place.name)
        if place.is_file() and any(each.recognises([place.name]) for each in (deepspeed, verl)):
            raise CheckpointError(f"{place} is one part of a checkpoint; name its folder")
        if place.is_file() and torch_save.is_its_file(place):
            return torch_save.read_file(place)
    except DamageError:
        folder = place.parent if place.is_file() else place
        for name in visible_names(folder):
            check_not_lfs_pointer(folder / name)
        raise
    raise _nothing_found(place)


def _nothing_found(folder: Location) -> CheckpointError:
    if is_version(folder) or Publication(folder).exists():
        return CheckpointError(f"{folder} is for published weights, and has no whole version yet")
    if Run(folder).exists():
        return CheckpointError(f"the run {folder} has no committed checkpoint yet")
    if snapshot_folders(folder):
        return CheckpointError(f"{folder} has no whole snapshot; look in the run's own folder")
    names = visible_names(folder)
    if folder.is_file():
        problem = "is a file"
    elif not folder.is_folder():
        problem = "does not exist"
    elif _format_of(folder):
        return CheckpointError(f"{folder} is another tool's checkpoint; try `orchestrator inspect`")
    elif inside := _models_inside(folder):
        return CheckpointError(f"{folder} has models in folders; name one: {format_names(inside)}")
    elif files := [n for n in names if n.endswith(".safetensors") or torch_save.NAME.fullmatch(n)]:
        return CheckpointError(
            f"{folder} holds no checkpoint of a known format, only {format_names(files)}. Name the "
            "file that has the weights."
        )
    elif not folder.name.isdigit() and folder.name in series.numbered_names(folder.parent):
        return CheckpointError(
            f"{folder} holds no checkpoint: its save did not finish. Name another."
        )
    else:
        problem = "holds no checkpoint" if names else "is empty"
    return CheckpointError(f"{folder} {problem}; name a run's folder or one of its checkpoints")
