"""Only `storage/` touches the file system, so that what it knows of mounts holds everywhere."""

import ast
import re

from helpers import ROOT

DIRECT = re.compile(
    r"""open | io\.(open|FileIO) | (shutil|glob)\..* | pathlib\.(Posix)?Path
    | torch\.(save|load) | numpy\.(save\w*|load|memmap|fromfile) | tempfile\..*
    | safetensors\.(.*\.)?(safe_open|(save|load)_(file|model))
    | os\.(open|listdir|scandir|f?walk|l?stat|access|remove\w*|unlink|rename\w*|replace|truncate)
    | os\.(mkdir|makedirs|rmdir|link|symlink|readlink|chmod|chown|utime)
    | os\.path\.(l?exists|is(dir|file|link|mount)|get\w+|realpath|samefile)
    """,
    re.VERBOSE,
)
# None of these reaches a run, a checkpoint or an export.
ELSEWHERE = {
    # A temporary folder, for a library that writes only to a disk.
    "actors/reporting.py": {"tempfile.TemporaryDirectory"},
    "orchestrator/hf/hub.py": {"tempfile.TemporaryDirectory", "torch.save"},
    "orchestrator/hf/trainer.py": {"tempfile.TemporaryDirectory"},
    "orchestrator/libraries/__init__.py": {"tempfile.TemporaryDirectory", "pathlib.Path"},
    "orchestrator/save/exporting.py": {"tempfile.TemporaryDirectory"},
    # The Hub's cache.
    "orchestrator/libraries/rebuilding.py": {"pathlib.Path"},
    # Memory.
    "orchestrator/reading/to_dcp.py": {"torch.save"},
    "orchestrator/verl/trainer.py": {"torch.load"},
    "orchestrator/util/memory.py": {"pathlib.Path"},
    "orchestrator/util/shared_memory.py": {"os.open"},
    # The user's script, and the files of its process.
    "actors/program.py": {"os.path.isdir", "os.path.isfile", "os.path.realpath"},
    "actors/standby.py": {"pathlib.Path"},
    # A type of value that is stored, and never opened.
    "orchestrator/state/codec.py": {"pathlib.Path", "pathlib.PosixPath"},
}


def direct_uses(source):
    nodes, imported = [*ast.walk(ast.parse(source))], {"open": "open"}
    for node in nodes:
        for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
            if isinstance(node, ast.ImportFrom):
                imported[alias.asname or alias.name] = f"{node.module}.{alias.name}"
            else:
                top = alias.name.partition(".")[0]
                imported[alias.asname or top] = alias.name if alias.asname else top

    def full_name(node):
        if isinstance(node, ast.Attribute):
            return f"{full_name(node.value)}.{node.attr}"
        return imported.get(node.id, "") if isinstance(node, ast.Name) else ""

    return set(filter(DIRECT.fullmatch, map(full_name, nodes)))


def test_the_check_sees_through_other_names():
    source = "import os.path as p, shutil; from os import rename as mv\n"
    source += "mv(p.isdir(p.join(a)), shutil.rmtree, open(a), a.open())"
    assert direct_uses(source) == {"os.rename", "os.path.isdir", "shutil.rmtree", "open"}


def test_nothing_outside_storage_touches_the_file_system():
    files = (f for top in ("orchestrator", "actors", "cli") for f in (ROOT / top).rglob("*.py"))
    outside = (file for file in files if file.parent != ROOT / "orchestrator/storage")
    found = {str(file.relative_to(ROOT)): direct_uses(file.read_text()) for file in outside}
    assert {name: uses for name, uses in found.items() if uses} == ELSEWHERE
