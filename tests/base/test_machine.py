import os

import pytest

from neuroevo.base import machine

VERSION_2 = {
    "job/memory.max": "4000",
    "job/step/memory.max": "9000",
    "job/step/task/memory.max": "max",
    "job/cpu.max": "250000 100000",
    "job/step/task/cpu.max": "max 100000",
    "other/memory.max": "1",
}
VERSION_1 = {
    "memory/job/memory.limit_in_bytes": "4000",
    "memory/job/task/memory.limit_in_bytes": "9223372036854771712",
    "cpu/elsewhere/cpu.cfs_quota_us": "250000",
    "cpu/elsewhere/cpu.cfs_period_us": "100000",
    "cpu/cpu.cfs_quota_us": "-1",
    "cpu/cpu.cfs_period_us": "100000",
}
CONTAINER = {"memory.max": "4000", "cpu.max": "250000 100000"}  # its own group is mounted as the root


@pytest.mark.parametrize(
    ("groups", "limits"),
    [
        ("0::/job/step/task", VERSION_2),
        ("4:memory:/job/task\n3:cpu,cpuacct:/elsewhere\n1:name=systemd:/a:b\n0::/", VERSION_1),
        ("0::/docker/abc", CONTAINER),
    ],
)
def test_the_limit_of_any_cgroup_above_the_process_holds(groups, limits, tmp_path, monkeypatch):
    for name, text in {"cgroup": groups, **limits}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(machine, "PROC_CGROUP", tmp_path / "cgroup")
    monkeypatch.setattr(machine, "CGROUPS", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    assert (machine.memory(), machine.cores()) == (4000, 3)
