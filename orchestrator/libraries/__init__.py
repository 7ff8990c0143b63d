"""What transformers, PEFT and other libraries say about a model."""

import tempfile
from collections.abc import Callable
from pathlib import Path


def files_in(folder: str) -> dict[str, Path]:
    files = sorted(path for path in Path(folder).rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path for path in files}


def files_written_by(write: Callable[[str], object]) -> dict[str, bytes]:
    """Give `write` a temporary folder, since libraries only write to disk, and return its files."""
    with tempfile.TemporaryDirectory() as folder:
        write(folder)
        return {name: path.read_bytes() for name, path in files_in(folder).items()}
