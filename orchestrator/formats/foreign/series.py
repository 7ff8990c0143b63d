"""Another tool's run: numbered checkpoints, and perhaps a final model beside them."""

import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from orchestrator.errors import CheckpointError, DamageError, format_names
from orchestrator.formats import limits
from orchestrator.formats.foreign import huggingface, torch_save
from orchestrator.formats.limits import visible_names
from orchestrator.storage import Location

TRAINER_STATE = "trainer_state.json"
TRAINERS_FSDP = "pytorch_model_fsdp_0"
# Files in which DeepSpeed, Megatron and verl name the newest checkpoint whose save has finished.
POINTERS = (*_, _ITERATION) = ("latest", "latest_universal", "latest_checkpointed_iteration.txt")
_NUMBERED = re.compile(r"(checkpoint|global_step|step|iter|epoch|)[-_]?([0-9]+)")
_NUMBER_IN_FILE = re.compile(r"(?:step|iter|epoch|checkpoint|ckpt)[-_=]?([0-9]{1,18})")
_SAMPLES, _SAMPLE_BYTES = 64, 4096


def numbered(folder: Location) -> dict[str, dict[int, Location]]:
    """Return the numbered folders, by the name of their series and their number, newest first."""
    found = filter(None, map(_NUMBERED.fullmatch, folder.names()))
    series: dict[str, dict[int, Location]] = {}
    for match in sorted(found, key=lambda match: -int(match[2])):
        if (folder / match[0]).is_folder():
            series.setdefault(match[1], {})[int(match[2])] = folder / match[0]
    return series


def numbered_names(folder: Location) -> set[str]:
    return {each.name for found in numbered(folder).values() for each in found.values()}


def pointed_at(pointer: Location) -> Location:
    tag = limits.read_small(pointer).decode("utf-8-sig", "replace").strip()
    if pointer.name == _ITERATION and tag.isdecimal():
        series_of = numbered(pointer.parent).values()
        tag = next((each[n].name for each in series_of for n in each if str(n) == tag), tag)
    if not (pointer.parent / tag).is_folder():
        raise DamageError(f"{pointer} names {tag[:200]!r}, which is not there")
    return pointer.parent / tag


def checkpoints_in(folder: Location) -> list[Location]:
    """Return the checkpoints of another tool's run, oldest first."""
    series = numbered(folder)
    if len(series) > 1:
        names = (each.name for checkpoints in series.values() for each in checkpoints.values())
        raise CheckpointError(f"{folder} holds several series; name one of {format_names(names)}")
    folders = [each for checkpoints in series.values() for each in checkpoints.values()]
    return folders[::-1] or [folder / name for name in _files_in_order(visible_names(folder))]


def _files_in_order(names: Sequence[str]) -> list[str]:
    """Sort `torch.save` files that differ only in numbers. Lightning's `last.ckpt` is a copy."""
    files = [name for name in names if torch_save.NAME.fullmatch(name)]
    files = [name for name in files if name != "last.ckpt"] or files
    numbers = {tuple(map(int, _NUMBER_IN_FILE.findall(name))): name for name in files}
    is_series = len({re.sub("[0-9]+", "", name) for name in files}) == 1
    return [numbers[n] for n in sorted(numbers)] if is_series and len(numbers) == len(files) else []


def newest(folder: Location) -> Location | None:
    lasts = [name for name in folder.names() if re.fullmatch(r"last(-v[0-9]+)?\.ckpt", name)]
    if len(lasts) > 1:  # Lightning has been run twice in this folder
        raise CheckpointError(f"{folder} holds several runs; name one of {format_names(lasts)}")
    return folder / lasts[0] if lasts else next(reversed(checkpoints_in(folder)), None)


def beside_final(folder: Location) -> dict[int, Location]:
    """Return the checkpoints beside a final model. There, a bare number names no checkpoint."""
    named = (series for name, series in numbered(folder).items() if name)
    return {number: checkpoint for series in named for number, checkpoint in series.items()}


def newer_than_final(folder: Location) -> Location | None:
    """Return the last checkpoint, if the run went on after it had written its final model."""
    if not (checkpoints := beside_final(folder)):
        return None
    last, final = checkpoints[max(checkpoints)], huggingface.main_file(folder)
    best = str(_trainer_state(last).get("best_model_checkpoint")).rpartition("/")[2]
    files = [folder / name for name in huggingface.read_file(final).own_files]
    for _, checkpoint in sorted(checkpoints.items(), reverse=True):
        if all(_look_alike(file, checkpoint / file.name) for file in files):
            return None if checkpoint.name in (last.name, best) else last
    ended_at = _trainer_state(folder).get("global_step")
    if type(ended_at) is int and ended_at >= max(checkpoints):
        return None
    times = [(last / n).modified() or 0 for n in visible_names(last) if (last / n).is_file()]
    if max(times, default=0) > (final.modified() or 0):
        raise CheckpointError(
            f"{folder} has a final model, but {last.name} was written after it. Name the one that "
            f"you mean: {last} or {final}"
        )
    return None


def _trainer_state(folder: Location) -> dict[str, Any]:
    with suppress(OSError, CheckpointError, ValueError, TypeError):
        return dict(limits.read_json(folder / TRAINER_STATE))
    return {}


def _look_alike(first: Location, second: Location) -> bool:
    if not second.is_file() or (size := first.size()) != second.size():
        return False
    starts = range(0, size, max(size // _SAMPLES, _SAMPLE_BYTES))
    stretches = ((start, min(_SAMPLE_BYTES, size - start)) for start in starts)
    return all(first.read(*stretch) == second.read(*stretch) for stretch in stretches)
