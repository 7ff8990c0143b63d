"""What the driver hands down to its actors, and how it speaks to the user."""

import os
import sys
from dataclasses import dataclass


@dataclass(frozen=True)
class DriverContext:
    """What an actor takes over from the driver, as a child process would."""

    environment: dict[str, str]
    directory: str | None
    import_path: list[str]

    def apply(self) -> None:
        os.environ.update(self.environment)
        if self.directory:
            os.chdir(self.directory)
        sys.path[:0] = [entry for entry in self.import_path if entry not in sys.path]


def say(news: str) -> None:
    print(f"orchestrator: {news}", file=sys.stderr, flush=True)
