"""The memory that is free within nested cgroups."""

import pytest

from orchestrator.util.memory import total_and_free

MIB = 1 << 20
VERSIONS = {
    "4:memory:": ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_", 1 << 62),
    "0::": ("", "memory.max", "memory.current", "", "max"),
}


@pytest.mark.parametrize("entry", VERSIONS)
def test_the_limit_of_a_slurm_job_counts_in_its_task(tmp_path, entry):
    mount, limit, usage, prefix, unlimited = VERSIONS[entry]
    (tmp_path / "proc/self").mkdir(parents=True)
    (tmp_path / "proc/self/cgroup").write_text(f"5:cpu:/other\n{entry}/slurm/job_7/task_0\n")
    groups = {"slurm": unlimited, "slurm/job_7": 100 * MIB, "slurm/job_7/task_0": unlimited}
    for group, size in groups.items():
        folder = tmp_path / "sys/fs/cgroup" / mount / group
        folder.mkdir(parents=True)
        (folder / limit).write_text(f"{size}\n")
        (folder / usage).write_text(f"{70 * MIB}\n")
        cache = f"{prefix}active_file {MIB}\n{prefix}inactive_file {4 * MIB}\n"
        (folder / "memory.stat").write_text(cache)
    assert total_and_free(tmp_path) == (100 * MIB, 35 * MIB)
