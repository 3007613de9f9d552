"""Which NUMA nodes host pages come from, on the fake driver and a made-up /sys."""

import contextlib
import ctypes
from ctypes import c_int, c_long

import pytest

from overspill import NoRoomError
from tests.support.backends import MIB
from tests.support.machines import write

PAGE = 2 * MIB
NODES = "sys/devices/system/node"
# Node 2 has no memory, node 4 is offline, and node 5 is a GPU's memory.
MACHINE = {
    f"{NODES}/online": "0-3,5\n",
    f"{NODES}/has_cpu": "0-3\n",
    f"{NODES}/has_memory": "0-1,3,5\n",
    f"{NODES}/node1/distance": "32 10 12 21 11\n",
    f"{NODES}/node2/distance": "12 32 10 21 11\n",
    "proc/self/status": "Mems_allowed:\t2b\nMems_allowed_list:\t0-1,3,5\n",
}


@pytest.fixture
def fill(fake, tmp_path, monkeypatch):
    """Spill pages one at a time until none fits, and return their nodes. A node holds two."""
    sizes, used = ((c_long * 8).in_dll(fake.cuda, f"fake_node_{n}") for n in ("bytes", "used"))

    def fill(files, nearest):
        monkeypatch.setenv("_OVERSPILL_NUMA_ROOT", str(write(tmp_path, files)))
        nodes, sizes[:] = [], [each + 2 * PAGE for each in used]
        with fake.setting("nearest_node", nearest), fake.setting("asked_nodes", 0):
            with fake.open(0, 8 * PAGE) as space, contextlib.suppress(NoRoomError):
                while True:
                    before = list(used)
                    space.allocate(PAGE, 0)
                    nodes.append(next((n for n in range(8) if used[n] > before[n]), None))
            asked = c_int.in_dll(fake.cuda, "fake_asked_nodes").value
        assert {node for node in range(8) if asked >> node & 1} == set(nodes) - {None}
        return nodes

    yield fill
    sizes[:] = [0] * 8


def meminfo(node, **mebibytes):
    names = {
        "total": "MemTotal",
        "free": "MemFree",
        "cache": "Inactive(file)",
        "slab": "SReclaimable",
    }
    lines = (f"Node {node} {names[name]}: {size << 10:8} kB\n" for name, size in mebibytes.items())
    return {f"{NODES}/node{node}/meminfo": "".join(lines)}


@pytest.mark.parametrize(
    ("changes", "nearest", "nodes"),
    [
        ({}, 1, [1, 1, 3, 3, 0, 0]),
        ({}, 2, [0, 0, 3, 3, 1, 1]),
        ({}, -1, [0, 0, 1, 1, 3, 3]),
        ({"proc/self/status": "Mems_allowed_list:\t0,3\n"}, 1, [3, 3, 0, 0]),
        ({"proc/self/status": "Mems_allowed_list:\t5\n"}, 1, [None] * 8),  # These are plain pages.
        (meminfo(1, total=1600, free=60, cache=40), 1, [3, 3, 0, 0, 1, 1]),
        (meminfo(1, total=1600, free=60, cache=42), 1, [1, 1, 3, 3, 0, 0]),
        (meminfo(1, total=1600, free=60, slab=42), 1, [1, 1, 3, 3, 0, 0]),
    ],
)
def test_pages_come_from_the_nearest_node_that_may_be_used(fill, changes, nearest, nodes):
    assert fill(MACHINE | changes, nearest) == nodes


def test_without_sys_only_the_nearest_node_is_asked(fill):
    assert fill({}, 3) == [3, 3]


def test_a_memory_policy_that_binds_the_process_is_kept_to(fill):
    try:
        set_mempolicy = ctypes.CDLL("libnuma.so.1").set_mempolicy
    except OSError:
        pytest.skip("needs libnuma")
    if set_mempolicy(2, ctypes.byref(c_long(1)), c_long(64)):  # This binds it to node 0.
        pytest.skip("needs set_mempolicy")
    try:
        assert fill(MACHINE, 1) == [0, 0]
    finally:
        set_mempolicy(0, None, c_long(0))
