"""Runs a command as on a borrowed GPU machine: `python tools/bare_machine.py make test-gpu`.

The command gets a bare copy of the checkout and no network. Its `python3` has the libraries that
`make test-gpu` asks for and their dependencies, so neither Ray, DeepSpeed nor this package.
"""

import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import venv
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from test_gpu import LIBRARIES, ROOT

WITHOUT_NETWORK = [
    "unshare",
    "--map-root-user",
    "--net",
    "sh",
    "-c",
    'ip link set lo up && "$@"',
    "sh",
]


def main() -> int:
    with tempfile.TemporaryDirectory() as folder:
        checkout, python = Path(folder) / "checkout", Path(folder) / "python"
        copy_checkout(checkout)
        make_python(python)
        environment = {"PATH": f"{python}/bin{os.pathsep}{os.environ['PATH']}", "HOME": folder}
        return subprocess.call([*WITHOUT_NETWORK, *sys.argv[1:]], cwd=checkout, env=environment)


def copy_checkout(target: Path) -> None:
    ignored = [line.strip("/") for line in (ROOT / ".gitignore").read_text().split()]
    shutil.copytree(ROOT, target, symlinks=True, ignore=shutil.ignore_patterns(".git", *ignored))
    # The simulated GPU need not be compiled twice.
    (compiled := ROOT / "build" / "simulated_gpu").mkdir(parents=True, exist_ok=True)
    (target / "build").mkdir()
    (target / "build" / compiled.name).symlink_to(compiled)


def make_python(target: Path) -> None:
    """Make an empty environment, and link some of this one's libraries into it."""
    venv.create(target, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": str(target)}))
    for library in with_dependencies(LIBRARIES):
        for name in {file.parts[0] for file in library.files or ()} - {"..", "__pycache__"}:
            if not (packages / name).exists():
                (packages / name).symlink_to(str(library.locate_file(name)))


def with_dependencies(names: tuple[str, ...]) -> list[metadata.Distribution]:
    found, wanted = {}, list(names)
    while wanted:
        if (library := metadata.distribution(wanted.pop())).name not in found:
            found[library.name] = library
            for needed in map(Requirement, library.requires or ()):
                if not needed.marker or needed.marker.evaluate({"extra": ""}):
                    wanted.append(needed.name)
    return list(found.values())


if __name__ == "__main__":
    sys.exit(main())
