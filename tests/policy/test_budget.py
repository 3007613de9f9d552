from hypothesis import given
from hypothesis import strategies as st

from overspill._base.sizes import GRANULE
from overspill.policy.budget import Demand, divide, even_shares
from overspill.policy.paging.free_ranges import FreeRanges

GIB = 1 << 30
pages = st.integers(0, 5000).map(GRANULE.__mul__)


@given(st.integers(GRANULE, 20 * GIB), pages, pages, pages, pages)
def test_nothing_is_spare_until_all_have_enough(budget, weights, gradients, saved, state):
    passing = max(gradients, saved)
    demand = Demand(weights, min(weights, GRANULE), gradients, gradients, passing, state)
    shares = divide(budget, demand)
    assert sum(shares) == budget - budget % GRANULE
    assert demand.least_weights <= shares.weights <= weights
    assert shares.state <= state
    assert shares.passing <= passing
    assert not shares.spare or shares[:3] == (weights, state, passing)


def test_a_full_fine_tune_keeps_gradients_then_weights_then_state():
    demand = Demand(6 * GIB, GRANULE, 6 * GIB, 6 * GIB, 30 * GIB, 12 * GIB)
    assert [divide(size * GIB, demand)[:3] for size in (8, 16, 32)] == [
        (2 * GIB, 0, 6 * GIB),
        (6 * GIB, 2 * GIB, 8 * GIB),
        (6 * GIB, 12 * GIB, 14 * GIB),
    ]


def test_a_frozen_base_gives_activations_only_room_for_copies_in_flight():
    demand = Demand(16 * GIB, GRANULE, passing=40 * GIB)
    assert divide(8 * GIB, demand) == (7 * GIB, 0, GIB, 0)


@given(pages, st.lists(pages, max_size=9))
def test_even_shares(room, sizes):
    shares = even_shares(room, sizes)
    assert sum(shares) == min(room, sum(sizes))
    for share, size in zip(shares, sizes, strict=True):
        assert share == size or size > share >= max(shares) - GRANULE


@given(st.lists(st.tuples(st.booleans(), st.integers(1, 40))))
def test_pieces_never_overlap_and_take_the_lowest_place(actions):
    ranges, pieces = FreeRanges(), []
    for takes, number in actions:
        if takes or not pieces:
            used = {at for start, size in pieces for at in range(start, start + size)}
            lowest = next(at for at in range(9999) if used.isdisjoint(range(at, at + number)))
            pieces.append((ranges.allocate(number), number))
            assert pieces[-1][0] == lowest
        else:
            ranges.free(*pieces.pop(number % len(pieces)))
        assert ranges.end == max(map(sum, pieces), default=0)
