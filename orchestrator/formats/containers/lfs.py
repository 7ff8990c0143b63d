"""A clone that was made without git-lfs has a few lines of text in place of each large file."""

from orchestrator.errors import DamageError
from orchestrator.storage import Location


def check_not_lfs_pointer(file: Location) -> None:
    if file.is_file() and file.size() < 1024 and file.read().startswith(b"version https://git-lfs"):
        raise DamageError(
            f"{file} is a git-lfs pointer, and not the file itself. Run `git lfs pull` there."
        )
