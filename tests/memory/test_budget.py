"""A budget divides its limit among its clients, and has them move in a safe order."""

from overspill._base.sizes import MIB
from overspill.memory.budget import Budget
from overspill.policy.budget import Demand


class Client:
    def __init__(self, moves, field, demand, held=0):
        self.moves, self.field, self.wanted, self.held = moves, field, demand, held
        self.is_blocked = False

    def demand(self):
        return self.wanted

    def resize(self, shares):
        self.share = getattr(shares, self.field)
        return self.held > self.share

    def place(self):
        self.moves.append((self.field, self.share // MIB))
        self.held = 0
        return not self.is_blocked


def budget_with_clients():
    budget, moves = Budget(128 * MIB, 0, int), []
    weights = Client(moves, "weights", Demand(weights=200 * MIB))
    state = Client(moves, "state", Demand(state=20 * MIB), held=64 * MIB)
    budget.clients.update(weights=weights, state=state)
    return budget, weights, state, moves


def test_a_client_that_is_over_its_share_moves_first():
    budget, _weights, _state, moves = budget_with_clients()
    assert budget.rebalance(lambda: True, force=False)
    assert moves == [("state", 20), ("weights", 108), ("state", 20)]


def test_a_small_change_is_adopted_but_moves_nothing_unless_forced():
    budget, weights, state, moves = budget_with_clients()
    budget.rebalance(lambda: True, force=False)
    moves.clear()
    state.wanted = Demand(state=20 * MIB, reserve=2 * MIB)
    assert not budget.rebalance(lambda: True, force=False)
    assert (weights.share, moves) == (106 * MIB, [])
    assert budget.rebalance(lambda: True, force=True)
    assert moves == [("weights", 106), ("state", 20)]


def test_a_move_that_was_put_off_is_tried_again():
    budget, weights, _state, moves = budget_with_clients()
    assert not budget.rebalance(lambda: False, force=True)
    assert not moves
    weights.is_blocked = True
    assert not budget.rebalance(lambda: True, force=False)
    weights.is_blocked = False
    assert budget.rebalance(lambda: True, force=False)
