from hypothesis import given
from hypothesis import strategies as st

from overspill._base.sizes import GIB, MIB
from overspill.policy.weights.disk_tier import DiskCandidate, choose


def matrix(mib, ratio=0.71):
    return DiskCandidate(mib * MIB, int(mib * MIB * ratio), scratch=mib * MIB)


TABLE = DiskCandidate(1002 * MIB, 1002 * MIB, heat=0.001)
LLAMA = [TABLE, *map(matrix, [32, 8, 8, 32, 112, 112, 112] * 32), matrix(1002)]


def test_the_disk_is_the_last_resort():
    chosen = choose(LLAMA, 8 * GIB, 6 * GIB)
    assert not chosen.on_disk
    assert 0 < len(chosen.packed) < 96


def test_the_table_goes_first_and_the_rest_is_spread_over_the_pass():
    chosen = choose(LLAMA, 4 * GIB, 4 * GIB)
    assert 0 in chosen.on_disk
    assert 225 not in chosen.on_disk | chosen.packed, "the output layer would need 1 GB of scratch"
    assert sum(LLAMA[index].size for index in chosen.on_disk - {0}) < 0.75 * (14314 - 8192) * MIB
    assert len({(index - 1) // 7 for index in chosen.on_disk - {0}}) == 32


@given(
    st.lists(st.tuples(st.integers(1, 200), st.sampled_from([0.7, 1]), st.booleans()), min_size=1),
    st.integers(0, 600),
    st.integers(0, 600),
)
def test_both_limits_hold(weights, budget, host):
    items = [matrix(mib, ratio)._replace(needs_buffer=needs) for mib, ratio, needs in weights]
    chosen = choose(items, budget * MIB, host * MIB)
    if chosen is None:
        buffers = sum(item.size + 2 * MIB for item in items if item.needs_buffer)
        largest = max((item.size for item in items if not item.needs_buffer), default=GIB)
        assert host < 2 or budget * MIB < 2 * (largest + buffers + 4 * MIB)
        return
    in_tier = [items[index] for index in chosen.packed | chosen.on_disk]
    assert all(item.scratch <= chosen.scratch_bytes and not item.needs_buffer for item in in_tier)
    held = sum(
        item.packed_size if index in chosen.packed else item.size
        for index, item in enumerate(items)
        if index not in chosen.on_disk
    )
    assert chosen.scratch_bytes < budget * MIB
    assert chosen.buffer_bytes <= host * MIB
    assert held + chosen.scratch_bytes + chosen.buffer_bytes <= (budget + host) * MIB
