"""These tests read live machines: made-up trees and NVML, the fake driver, and this one."""

import gzip
import json
import os
from pathlib import Path
from types import SimpleNamespace

import pynvml
import pytest

from overspill.machine import coherency, live, pcie
from overspill.machine.facts import Facts, GpuFacts, merge
from overspill.machine.live import xids
from overspill.machine.live.deadline import Deadline
from overspill.machine.live.linux import read_kernel_log
from overspill.memory.probe import CudaProbe
from tests.support.machines import (
    CARD,
    CHIP,
    GIB,
    Nvml,
    add_pci,
    configuration,
    doctor,
    facts_of,
    findings,
    nvml_gpu,
    overspill,
    problems,
    station,
    write,
)

GPU = {"vendor": "0x10de", "kind": "0x030200"}
FOLDER = "proc/driver/nvidia/gpus/0009:01:00.0"
PATH = ["00:01.0", "01:00.0", "02:00.0", "03:00.0"]


def read(root):
    return live.read_machine(Deadline(60), root)


def node(number, gibibytes, cpus=""):
    folder = f"sys/devices/system/node/node{number}"
    size = f"Node {number} MemTotal: {gibibytes << 20} kB"
    return {f"{folder}/cpulist": cpus + "\n", f"{folder}/meminfo": size}


@pytest.fixture
def superchip(tmp_path):
    files = {
        f"{FOLDER}/information": f"Model: \t\t NVIDIA GH200 480GB\nGPU UUID: \t {CHIP}\n",
        "proc/meminfo": f"MemTotal: {640 << 20} kB\nMemAvailable: 1 kB\n",
        "proc/driver/nvidia/params": 'CoherentGPUMemoryMode: ""\n',
        "sys/bus/cxl/devices/region0/dax_region0/dax0.0/target_node": "9\n",
    }
    for number in range(1, 9):
        files |= node(number, 0)
    return write(tmp_path, files | node(0, 480, "0-71") | node(9, 64))


def test_cdmm_is_seen_beside_cxl_memory(superchip):
    facts = read(superchip)
    assert (coherency.mode_in_force(facts).mode, coherency.gpu_bytes_in_ram(facts)) == ("cdmm", 0)
    assert "64 GiB" in findings(facts)["nodes.cxl"].message


def test_numa_mode_and_its_share_of_memtotal(superchip):
    status = {f"{FOLDER}/numa_status": "Node: 1\nStatus: online\nAddress: 400\nSize: 1800000000\n"}
    facts = read(write(superchip, status | node(1, 96)))
    assert (coherency.mode_in_force(facts).mode, coherency.gpu_bytes_in_ram(facts)) == (
        "numa",
        96 * GIB,
    )
    assert problems(facts) == {"memory_mode.numa": "warning"}


def test_memory_that_did_not_come_online(superchip):
    files = {
        f"{FOLDER}/numa_status": "Node: 1\nStatus: online_failed\n",
        "sys/devices/system/memory/auto_online_blocks": "offline\n",
    }
    expected = {"memory_mode.not_online": "error", "memory_mode.auto_online": "warning"}
    assert problems(read(write(superchip, files))) == expected


def test_a_status_that_cannot_be_read_still_means_numa(superchip):
    (superchip / FOLDER / "numa_status").mkdir()
    assert coherency.mode_in_force(read(superchip)).mode == "numa"


@pytest.mark.parametrize(
    ("depth", "files", "expected"),
    [
        (3, {"config": configuration(acs=0b10001)}, {"acs.off", "payload.best", "iommu.off"}),
        (3, {"config": configuration(acs=0b11101)}, {"acs.redirects"}),
        (3, {"config": configuration()[:64]}, {"acs.unknown", "payload.unknown"}),
        (2, {"config": configuration(128)}, {"payload.small"}),
        (2, {"current_link_width": "4"}, {"pcie.bottleneck"}),
        (4, {"current_link_speed": "2.5 GT/s PCIe"}, {"pcie.idle"}),
        (4, {"current_link_width": "8"}, {"pcie.narrow"}),
        (4, {"current_link_speed": "Unknown"}, {"pcie.unknown"}),
        (4, {"iommu_group/type": "identity"}, {"iommu.passthrough"}),
        (4, {"iommu_group/type": "DMA-FQ"}, {"iommu.translates"}),
        (4, {"numa_node": "1"}, {"affinity.node"}),
    ],
)
def test_the_gpus_path(tmp_path, depth, files, expected):
    add_pci(tmp_path, ["00:09.0"], config=configuration(128, acs=0b11101))
    for length in range(1, 5):
        add_pci(
            tmp_path,
            PATH[:length],
            **GPU if length == 4 else {},
            **files if length == depth else {},
        )
    facts = read(tmp_path)
    assert problems(facts).keys() <= expected <= findings(facts).keys()


def test_what_hmm_lacks_is_named(tmp_path):
    add_pci(tmp_path, PATH[:1], **GPU)
    files = {
        "proc/sys/kernel/osrelease": "6.2.10-arch1\n",
        "proc/config.gz": gzip.compress(b"CONFIG_HMM_MIRROR=y\n# CONFIG_DEVICE_PRIVATE no\n"),
        "proc/driver/nvidia/version": "NVRM version: NVIDIA UNIX x86_64 Kernel Module 550.54.15 x",
        "sys/module/nvidia_uvm/parameters/uvm_disable_hmm": "Y\n",
    }
    message = findings(read(write(tmp_path, files)))["hmm.unavailable"].message
    for need in ("open kernel", "Linux", "CONFIG_DEVICE_PRIVATE", "uvm_disable_hmm"):
        assert need in message
    for met in ("535", "MIRROR", "nvidia-uvm"):
        assert met not in message


def test_limits_and_other_devices(tmp_path):
    add_pci(tmp_path, PATH[:1], vendor="0x1002", kind="0x030000", mem_info_vram_total=str(GIB))
    files = {
        "proc/meminfo": "MemTotal: 99999999 kB\nHugePages_Total: 512\nHugepagesize: 2048 kB\n",
        "proc/sys/vm/swappiness": "100\n",
        "proc/self/cgroup": "0::/\n",
        "sys/fs/cgroup/memory.max": f"{2 * GIB}\n",
        "sys/class/infiniband/mlx5_0/ports/1/state": "4: ACTIVE\n",
        "sys/class/kfd/kfd/topology/nodes/0/properties": "simd_count 0\ncapability 0\n",
        "sys/class/kfd/kfd/topology/nodes/1/properties": f"simd_count 4\ncapability {1 << 27}\n",
        "dev/vfio/vfio": "",
    }
    (write(tmp_path, files) / "dev/vfio/7").symlink_to("closed")
    facts = merge([read(tmp_path), Facts(memlock_bytes=65536)])
    assert problems(facts).keys() == {"swap.eager", "memlock.limited", "vfio.denied", "amd.no_kfd"}
    found = findings(facts)
    assert "mlx5_0/1 (active)" in found["rdma.ports"].message
    assert "2 GiB" in found["container.limited"].message
    assert "1 GiB is reserved" in found["huge_pages.reserved"].message
    assert "amd.xnack" in found


def test_nothing_that_was_not_read_passes(tmp_path):
    found = findings(read(tmp_path))
    assert {name for name, finding in found.items() if not finding.is_unknown} == {"vfio.unused"}
    assert "/proc/sys/vm/swappiness: No such file" in found["swap.unknown"].message


def test_a_kernel_log_that_is_closed_is_unknown(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    log = write(tmp_path, {"kmsg": "4,1,2,-;NVRM: Xid (PCI:0000:01:00): 48, x\n"}) / "kmsg"
    assert problems(read_kernel_log(Deadline(60), str(log))) == {"xid.48": "error"}
    for closed in (os.devnull, str(tmp_path / "none")):
        assert closed in findings(read_kernel_log(Deadline(60), closed))["log.unknown"].message


def test_nvmls_answers(monkeypatch):
    answers = {
        "CurrentClocksThrottleReasons": 0x48,
        "EccMode": [1, 1],
        "TotalEccErrors": pynvml.NVMLError(pynvml.NVML_ERROR_NO_PERMISSION),
        "RemappedRows": (0, 3, 0, 1),
    }
    Nvml(monkeypatch, nvml_gpu(**answers), pynvml.NVMLError(pynvml.NVML_ERROR_GPU_IS_LOST))
    monkeypatch.setenv("PATH", "")
    facts = live.read_gpus(Deadline(60))
    assert problems(facts).keys() == {"throttle.thermal", "remap.failed", "gpu.lost"}
    assert any("Insufficient Permissions" in reason for reason in facts.gpus[0].unread.values())


@pytest.mark.parametrize(
    ("answers", "expected"),
    [
        ({"RepairStatus": [0, 0], "UnrepairableMemoryFlag_v1": 0}, set()),
        ({"RepairStatus": [0, 1]}, {"remap.pending"}),
        ({"UnrepairableMemoryFlag_v1": 1}, {"remap.failed"}),
        (
            {"SramEccErrorStatus": lambda at: setattr(at[0], "bThresholdExceeded", 1)},
            {"remap.failed"},
        ),
    ],
)
def test_repairs_other_than_rows(monkeypatch, answers, expected):
    Nvml(monkeypatch, nvml_gpu(RemappedRows=(0, 0, 0, 0), **answers))
    assert problems(live.read_gpus(Deadline(60))).keys() == expected


def test_a_driver_that_hangs_is_abandoned(monkeypatch):
    (nvml := Nvml(monkeypatch, nvml_gpu())).may_start.clear()
    facts = live.read_gpus(Deadline(0.01))
    assert "gave no answer" in findings(facts)["gpu.unknown"].message
    assert not nvml.may_start.is_set()


def test_what_each_link_should_carry(monkeypatch):
    field = SimpleNamespace(nvmlReturn=0, value=SimpleNamespace(uiVal=1000))
    chip = {"C2cModeInfoV1": SimpleNamespace(isC2cEnabled=1), "FieldValues": [field]}
    card = {"MaxPcieLinkGeneration": 4, "CurrPcieLinkGeneration": 1, "CurrPcieLinkWidth": 8}
    Nvml(monkeypatch, nvml_gpu(**card), nvml_gpu(bus="09", mode=2, **chip))
    facts = live.read_gpus(Deadline(60))
    links = [pcie.link_of(gpu, facts) for gpu in (*facts.gpus, GpuFacts())]
    assert links == [
        ("PCIe generation 4 x8", pytest.approx(15.754e9, rel=1e-4)),
        ("NVLink-C2C", 1e12),
        None,
    ]


def test_cudas_gpus_are_matched_by_uuid_and_not_by_number(fake_driver, monkeypatch):
    monkeypatch.setenv("LD_LIBRARY_PATH", str(Path(fake_driver).parent))
    facts = facts_of(station())
    assert CudaProbe(Deadline(60)).add_to(facts) == [CHIP, CARD]
    assert [gpu.can_page for gpu in facts.gpus] == [True, True]


def test_bench_link_on_the_fake(fake_driver):
    environment = os.environ | {"LD_LIBRARY_PATH": str(Path(fake_driver).parent)}
    command = ["bench", "link", "--json", "--size", "2MiB", "--gpu"]
    assert json.loads(overspill(*command, CARD[:9], env=environment).stdout)["uuid"] == CARD
    for wrong in (["2"], ["0", "--size", "1"], ["0", "--size", "900TB"]):
        assert overspill(*command, *wrong, env=environment).returncode == 2


def test_this_machine_is_read_without_pytorch(tmp_path):
    environment = os.environ | {"PYTHONPATH": str(write(tmp_path, {"torch.py": "raise OSError"}))}
    _, report = doctor("--wait", 60, "--save", tmp_path / "bundle", env=environment)
    assert report["mem_total_bytes"] == os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    assert doctor("--from", tmp_path / "bundle")[1] == report


@pytest.mark.gpu
def test_a_real_gpu_reads_the_same_live_and_from_nvidia_smi(tmp_path):
    import subprocess

    import torch

    _, report = doctor("--wait", 60)
    own = f"GPU-{torch.cuda.get_device_properties(0).uuid}"
    assert next(gpu for gpu in report["gpus"] if gpu["uuid"] == own)["can_page"]
    assert own in overspill("select", "--explain", env=os.environ | {"COLUMNS": "100"}).stdout
    for flags in (["-q"], ["-q", "-x"]):
        _, saved = doctor(
            "--from", "-", input=subprocess.check_output(["nvidia-smi", *flags], text=True)
        )
        assert saved["gpus"] == [gpu | {"can_page": None} for gpu in report["gpus"]]


@pytest.mark.gpu
def test_a_real_link_carries_no_more_than_it_can():
    result = json.loads(overspill("bench", "link", "--json", "--size", "128MiB").stdout)
    for way in ("to_gpu", "to_host", "in_place"):
        assert 0 < result[f"{way}_bytes_per_second"] < result["link_bytes_per_second"]


def test_a_gpu_that_is_lost_after_its_handle_was_given(monkeypatch):
    Nvml(monkeypatch, nvml_gpu(EccMode=pynvml.NVMLError(pynvml.NVML_ERROR_GPU_IS_LOST)))
    assert problems(live.read_gpus(Deadline(60))) == {"gpu.lost": "error"}


def test_cgroups_that_are_hidden_are_not_unlimited(superchip):
    assert "container.unknown" in findings(read(write(superchip, {"proc/self/cgroup": "0::/\n"})))


def test_only_a_fatal_xid_ends_the_wait(monkeypatch):
    timeout = pynvml.NVMLError(pynvml.NVML_ERROR_TIMEOUT)
    events = iter([timeout, *(SimpleNamespace(eventData=code) for code in (31, 9999, 79))])

    def wait(*_):
        if isinstance(event := next(events), Exception):
            raise event
        return event

    for name in ("Init", "EventSetCreate", "DeviceGetHandleByUUID", "DeviceRegisterEvents"):
        monkeypatch.setattr(pynvml, f"nvml{name}", lambda *_: None)
    monkeypatch.setattr(pynvml, "nvmlEventSetWait_v2", wait)
    assert xids.wait_for_fatal(CARD) == "Xid 79, the GPU fell off the bus"


def test_mig_instances_are_found_across_gaps(monkeypatch):
    def instance(number):
        if number != 1:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_FOUND)
        return {"UUID": f"MIG{CHIP[3:]}"}

    answers = {"MigMode": [1, 1], "MaxMigDeviceCount": 3, "MigDeviceHandleByIndex": instance}
    Nvml(monkeypatch, nvml_gpu(**answers))
    assert live.read_gpus(Deadline(60)).gpus[0].mig_uuids == [f"MIG{CHIP[3:]}"]
