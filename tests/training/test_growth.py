"""A batch that is suddenly larger takes its working memory from the budget."""

from types import SimpleNamespace

import pytest
import torch
from loops import stack, train
from zoo import MIB, assert_same

import overspill
from overspill.memory.space import Space
from overspill.torch.training.growth import Growth


def test_the_budget_gives_what_is_lacking_and_gets_it_back():
    growth = Growth(SimpleNamespace(cached_bytes=lambda: 500, spare_bytes=lambda: 200))
    squeezes = []
    for size in (100, 100, 110, 220, *[100] * 32):
        growth.note(size, passing=100)
        squeezes.append(growth.squeeze)
    assert squeezes == [0, 0, 0, *[100 + 1000 - 700] * 32, 0]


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
    torch.cuda.empty_cache()
    room = torch.cuda.mem_get_info()[0] - 6400 * MIB
    with Space.on_gpu(0, room, 0) as ballast:
        ballast.allocate(room - room % (2 * MIB), room)
        paged = overspill.offload(build(), 4096 * MIB)
        assert_same(run(paged), expected)
        assert overspill.stats(paged).demoted_bytes > 0
