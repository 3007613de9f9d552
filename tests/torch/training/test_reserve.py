"""A batch that is suddenly larger takes its working memory from the budget."""

import gc
from types import SimpleNamespace

import pytest
import torch

import overspill
from overspill.memory.space import OwnedSpace
from overspill.torch.training.reserve import WorkingMemoryReserve
from tests.support.training_loops import stack, train
from tests.support.zoo import MIB, assert_same


def card(free, peaks):
    return SimpleNamespace(
        device=torch.device("cpu"),
        allocator_stats=lambda: (0, peaks[-1], 0),
        reset_peak=lambda: None,
        spare_bytes=lambda: free,
        free_bytes=lambda: free,
    )


def test_the_budget_gives_what_is_lacking_and_gets_it_back():
    peaks, reserved = [0], []
    reserve = WorkingMemoryReserve(card(1500, peaks), limit=1000)
    for size in (100, 100, 200, *[100] * 32):
        reserve.begin_step(size, 0, used=0)
        reserved.append(reserve.nbytes)
        peaks.append(max(peaks[-1], 100 + 4 * size))
        reserve.end_step(largest=size, counted=100)
    assert reserved == [0, 0, *[1000 + 880 - 1500] * 32, 0]


def test_the_logits_are_foreseen_before_the_first_step():
    reserve = WorkingMemoryReserve(card(900, [0]), limit=1000)
    reserve.begin_step(10, largest=100, used=300)
    assert reserve.nbytes == 1000 + 350 - 1200


@pytest.mark.parametrize(("free", "nbytes"), [(1250, 0), (1200, 50), (900, 450)])
def test_the_logits_borrow_the_room_of_gradients_unless_that_must_go_too(free, nbytes):
    reserve = WorkingMemoryReserve(card(free, [0]), limit=1000)
    reserve.begin_step(10, largest=100, used=0, idle=100)
    assert reserve.nbytes == nbytes


@pytest.mark.gpu
def test_a_batch_twice_as_long_outgrows_the_card_and_goes_on():
    def run(model):
        sizes = iter([1, 1, 2, 1])

        def loss_of(model):
            rows = model(torch.randn(8192 * next(sizes), 4096, device="cuda"))
            return rows.repeat(1, 4).sin().sum()  # 512 MiB of working memory, several times

        return train(model, loss_of, torch.optim.AdamW(model.parameters(), fused=True), 4)[0]

    def build():
        torch.manual_seed(0)
        return stack(12, 4096).cuda()

    expected = run(build())
    gc.collect()
    torch.cuda.empty_cache()
    room = torch.cuda.mem_get_info()[0] - 6400 * MIB
    with OwnedSpace.on_gpu(0, room, 0) as ballast:
        ballast.allocate(room - room % (2 * MIB), room)
        paged = overspill.offload(build(), 4096 * MIB)
        assert_same(run(paged), expected)
