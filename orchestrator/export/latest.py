"""A folder on this machine whose link `latest` always leads to a whole model."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from orchestrator.errors import CheckpointError, parsing
from orchestrator.export.layout import Export
from orchestrator.formats import limits
from orchestrator.formats.detect import is_taken
from orchestrator.formats.ours.run import remove_listed
from orchestrator.formats.published.versions import Publication
from orchestrator.storage import Location, new_token
from orchestrator.storage.local import LocalPath
from orchestrator.util.threads import default_workers

LATEST = "latest"
_LOCK = ".orchestrator-follow"
_MODEL = r"model-([0-9]+)_step-[0-9]+_[0-9a-f]{12}"
_LISTING = re.compile(rf"\.({_MODEL})\.json")  # of a model's files, so that we delete no others


class Latest:
    def __init__(self, folder: Location, keep: int) -> None:
        if not isinstance(folder, LocalPath) or folder.is_file():
            raise CheckpointError(f"{folder} is not a local folder; name one")
        self._folder, self._link, self._keep = folder, folder / LATEST, keep

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keep a second process from writing to the folder."""
        if is_taken(self._folder) or Publication(self._folder).exists():
            raise CheckpointError(
                f"{self._folder} holds a run, a model or published weights; name another folder"
            )
        self._folder.make_folder()
        with (self._folder / _LOCK).try_lock() as is_ours:
            if not is_ours:
                raise CheckpointError(
                    f"another `orchestrator follow` keeps {self._link} current; name another folder"
                )
            self._prune()
            yield

    def switch_to(self, export: Export, step: int) -> Location:
        """Write the export to a new folder, and then point the link at that."""
        name = f"model-{self._current() + 1:06}_step-{step}_{new_token()}"
        (self._folder / f".{name}.json").write([json.dumps(export.names).encode()])
        try:
            for file, chunks in export.share(0, 1, default_workers()).items():
                (self._folder / name / file).write(chunks)
            for parent in {(self._folder / name / file).parent for file in export.names}:
                parent.sync()
            (link := self._folder / f".{name}.link").make_link(name)
            if not link.rename(self._link):
                raise CheckpointError(
                    f"{self._folder} is on a mount that cannot rename files; name a folder on a "
                    "disk"
                )
            self._folder.sync()
        finally:
            self._prune()
        return self._folder / name

    def _current(self) -> int:
        """Give the number of the model that the link leads to."""
        if LATEST not in self._folder.names():
            return 0
        target = self._link.link_target() if self._link.is_link() else ""
        if not (match := re.fullmatch(_MODEL, target)):
            raise CheckpointError(
                f"{self._link} exists, and `orchestrator follow` did not make it; name another "
                "folder"
            )
        return int(match[1])

    def _prune(self) -> None:
        """Delete the old models, and any that the link has never led to."""
        current = self._current()
        for match in filter(None, map(_LISTING.fullmatch, self._folder.names())):
            if not current - self._keep < int(match[2]) <= current:
                listing, files = self._folder / match[0], list[str]()
                with suppress(CheckpointError), parsing(listing):  # a crash has cut it short
                    files = [f"{match[1]}/{name}" for name in limits.read_json(listing)]
                remove_listed(self._folder, files)
                self._folder.remove_files([f".{match[1]}.link", listing.name])
