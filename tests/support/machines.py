"""This module makes up machines: nvidia-smi's output, a tree of /proc and /sys, and NVML."""

import json
import subprocess
import sys
import threading
from types import SimpleNamespace

import pynvml

from overspill.diagnostics.host.doctor import run_checks
from overspill.diagnostics.host.saved import parse_saved
from overspill.machine.facts import merge

GIB = 1 << 30
CARD, CHIP = (f"GPU-{d * 8}-{d * 4}-{d * 4}-{d * 4}-{d * 12}" for d in "ab")


def overspill(*arguments, **options):
    command = [sys.executable, "-m", "overspill", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, **options)


def doctor(*arguments, **options):
    done = overspill("doctor", "--json", *arguments, **options)
    assert done.returncode in (0, 1), done.stderr
    return done.returncode, json.loads(done.stdout)


def facts_of(*texts):
    data = (text if isinstance(text, bytes) else text.encode() for text in texts)
    return merge(part for each in data for part in parse_saved(each))


def findings(facts):
    return {finding.id: finding for finding in run_checks(facts)}


def problems(facts):
    return {f.id: f.severity for f in run_checks(facts) if f.severity != "info"}


def query(*gpus, driver="610.57.04"):
    return f"==============NVSMI LOG==============\n\nDriver Version   : {driver}\n" + "".join(gpus)


def section(name="NVIDIA RTX PRO 6000", uuid=CARD, bus="01", mode="HMM", **changes):
    values = {"gen": 5, "width": 16, "state": "P0", "errors": 0, "pending": "No"}
    values |= dict.fromkeys(("idle", "slow", "heat", "brake"), "Not Active") | changes
    return """GPU 00000000:{bus}:00.0
    Product Name                  : {name}
    Addressing Mode               : {mode}
    Serial Number                 : 1650123456789
    GPU UUID                      : {uuid}
    PCI
        GPU Link Info
            PCIe Generation
                Max               : 5
                Current           : {gen}
            Link Width
                Max               : 16x
                Current           : {width}x
    Performance State             : {state}
    Clocks Event Reasons
        Idle                      : {idle}
        HW Slowdown               : {slow}
            HW Power Brake Slowdown : {brake}
        SW Thermal Slowdown       : {heat}
    FB Memory Usage
        Total                     : 97887 MiB
    ECC Mode
        Current                   : Enabled
    ECC Errors
        Volatile
            DRAM Uncorrectable    : {errors}
        Aggregate
            DRAM Uncorrectable    : 7
    Remapped Rows
        Uncorrectable Error       : 0
        Pending                   : {pending}
""".format(name=name, uuid=uuid, bus=bus, mode=mode, **values)


SUPERCHIP = section("NVIDIA GB300", CHIP, "09", "ATS")


def station(driver="610.57.04"):
    """The card comes first by index, by address and by UUID."""
    return query(section(), SUPERCHIP, driver=driver)


def numactl(*sizes):
    """Node 0 has the CPUs."""
    nodes = (
        f"node {n} cpus:{'' if n else ' 0 1'}\nnode {n} size: {size} MB\nnode {n} free: 0 MB\n"
        for n, size in enumerate(sizes)
    )
    return f"available: {len(sizes)} nodes (0-{len(sizes) - 1})\n" + "".join(nodes)


def write(root, files):
    for name, content in files.items():
        (path := root / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return root


def contents(root):
    return {str(p.relative_to(root)): p.read_bytes() for p in root.rglob("*") if p.is_file()}


def configuration(payload=256, most=256, acs=None):
    space = bytearray(4096)
    space[0x34], space[0x40:0x42], space[0x60] = 0x40, b"\x01\x60", 0x10
    space[0x64], space[0x68] = most.bit_length() - 8, (payload.bit_length() - 8) << 5
    if acs is not None:
        space[0x100:0x104] = (0x140 << 20 | 0x0001).to_bytes(4, "little")
        space[0x140], space[0x146] = 0x0D, acs
    return bytes(space)


def add_pci(root, path, vendor="0x8086", kind="0x060400", **files):
    folder = root / "sys/devices/pci0000:00" / "/".join(f"0000:{address}" for address in path)
    link = {f"{which}_link_speed": "32.0 GT/s PCIe" for which in ("current", "max")}
    link |= {f"{which}_link_width": "16" for which in ("current", "max")}
    write(folder, {"vendor": vendor, "class": kind, "config": configuration()} | link | files)
    (root / "sys/bus/pci/devices").mkdir(parents=True, exist_ok=True)
    if not (entry := root / "sys/bus/pci/devices" / folder.name).exists():
        entry.symlink_to(folder)


class Nvml:
    """This test double replaces pynvml. A GPU maps each nvmlDeviceGet* suffix to its answer."""

    def __init__(self, monkeypatch, *gpus, driver="610.57.04"):
        self.may_start = threading.Event()
        self.may_start.set()
        for name in dir(pynvml):
            if name.startswith("nvmlDeviceGet"):
                monkeypatch.setattr(pynvml, name, self._getter(name.removeprefix("nvmlDeviceGet")))
        functions = {
            "nvmlInit": self.may_start.wait,
            "nvmlShutdown": lambda: None,
            "nvmlSystemGetDriverVersion": lambda: driver,
            "nvmlSystemGetConfComputeState": lambda: SimpleNamespace(ccFeature=0),
            "nvmlDeviceGetCount": lambda: len(gpus),
            "nvmlDeviceGetHandleByIndex": lambda index: self._answer(gpus[index]),
        }
        for name, function in functions.items():
            monkeypatch.setattr(pynvml, name, function)

    def _getter(self, name):
        missing = pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
        return lambda gpu, *arguments: self._answer(gpu.get(name, missing), *arguments)

    @staticmethod
    def _answer(answer, *arguments):
        if isinstance(answer, Exception):
            raise answer
        return answer(*arguments) if callable(answer) else answer


def nvml_gpu(name="NVIDIA RTX PRO 6000", uuid=CARD, bus="01", mode=1, **answers):
    address = SimpleNamespace(busId=f"00000000:{bus}:00.0")
    memory = SimpleNamespace(total=96 * GIB)
    known = {"Name": name, "UUID": uuid, "PciInfo": address, "MemoryInfo": memory}
    return known | {"AddressingMode": mode} | answers


NVML_STATION = nvml_gpu(), nvml_gpu("NVIDIA GB300", CHIP, "09", 2)
