"""Metrics and pins that were added to commits later, and the deletion that respects a pin.

Each annotation is a new file in the run, so any process can add one, with no lock.
"""

import json
import logging
import re
import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import NamedTuple

from orchestrator.errors import DamageError, parsing, printable
from orchestrator.formats import limits
from orchestrator.formats.ours.manifest import Metric, decode_metric, encode_metric
from orchestrator.formats.ours.run import Run, SaveAttempt
from orchestrator.storage import Location, new_token

log = logging.getLogger("orchestrator")

# The pin is in the name, so that one listing tells whether a commit may be deleted.
_NAME = re.compile(r"(step-[^.]+)\.([0-9]+)-[0-9a-f]{12}(\.pin|\.unpin|)\.json")
_PINS: Mapping[bool | None, str] = {True: ".pin", False: ".unpin", None: ""}
_DELETION_SECONDS = 30.0  # after which one that was announced has died


class _File(NamedTuple):
    number: int  # one more than its writer had seen, so that no clock decides the order
    name: str
    pin: str


class Annotations:
    """Those of a run, as of one listing."""

    def __init__(self, run: Run) -> None:
        self._run, self._folder = run, run.control / "annotations"
        self._by_commit: dict[str, list[_File]] = defaultdict(list)
        for match in filter(None, map(_NAME.fullmatch, self._folder.names())):
            self._by_commit[match[1]].append(_File(int(match[2]), match[0], match[3]))

    def has(self, commit: SaveAttempt) -> bool:
        return commit.name in self._by_commit

    def is_pinned(self, commit: SaveAttempt) -> bool:
        return [file.pin for file in self._files_of(commit) if file.pin][-1:] == [_PINS[True]]

    def metrics(self, commit: SaveAttempt) -> dict[str, Metric]:
        return {n: v for file in self._files_of(commit) for n, v in self._read(file.name).items()}

    def add(self, commit: SaveAttempt, metrics: Mapping[str, Metric], pinned: bool | None) -> None:
        number = max((file.number for file in self._files_of(commit)), default=0) + 1
        document = {"metrics": {name: encode_metric(value) for name, value in metrics.items()}}
        file = self._folder / f"{commit.name}.{number}-{new_token()}{_PINS[pinned]}.json"
        file.write_atomic(json.dumps(document).encode())

    def remove(self, commit: SaveAttempt) -> None:
        if names := [file.name for file in self._files_of(commit)]:
            self._folder.remove_files(names)

    def _files_of(self, commit: SaveAttempt) -> list[_File]:
        return sorted(self._by_commit.get(commit.name, ()))

    def _read(self, name: str) -> dict[str, Metric]:
        known = self._run.annotated
        try:
            if name not in known:
                with parsing(file := self._folder / name):
                    metrics = limits.read_json(file)["metrics"].items()
                    known[name] = {key: decode_metric(value) for key, value in metrics}
        except DamageError as error:
            log.warning("passed over an annotation: %s", printable(error))
            known[name] = {}
        except FileNotFoundError:  # its commit has just been pruned
            return {}
        return known[name]


def delete_unless_pinned(commit: SaveAttempt, check: Callable[[], None]) -> bool:
    """Delete a commit that has expired. `check` raises if a rollback has come since then.

    This announces itself and then looks for a pin, and `outlasts_deletion` comes after a pin and
    looks for the announcement. So one of the two sees the other.
    """
    announcement = _announcement(commit)
    with suppress(OSError):  # a full disk needs the deletion most
        announcement.write([])
    try:
        check()
        if (annotations := Annotations(Run(commit.run))).is_pinned(commit):
            return False
        commit.delete()
        annotations.remove(commit)
        return True
    finally:
        announcement.parent.remove_files([announcement.name])


def outlasts_deletion(commit: SaveAttempt) -> bool:
    """Wait for a deletion that may be under way, and return whether the commit is still there."""
    deadline = time.monotonic() + _DELETION_SECONDS
    while _announcement(commit).is_listed() and is_in_its_run(commit):
        if time.monotonic() > deadline:
            _announcement(commit).remove()
        time.sleep(0.05)
    return is_in_its_run(commit)


def is_in_its_run(commit: SaveAttempt) -> bool:
    """The Trainer may move a commit into `checkpoint-N` at any time."""
    return commit.is_committed() or commit in Run(commit.run).commits()


def _announcement(commit: SaveAttempt) -> Location:
    return Run(commit.run).control / f"deleting-{commit.name}"
