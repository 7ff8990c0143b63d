"""Runs the GPU tests and then the GPU benchmark: `python3 tools/test_gpu.py [PYTEST OPTIONS]`.

This is `make test-gpu`. It installs nothing, and needs neither the network, Ray nor DeepSpeed.
"""

import importlib.util
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
LIBRARIES = (
    *("click", "fsspec", "numpy", "packaging", "psutil", "rich", "safetensors", "torch", "xxhash"),
    *("accelerate", "peft", "transformers", "hypothesis", "pytest", "pytest-timeout"),
)
# Apart from tests/gpu, these are ordinary tests, whose models `--gpu` puts on the GPU.
TESTS = (
    "tests/gpu",
    "tests/test_checkpointer.py",
    "tests/save",
    "tests/tiers/test_snapshots.py",
    *(f"tests/restore/test_{name}.py" for name in ("readers", "restore", "same_model", "skip")),
    "tests/export/test_export.py",
    "tests/hf/test_trainer.py",
)
# The first needs the installed command. The others take long, and add nothing on a GPU.
LEFT_OUT = (
    "terminals_encoding",
    "wherever_the_ranks_die",
    "never_keep_up",
    "never_imports_ray",
    "test_trainer.py and (batch or sigterm)",
    "broken_twice and not patience",
)


def main() -> int:
    missing = [name for name in LIBRARIES if not importlib.util.find_spec(name.replace("-", "_"))]
    if missing:
        sys.exit(f"{sys.executable} lacks some libraries. Run: pip install {' '.join(missing)}")
    with tempfile.TemporaryDirectory() as folder:
        assemble_package(Path(folder) / "orchestrator")
        path = os.pathsep.join(filter(None, [folder, os.getenv("PYTHONPATH")]))
        environment = os.environ | {"PYTHONPATH": path, "HF_HUB_OFFLINE": "1"}

        def python(*arguments: str) -> int:
            return subprocess.call([sys.executable, *arguments], cwd=ROOT, env=environment)

        left_out = " or ".join(f"({each})" for each in LEFT_OUT)
        selection = ["-m", "not (ray or slow or release)", "-k", f"not ({left_out})"]
        options = ["--gpu", "-rsfE", "--timeout=120", "--continue-on-collection-errors"]
        # Without -P, the checkout's `orchestrator` would hide the assembled one.
        tests = python("-P", "-m", "pytest", *options, *selection, *TESTS, *sys.argv[1:])
        if tests not in (0, 1):  # pytest did not get to run them, and has said why
            return tests
        benchmark = python("benchmarks/gpu.py")
    if tests:
        print("Some tests failed. They are listed above the table.")
    return tests or benchmark


def assemble_package(package: Path) -> None:
    """Lay the package out as pip would, with actors/ and cli/ inside it."""
    shutil.copytree(ROOT / "orchestrator", package)
    for name in ("actors", "cli"):
        shutil.copytree(ROOT / name, package / name)


if __name__ == "__main__":
    sys.exit(main())
