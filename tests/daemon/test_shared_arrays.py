"""A space can be a tenant, or part of a tenant's process."""

from overspill.quota.messages import ResizeRequest
from tests.support.array_rigs import PAGE, pages, rig_on
from tests.support.backends import CpuBackend, CudaBackend, FakeBackend
from tests.support.driver_api import eventually


def test_a_space_follows_its_quota_and_keeps_its_bytes(machine, request, monkeypatch):
    monkeypatch.setenv("OVERSPILL_SOCKET", str(machine.start("--policy", "strict").socket))
    backend = {
        "cpu": CpuBackend,
        "fake": lambda: FakeBackend(request.getfixturevalue("fake_driver")),
        "gpu": CudaBackend,
    }[request.node.callspec.params["machine"]]()
    with rig_on(backend) as rig, rig.space(16, quota=4 * PAGE, name="space") as space:
        steps = []

        def step():
            with space.use(writes=space["a"]):
                rig.add(space["a"][-1, :8], 1)
            steps.append(None)

        pages(space, 8, "a")
        for quota in (4, 8, 2):
            machine.change(ResizeRequest("space", f"{2 * quota}MiB"))
            eventually(lambda q=quota: space["a"].resident_bytes == q * PAGE, step)
        assert space["a"].numpy()[-1, 7] == len(steps) % 256
    eventually(lambda: not machine.tenants())


def test_a_space_takes_its_lent_quota_back_for_its_first_use(on_cpu, monkeypatch):
    monkeypatch.setenv("OVERSPILL_SOCKET", str(on_cpu.start().socket))
    borrower = on_cpu.tenant("borrower", 0, holds=64)
    with rig_on(CpuBackend()) as rig, rig.space(16, quota=16 * PAGE, name="space") as space:
        on_cpu.shows("borrower", resident=64)
        array = space.array((12, PAGE), "uint8")
        array.prefetch("device")
        assert array.resident_bytes == 12 * PAGE
    borrower.end()
