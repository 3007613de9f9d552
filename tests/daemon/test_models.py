"""These tests make an offloaded model a tenant."""

import copy
import ctypes
import gc
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import overspill
from overspill.memory.space import OwnedSpace
from overspill.quota.messages import ResizeRequest, ResumeRequest, SuspendRequest
from overspill.quota.tenancy import TenantOptions
from tests.support.daemon_on_the_fake import uuid_of
from tests.support.driver_api import eventually
from tests.support.training_loops import stack, train
from tests.support.zoo import MIB, assert_same, mlp

pytestmark = pytest.mark.usefixtures("isolated")


@pytest.fixture
def machine(machine_of, device, monkeypatch):
    machine = machine_of("cpu" if device == "cpu" else "gpu")
    monkeypatch.setenv("OVERSPILL_SOCKET", str(machine.socket))
    return machine


def test_a_model_follows_its_quota_with_the_same_bits(machine, device):
    machine.start("--policy", "strict")
    model, inputs = mlp()
    x = inputs["input"].to(device)
    expected = copy.deepcopy(model).to(device)(x).detach()
    overspill.offload(model.eval(), device=device, quota="16MiB", name="model")
    call = torch.no_grad()(lambda: model(x))
    for quota in (16, 48, 12):
        machine.change(ResizeRequest("model", f"{quota}MiB"))
        eventually(lambda q=quota: overspill.stats(model).budget_bytes == q * MIB, call)
        assert_same(call(), expected)
        assert overspill.stats(model).fast_bytes <= quota * MIB
        assert (overspill.stats(model).slow_bytes == 0) == (quota == 48)

    machine.change(SuspendRequest("model"))
    machine.shows("model", state="suspended" if device == "cpu" else "stuck")
    with ThreadPoolExecutor() as threads:
        held = threads.submit(call)
        machine.shows("model", budget=0, resident=0)
        assert not held.done()
        machine.change(ResumeRequest("model"))
        assert_same(held.result(), expected)
    overspill.release(model)
    gc.collect()
    eventually(lambda: not machine.tenants())


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"])
@pytest.mark.filterwarnings("ignore:A CUDA graph reads more")
@torch.no_grad()
def test_a_graph_follows_the_quota_with_the_same_bits(machine, device):
    machine.start("--policy", "strict")
    model, inputs = mlp()
    x, graph = inputs["input"].to(device), torch.cuda.CUDAGraph()
    expected = copy.deepcopy(model).to(device)(x)
    overspill.offload(model.eval(), device=device, quota="24MiB", name="model")
    model(x), model(x)
    with torch.cuda.graph(graph):
        result = model(x)
    for quota in (16, 64, 2, 24):
        machine.change(ResizeRequest("model", f"{quota}MiB"))
        eventually(lambda q=quota: overspill.stats(model).budget_bytes == q * MIB, graph.replay)
        result.zero_()
        graph.replay()
        assert_same([result, model(x)], [expected, expected])
        assert overspill.stats(model).fast_bytes <= quota * MIB


def test_only_a_model_whose_pages_can_move_at_any_time_gets_a_loan(machine, device):
    machine.start()
    model = overspill.offload(mlp()[0], device=device, quota="16MiB", name="model")
    assert (overspill.stats(model).slow_bytes == 0) == (device == "cpu")
    eventually(lambda: machine.tenants()["model"]["resident_bytes"])
    assert (machine.tenants()["model"]["borrowed_bytes"] > 0) == (device == "cpu")
    overspill.release(model)


def test_training_gives_the_same_bits_while_its_quota_changes(machine, device):
    machine.start("--policy", "strict")
    quotas = iter([8, 40, 10, 64, 8, 20])

    def loss_of(model):
        if model is paged:
            machine.change(ResizeRequest("job", f"{next(quotas)}MiB"))
        return model(torch.randn(256, 512, device=device)).square().mean()

    plain = stack().to(device)
    paged = overspill.offload(copy.deepcopy(plain), device=device, quota="8MiB", name="job")
    results = [train(m, loss_of, torch.optim.AdamW(m.parameters()), 6) for m in (plain, paged)]
    assert_same(results[1][0], results[0][0])
    assert_same(paged.state_dict(), plain.state_dict())
    assert overspill.stats(paged).promoted_bytes > 0


def test_a_model_that_is_refused_leaves_no_tenant(machine, device):
    machine.start("--policy", "strict")
    with pytest.raises(overspill.BudgetError, match="quota"):
        overspill.offload(mlp()[0], 0, device=device, quota="8MiB")
    with pytest.raises(overspill.NoRoomError, match="pool"):
        overspill.offload(mlp()[0], device=device, quota="1GiB")
    eventually(lambda: not machine.tenants())


def test_on_the_cpu_a_model_that_gets_no_memory_starts_spilled(on_cpu, monkeypatch):
    monkeypatch.setenv("OVERSPILL_SOCKET", str(on_cpu.start("--policy", "strict").socket))
    model, inputs = mlp()
    expected = model(**inputs).detach()
    call = torch.no_grad()(lambda: model(**inputs))
    overspill.offload(model.eval(), device="cpu", quota=0, name="model")
    assert_same(call(), expected)
    assert overspill.stats(model).peak_fast_bytes == 0
    on_cpu.change(ResizeRequest("model", "48MiB"))
    eventually(lambda: not overspill.stats(model).slow_bytes, call)
    assert_same(call(), expected)


def test_a_lease_does_not_call_the_driver_behind_its_owners_back(on_fake, fake_driver, monkeypatch):
    """A driver call from the lease's thread would spoil a stream capture."""
    monkeypatch.setenv("OVERSPILL_SOCKET", str(on_fake.start().socket))
    lease = TenantOptions("16MiB", "space").open_lease(uuid_of(0))
    with OwnedSpace.on_gpu(0, lease.begin(1 << 30, 0), 1 << 30, str(fake_driver)) as space:
        space.resize_ring(4 * MIB)
        calls = ctypes.c_long.in_dll(ctypes.CDLL(str(fake_driver)), "fake_calls")
        before = calls.value
        lease.attach(space)
        on_fake.shows("space", resident=4)
        assert calls.value == before
