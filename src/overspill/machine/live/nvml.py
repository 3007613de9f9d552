"""Asking NVML about each GPU."""

import copy
import ctypes
import threading
from collections.abc import Callable
from typing import Any

from overspill.machine.facts import UUID, Addressing, Facts, Gpu, Slowdown, pci_address
from overspill.machine.live.deadline import Command, Deadline
from overspill.machine.merge import merge

_ADDRESSING: dict[int, Addressing] = {0: "none", 1: "hmm", 2: "ats"}
_ARCHITECTURES = dict(enumerate(("Kepler", "Maxwell", "Pascal", "Volta", "Turing", "Ampere"), 2))
_ARCHITECTURES |= {8: "Ada Lovelace", 9: "Hopper", 10: "Blackwell", 13: "Rubin"}
_IDLE = 0x1
_SLOWDOWNS: dict[int, Slowdown] = {
    0x04: "power_cap",
    0x08: "hardware",
    0x20: "heat",
    0x40: "hardware_heat",
    0x80: "power_brake",
}
_RECOVERIES = {0: "None", 1: "Reset", 2: "Reboot", 3: "Drain P2P", 4: "Drain and Reset"}
_UNCORRECTED, _VOLATILE = 1, 0
_C2C_LINKS, _C2C_LINK_MEGABYTES, _RECOVERY = 170, 172, 230


class Survey:
    """It runs from now on, in threads that can be left behind if the driver hangs."""

    def __init__(self, deadline: Deadline) -> None:
        self._deadline = deadline
        self._facts = Facts()
        self._thread = threading.Thread(target=self._read, daemon=True)
        self._thread.start()

    def result(self) -> Facts:
        self._thread.join(self._deadline.left)
        if self._thread.is_alive():
            self._facts.unread["gpus"] = f"NVML {self._deadline.missed}"
        facts = copy.copy(self._facts)
        facts.gpus = [copy.copy(gpu) for gpu in facts.gpus]
        return facts

    def _read(self) -> None:
        try:
            import pynvml as nvml
        except ImportError:
            self._facts.unread["gpus"] = "the package nvidia-ml-py is not installed"
            return
        try:
            nvml.nvmlInit()
        except nvml.NVMLError as error:
            self._facts.unread["gpus"] = f"NVML did not start: {error}"
            return
        try:
            self._read_gpus(nvml)
        except nvml.NVMLError as error:
            self._facts.unread["gpus"] = f"NVML failed: {error}"
        finally:
            nvml.nvmlShutdown()

    def _read_gpus(self, nvml: Any) -> None:
        facts = self._facts
        facts.driver = nvml.nvmlSystemGetDriverVersion()
        facts.gpus = [Gpu(index=index) for index in range(nvml.nvmlDeviceGetCount())]
        if not facts.gpus:
            facts.unread["gpus"] = "NVML lists none"
        threads = [threading.Thread(target=_Reader(nvml, g).read, daemon=True) for g in facts.gpus]
        for thread in threads:
            thread.start()
        _attempt(nvml, facts, "is_confidential", lambda: _is_confidential(nvml))
        for thread in threads:
            thread.join()
        if all(gpu.addressing for gpu in facts.gpus):  # NVML has it from CUDA 13.0
            return
        from overspill.machine.smi_reports import parse_query  # it would slow each `run`

        if report := parse_query(Command(["nvidia-smi", "-q"], self._deadline).output()):
            facts.gpus = merge([Facts(gpus=facts.gpus), report]).gpus


def _is_confidential(nvml: Any) -> bool:
    return bool(nvml.nvmlSystemGetConfComputeState().ccFeature)


def _attempt(
    nvml: Any, into: Facts | Gpu, fact: str, ask: Callable[[], object], unsupported: object = None
) -> None:
    try:
        setattr(into, fact, ask())
    except nvml.NVMLError as error:
        if unsupported is not None and error.value == nvml.NVML_ERROR_NOT_SUPPORTED:
            setattr(into, fact, unsupported)
            return
        into.unread = into.unread | {fact: f"NVML says {str(error)!r}"}
        is_gone = error.value in (nvml.NVML_ERROR_GPU_IS_LOST, nvml.NVML_ERROR_RESET_REQUIRED)
        if is_gone and isinstance(into, Gpu):
            into.trouble = into.unread[fact]
    except AttributeError:
        into.unread = into.unread | {fact: "the package nvidia-ml-py is too old to ask"}


class _Reader:
    def __init__(self, nvml: Any, gpu: Gpu) -> None:
        self._nvml, self._gpu = nvml, gpu
        self._handle = None

    def read(self) -> None:
        gpu, get = self._gpu, self._get
        try:
            self._handle = self._nvml.nvmlDeviceGetHandleByIndex(gpu.index)
        except self._nvml.NVMLError as error:
            gpu.unread = {"gpu": f"NVML says {str(error)!r}"}
            if error.value != self._nvml.NVML_ERROR_NO_PERMISSION:
                gpu.trouble = gpu.unread["gpu"]
            return

        def note(fact: str, ask: Callable[[], object], unsupported: object = None) -> None:
            _attempt(self._nvml, gpu, fact, ask, unsupported)

        note("address", lambda: pci_address(get("PciInfo").busId))
        note("uuid", lambda: uuid if UUID.fullmatch(uuid := get("UUID")) else None)
        note("name", lambda: get("Name"))
        note("architecture", lambda: _ARCHITECTURES.get(get("Architecture")))
        note("addressing", lambda: _ADDRESSING.get(get("AddressingMode")))
        note("has_c2c", lambda: bool(get("C2cModeInfoV1").isC2cEnabled), False)
        note("has_own_memory", lambda: bool(get("MemoryInfo").total), False)
        note("memory_bytes", lambda: get("MemoryInfo").total or None)
        note("has_mig", lambda: bool(get("MigMode")[0]), False)
        note("mig_uuids", self._mig_uuids)
        note("generation", lambda: get("CurrPcieLinkGeneration"))
        note("max_generation", lambda: get("MaxPcieLinkGeneration"))
        note("own_max_generation", lambda: get("GpuMaxPcieLinkGeneration"))
        note("width", lambda: get("CurrPcieLinkWidth"))
        note("max_width", lambda: get("MaxPcieLinkWidth"))
        note("is_idle", lambda: get("PerformanceState") > 2 or bool(self._reasons() & _IDLE))
        note("slowdowns", self._slowdowns)
        note("has_ecc", lambda: bool(get("EccMode")[0]), False)
        note("uncorrected_errors", lambda: get("TotalEccErrors", _UNCORRECTED, _VOLATILE))
        note("repair_is_pending", self._repairs)
        note("recovery_action", self._recovery)
        note("own_node", lambda: node if (node := get("NumaNodeId")) >= 0 else None)
        note("c2c_bytes_per_second", self._c2c_speed)

    def _get(self, what: str, *arguments: object) -> Any:
        return getattr(self._nvml, f"nvmlDeviceGet{what}")(self._handle, *arguments)

    def _field(self, number: int) -> int:
        (answer,) = self._get("FieldValues", [number])
        if answer.nvmlReturn:
            raise self._nvml.NVMLError(answer.nvmlReturn)
        return int(answer.value.uiVal)

    def _reasons(self) -> int:
        try:
            return int(self._get("CurrentClocksEventReasons"))
        except self._nvml.NVMLError:  # its name before driver 535
            return int(self._get("CurrentClocksThrottleReasons"))

    def _slowdowns(self) -> list[Slowdown]:
        reasons = self._reasons()
        return [slowdown for bit, slowdown in _SLOWDOWNS.items() if reasons & bit]

    def _repairs(self) -> bool:
        try:
            _, self._gpu.remapped_rows, pending, failed = self._get("RemappedRows")
        except self._nvml.NVMLError:  # before Ampere, pages are retired
            pending, failed = self._get("RetiredPagesPendingStatus"), False
        worn_out = (lambda: self._get("UnrepairableMemoryFlag_v1"), self._sram_is_worn_out)
        self._gpu.repair_failed = bool(failed) or any(map(self._affirms, worn_out))
        return bool(pending) or self._affirms(lambda: any(self._get("RepairStatus")))

    def _affirms(self, ask: Callable[[], object]) -> bool:
        """For what only newer GPUs, drivers and bindings know of."""
        try:
            return bool(ask())
        except (self._nvml.NVMLError, AttributeError):
            return False

    def _sram_is_worn_out(self) -> bool:
        status = self._nvml.c_nvmlEccSramErrorStatus_v1_t()
        self._get("SramEccErrorStatus", ctypes.pointer(status))
        return bool(status.bThresholdExceeded)

    def _recovery(self) -> str:
        action = self._field(_RECOVERY)
        return _RECOVERIES.get(action, f"recovery action {action}")

    def _c2c_speed(self) -> int | None:
        if not self._gpu.has_c2c:
            return None
        return self._field(_C2C_LINKS) * self._field(_C2C_LINK_MEGABYTES) * 10**6 or None

    def _mig_uuids(self) -> list[str]:
        uuids = []
        for number in range(self._get("MaxMigDeviceCount") if self._gpu.has_mig else 0):
            try:
                instance = self._get("MigDeviceHandleByIndex", number)
            except self._nvml.NVMLError:  # the numbers have gaps
                continue
            uuids.append(self._nvml.nvmlDeviceGetUUID(instance))
        return list(filter(UUID.fullmatch, uuids))
