from overspill._base.sizes import MIB
from overspill.policy.weights.cost import BlockUse, WeightAccess
from overspill.policy.weights.layout import BlockPriority
from overspill.policy.weights.order import OrderPredictor
from overspill.policy.weights.usage import AccessTracker


def run_pass(order, reads):
    expected = order.begin(reads[0])
    for read in reads:
        order.record(read)
    return expected and "".join(expected)


def test_each_kind_of_pass_has_its_own_predicted_order():
    order = OrderPredictor("")
    passes = ["abc", "xzy", "xzy", "abc"]
    assert [run_pass(order, reads) for reads in passes] == [None, None, "xzy", "abc"]


def test_only_what_passes_have_in_common_is_prefetched():
    order = OrderPredictor("")
    passes = ["a1b", "a2b", "a3b", "a3b", "a3b"]
    assert [run_pass(order, reads) for reads in passes] == [None, "a1b", "ab", "ab", "a3b"]


def test_a_first_pass_follows_the_guess():
    assert OrderPredictor("abcd").guess("c") == ["c", "d"]


def test_a_loop_within_a_pass_is_noticed():
    order = OrderPredictor("")
    run_pass(order, "xabca")
    assert (order.after("a"), OrderPredictor("").after("a")) == (["b", "c"], [])


def test_an_endless_loop_is_predicted_past_its_end_and_corrects_its_guess():
    order = OrderPredictor("abc")
    rounds = ["".join(order.next_round(read)) for read in "acbacbxa"]
    assert rounds == ["bca", "ac", "cacb", "cba", "bac", "acb", "", "cbxa"]


def test_replans_wait_for_a_repeat_and_then_thin_out():
    usage = AccessTracker()
    assert not usage.pass_begins("encoder")
    due = [turn for turn in range(200) if usage.pass_begins("decoder")]
    assert due == [1, 2, 4, 8, 16, 32, 64, 129, 194]


def test_the_profile_corrects_the_guess():
    guess = dict.fromkeys(
        range(5), BlockUse(8 * MIB, BlockPriority.ORDINARY, WeightAccess.GEMM, operand=1)
    )
    usage = AccessTracker()
    usage.gemm(4, 8 * MIB, rows=1000)
    for _ in range(16):
        usage.pass_begins("decoder")
        usage.lookup(3, 1024)
        usage.gemm(2, 8 * MIB, rows=1)
        usage.gemm(1, 8 * MIB, rows=1)
    assert [(block, use.access, use.heat) for block, use in usage.profile(guess).items()] == [
        (4, WeightAccess.GEMM, 1 / 16),
        (3, WeightAccess.LOOKUP, 2**-10),
        (2, WeightAccess.GEMM, 1),
        (1, WeightAccess.GEMM, 1),
        (0, WeightAccess.UNKNOWN, 0.5),
    ]
