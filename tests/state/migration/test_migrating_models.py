import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import overspill
from overspill.state.migration import source
from tests.support.state_jobs import Generation, Training

pytestmark = pytest.mark.usefixtures("isolated")


@pytest.mark.parametrize(
    ("kind", "budgets", "options"),
    [
        (Training, ("12MiB", "16MiB"), {}),
        (Generation, (None, "6MiB"), {"prompt": 150}),
        (Generation, ("6MiB", None), {"prompt": 150, "sliding_window": 140}),
    ],
)
def test_a_job_that_moves_goes_on_as_if_it_had_not(device, tmp_path, kind, budgets, options):
    address, arrived = f"{tmp_path.parent}/{threading.get_native_id()}.sock", []
    there, here = kind(device, 1, budgets[1], **options), kind(device, 0, budgets[0], **options)
    thread = threading.Thread(
        target=lambda: arrived.append(overspill.receive(address, there.state())), daemon=True
    )
    thread.start()
    with overspill.Migration(address, max_pause=300) as migration:
        while not migration.step(here.state()):
            here.step()
            while not migration._sender.last_reply.done():
                time.sleep(0.001)  # Then it takes few steps, and the two take turns on the GPU.
    thread.join()
    assert len(migration.progress.dirty_bytes) >= 2
    with torch.random.fork_rng():
        expected = [here.step() for _ in range(3)]
    assert [there.take(arrived[0]).step()] + [there.step() for _ in range(2)] == expected


def test_hooks_and_strides_arrive_even_after_a_stop_was_given_up(tmp_path, monkeypatch):
    def double(model, _):
        model.weight.data *= 2

    def doubling():
        model = torch.nn.Linear(2, 2)
        model.register_load_state_dict_post_hook(double)
        return model

    def late_once(request, deadline):
        stops.append(arrives_by(request, deadline))
        return len(stops) > 1

    address = f"{tmp_path.parent}/hook{threading.get_native_id()}.sock"
    here, there, stops, arrives_by = torch.nn.Linear(2, 2), doubling(), [], source.arrives_by
    monkeypatch.setattr(source, "arrives_by", late_once)
    tensors = [torch.rand(3, 4).T, torch.rand(3).expand(2, 3), torch.rand(9)[1::2]]
    with ThreadPoolExecutor(1) as pool, overspill.Migration(address, max_pause=60) as migration:
        arrival = pool.submit(overspill.receive, address, {"model": there})
        while not migration.step({"model": here, "tensors": tensors}):
            time.sleep(0.001)
    assert len(stops) == 2
    assert torch.equal(there.weight, 2 * here.weight)
    torch.testing.assert_close(arrival.result()["tensors"], tensors, check_stride=True)


def test_untied_weights_do_not_move_into_tied_ones(tmp_path):
    address = f"{tmp_path.parent}/tied{threading.get_native_id()}.sock"
    here, there = (torch.nn.Sequential(*(torch.nn.Linear(2, 2) for _ in "ab")) for _ in "ab")
    there[1].weight = there[0].weight
    with ThreadPoolExecutor(1) as pool, overspill.Migration(address) as migration:
        pool.submit(overspill.receive, address, {"model": there})
        with pytest.raises(overspill.MigrationError, match="share memory here"):
            migration.stop_and_copy({"model": here})
