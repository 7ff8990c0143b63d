"""Lets a benchmark use the tests' hosts, which are made of Linux namespaces. Import it first."""

import os
import secrets
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
FOLDERS = [str(ROOT / name) for name in ("benchmarks", "tools", "tests/support")]
sys.path += FOLDERS[1:]


def enter():
    """Start this program again as the host `head`, in a network that leads nowhere else."""
    from hosts import enter_own_network

    enter_own_network()
    os.environ.update(PYTHONPATH=os.pathsep.join(FOLDERS), OMP_NUM_THREADS="1")
    os.environ["PATH"] = os.path.dirname(sys.executable) + os.pathsep + os.environ["PATH"]


os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))
os.environ.update(RAY_AUTH_MODE="token")
