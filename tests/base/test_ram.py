import pytest

from overspill._base.ram import Ram, read_ram

GIB = 1 << 30


def machine(root, files):
    files = {"proc/meminfo": f"MemTotal: {64 << 20} kB\nMemAvailable: {48 << 20} kB\n", **files}
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")
    return root


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, Ram(64 * GIB, 48 * GIB)),
        (
            {"proc/self/cgroup": "0::/", "sys/fs/cgroup/memory.max": "max"},
            Ram(64 * GIB, 48 * GIB),
        ),
        (
            {
                "proc/self/cgroup": "0::/pod/container",
                "sys/fs/cgroup/pod/container/memory.max": "max",
                "sys/fs/cgroup/pod/memory.max": 8 * GIB,
                "sys/fs/cgroup/pod/memory.current": 5 * GIB,
                "sys/fs/cgroup/pod/memory.stat": f"active_file {GIB}\ninactive_file {2 * GIB}",
            },
            Ram(8 * GIB, 6 * GIB, limited_by_container=True),
        ),
        (
            {
                "proc/self/cgroup": "5:cpu:/docker/1f\n4:memory:/docker/1f",
                "sys/fs/cgroup/memory/memory.limit_in_bytes": 4 * GIB,
                "sys/fs/cgroup/memory/memory.usage_in_bytes": 3 * GIB,
                "sys/fs/cgroup/memory/memory.stat": f"total_inactive_file {GIB}",
            },
            Ram(4 * GIB, 2 * GIB, limited_by_container=True),
        ),
        (
            {"proc/self/cgroup": "0::/", "sys/fs/cgroup/memory.max": 60 * GIB},
            Ram(60 * GIB, 48 * GIB),
        ),
    ],
)
def test_the_tightest_limit_counts(tmp_path, files, expected):
    assert read_ram(machine(tmp_path, files)) == expected
