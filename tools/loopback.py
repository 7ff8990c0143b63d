"""Keeps Ray and its helpers on this machine: `python tools/loopback.py COMMAND...`.

Tests, benchmarks and the demo use it. Left alone, Ray asks cloud metadata servers where it runs,
and finds its own address by routing towards a public one.
"""

import os
import sys
import tempfile
from pathlib import Path


def confine() -> None:
    """Call before Ray is imported."""
    real_home = Path.home()
    for variable, folder in (
        ("HF_HOME", ".cache/huggingface"),
        ("TORCH_EXTENSIONS_DIR", ".cache/torch_extensions"),
        ("PYENV_ROOT", ".pyenv"),
    ):
        os.environ.setdefault(variable, str(real_home / folder))
    # Ray skips its search for a cloud only if this file, in the home folder, names a provider.
    home = Path(tempfile.gettempdir()) / f"orchestrator-home-{os.getuid()}"
    home.mkdir(mode=0o700, exist_ok=True)
    provider = home / "ray_bootstrap_config.yaml"
    if not provider.exists():
        provider.write_text("provider:\n  type: local\n")
    os.environ.update(
        HOME=str(home),
        RAY_ADDRESS="local",  # or a job would join a cluster that runs on this machine
        RAY_USAGE_STATS_ENABLED="0",
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",  # the switch that makes a node take 127.0.0.1
        RAY_worker_niceness="0",
        GLOO_SOCKET_IFNAME="lo0" if sys.platform == "darwin" else "lo",
        HF_HUB_DISABLE_TELEMETRY="1",
        TPU_SKIP_MDS_QUERY="1",
        AWS_EC2_METADATA_DISABLED="true",
        NO_GCE_CHECK="true",
    )


if __name__ == "__main__":
    confine()
    os.execvp(sys.argv[1], sys.argv[1:])
