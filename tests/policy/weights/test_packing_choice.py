from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from overspill._base.sizes import GIB, GRANULE, MIB, round_up
from overspill.policy.weights import packing
from overspill.policy.weights.cost import CostModel, WeightAccess, link_floor_seconds
from overspill.policy.weights.layout import BlockPriority
from overspill.policy.weights.placement import total_size
from tests.support.weight_profiles import PCIE, gemm, llama_8b, plan


def choose(profile, budget, machine=PCIE, host=1 << 50, ratio=0.706):
    sizes = {block: round_up(int(use.size * ratio), GRANULE) for block, use in profile.items()}
    raw = plan(profile, budget, machine)
    return packing.choose(profile, sizes, raw, budget, machine, host), raw


def test_a_decoder_beats_the_link_floor_and_leaves_its_output_layer_raw():
    profile = llama_8b()
    chosen, raw = choose(profile, 8 * GIB)
    floor = link_floor_seconds(14314 * MIB, 8 * GIB, 50e9)
    assert packing.seconds(profile, chosen, PCIE) < 0.5 * floor
    assert chosen.scratch_bytes == 112 * MIB
    assert not {0, 225} & chosen.packed.keys()
    assert packing.worth_switching(profile, raw, chosen, PCIE)
    assert not packing.worth_switching(profile, chosen, raw, PCIE)


def test_no_more_is_packed_than_makes_all_resident():
    profile = llama_8b()
    chosen, _ = choose(profile, 12 * GIB)
    resident = {b: chosen.packed.get(b, use.size) for b, use in profile.items() if b}
    assert {block: chosen.fast_bytes[block] for block in resident} == resident
    assert (chosen.ring_bytes, len(chosen.packed)) == (0, 67)


@pytest.mark.parametrize(
    ("budget", "rows", "machine", "ratio"),
    [
        (16 * GIB, 1, PCIE, 0.7),
        (8 * GIB, 8192, PCIE, 0.7),
        (8 * GIB, 1, CostModel.gpu(450e9), 0.7),
        (8 * GIB, 1, PCIE, 1.0),
    ],
    ids=["all fits", "long prefill", "coherent link", "nothing shrinks"],
)
def test_where_it_does_not_pay(budget, rows, machine, ratio):
    profile = {b: replace(use, rows=rows, fewest_rows=rows) for b, use in llama_8b().items()}
    chosen, raw = choose(profile, budget, machine, ratio=ratio)
    assert chosen == raw


@given(
    st.lists(st.tuples(st.sampled_from([2, 16, 64, 300]), st.booleans()), min_size=2, max_size=12),
    st.floats(0, 1),
    st.floats(0, 2),
)
def test_both_limits_hold(blocks, budget_share, host_share):
    profile = {
        block: gemm(
            mib, priority=BlockPriority.KEPT if kept and mib < 64 else BlockPriority.ORDINARY
        )
        for block, (mib, kept) in enumerate(blocks)
    }
    profile[-1] = gemm(8, access=WeightAccess.UNKNOWN, operand=0)
    total, kept = total_size(profile), [b for b, use in profile.items() if not use.priority]
    budget = int(total * budget_share) + sum(profile[block].size for block in kept) + GRANULE
    chosen, raw = choose(profile, budget, host=int(total * host_share))
    assert sum(chosen.fast_bytes.values()) + chosen.ring_bytes + chosen.scratch_bytes <= budget
    if chosen != raw:
        assert packing.host_bytes(profile, chosen) <= total * min(host_share, 1.25)
        assert chosen.scratch_bytes >= max(profile[block].operand for block in chosen.packed)
        assert not chosen.packed.keys() & {-1, *kept}
