"""This module asks NVML about each GPU."""

import copy
import ctypes
import threading
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from overspill.machine.facts import SLOWDOWNS, UUID, Addressing, Facts, GpuFacts, merge, pci_address
from overspill.machine.live.deadline import BackgroundCommand, Deadline

_ADDRESSING: dict[int, Addressing] = {0: "none", 1: "hmm", 2: "ats"}
_ARCHITECTURES = dict(enumerate(("Kepler", "Maxwell", "Pascal", "Volta", "Turing", "Ampere"), 2))
_ARCHITECTURES |= {8: "Ada Lovelace", 9: "Hopper", 10: "Blackwell", 13: "Rubin"}
_IDLE = 0x1
_RECOVERIES = {0: "None", 1: "Reset", 2: "Reboot", 3: "Drain P2P", 4: "Drain and Reset"}
_UNCORRECTED, _VOLATILE = 1, 0
_C2C_LINKS, _C2C_LINK_MEGABYTES, _RECOVERY = 170, 172, 230
_FALSE_IF_UNSUPPORTED = ("has_c2c", "has_own_memory", "has_mig", "has_ecc")


class NvmlQuery:
    """An NvmlQuery starts at once, in threads that can be abandoned if the driver hangs."""

    def __init__(self, deadline: Deadline) -> None:
        self._deadline, self._facts = deadline, Facts()
        self._thread = _start_thread(self._read)

    def result(self) -> Facts:
        """Return a snapshot of what is known by the deadline."""
        self._thread.join(self._deadline.left)
        if self._thread.is_alive():
            self._facts.unread["gpus"] = f"NVML {self._deadline.missed}"
        return replace(self._facts, gpus=[copy.copy(gpu) for gpu in self._facts.gpus])

    def _read(self) -> None:
        try:
            import pynvml as nvml

            nvml.nvmlInit()
        except ImportError:
            self._facts.unread["gpus"] = "the package nvidia-ml-py is not installed"
            return
        except nvml.NVMLError as error:
            self._facts.unread["gpus"] = f"NVML did not start: {error}"
            return
        try:
            self._read_gpus(nvml, self._facts)
        except nvml.NVMLError as error:
            self._facts.unread["gpus"] = f"NVML failed: {error}"
        finally:
            nvml.nvmlShutdown()

    def _read_gpus(self, nvml: Any, facts: Facts) -> None:
        facts.driver = nvml.nvmlSystemGetDriverVersion()
        facts.gpus = [GpuFacts(index=index) for index in range(nvml.nvmlDeviceGetCount())]
        if not facts.gpus:
            facts.unread["gpus"] = "NVML lists none"
        threads = [_start_thread(_NvmlGpuReader(nvml, gpu).read) for gpu in facts.gpus]
        _record(
            nvml, facts, is_confidential=lambda: nvml.nvmlSystemGetConfComputeState().ccFeature != 0
        )
        for thread in threads:
            thread.join()
        if not all(gpu.addressing for gpu in facts.gpus):  # NVML has it only from CUDA 13.0.
            from overspill.machine.nvidia_smi import parse_query  # It would slow every `run`.

            query = BackgroundCommand(["nvidia-smi", "-q"], self._deadline)
            if report := parse_query(query.output()):
                facts.gpus = merge([Facts(gpus=facts.gpus), report]).gpus


def _slowdowns(mask: int) -> list[str]:
    return [slowdown for slowdown, (bit, _) in SLOWDOWNS.items() if mask & bit]


def _start_thread(target: Callable[[], None]) -> threading.Thread:
    thread = threading.Thread(target=target, daemon=True)
    thread.start()
    return thread


def _record(nvml: Any, target: Facts | GpuFacts, **queries: Callable[[], object]) -> None:
    """Set each field of `target` to its query's answer, or note why there is none."""
    for fact, query in queries.items():
        try:
            setattr(target, fact, query())
        except nvml.NVMLError as error:
            if fact in _FALSE_IF_UNSUPPORTED and error.value == nvml.NVML_ERROR_NOT_SUPPORTED:
                setattr(target, fact, False)
                continue
            target.unread = target.unread | {fact: f"NVML says {str(error)!r}"}
            is_lost = error.value in (nvml.NVML_ERROR_GPU_IS_LOST, nvml.NVML_ERROR_RESET_REQUIRED)
            if is_lost and isinstance(target, GpuFacts):
                target.trouble = target.unread[fact]
        except AttributeError:
            target.unread = target.unread | {fact: "the package nvidia-ml-py is too old to ask"}


@dataclass
class _NvmlGpuReader:
    nvml: Any
    gpu: GpuFacts
    handle: object = None

    def read(self) -> None:
        gpu, get = self.gpu, self._get
        try:
            self.handle = self.nvml.nvmlDeviceGetHandleByIndex(gpu.index)
        except self.nvml.NVMLError as error:
            gpu.unread = {"gpu": f"NVML says {str(error)!r}"}
            if error.value != self.nvml.NVML_ERROR_NO_PERMISSION:
                gpu.trouble = gpu.unread["gpu"]
            return
        _record(
            self.nvml,
            gpu,
            address=lambda: pci_address(get("PciInfo").busId),
            uuid=lambda: uuid if UUID.fullmatch(uuid := get("UUID")) else None,
            name=lambda: get("Name"),
            architecture=lambda: _ARCHITECTURES.get(get("Architecture")),
            addressing=lambda: _ADDRESSING.get(get("AddressingMode")),
            has_c2c=lambda: bool(get("C2cModeInfoV1").isC2cEnabled),
            has_own_memory=lambda: bool(get("MemoryInfo").total),
            memory_bytes=lambda: get("MemoryInfo").total or None,
            has_mig=lambda: bool(get("MigMode")[0]),
            mig_uuids=self._mig_uuids,
            generation=lambda: get("CurrPcieLinkGeneration"),
            max_generation=lambda: get("MaxPcieLinkGeneration"),
            own_max_generation=lambda: get("GpuMaxPcieLinkGeneration"),
            width=lambda: get("CurrPcieLinkWidth"),
            max_width=lambda: get("MaxPcieLinkWidth"),
            is_idle=lambda: get("PerformanceState") > 2 or bool(self._clock_reasons() & _IDLE),
            slowdowns=lambda: _slowdowns(self._clock_reasons()),
            has_ecc=lambda: bool(get("EccMode")[0]),
            uncorrected_errors=lambda: get("TotalEccErrors", _UNCORRECTED, _VOLATILE),
            repair_is_pending=self._read_repairs,
            recovery_action=self._recovery_action,
            own_node=lambda: node if (node := get("NumaNodeId")) >= 0 else None,
            c2c_bytes_per_second=lambda: self._c2c_rate() if gpu.has_c2c else None,
        )

    def _get(self, what: str, *arguments: object) -> Any:
        return getattr(self.nvml, f"nvmlDeviceGet{what}")(self.handle, *arguments)

    def _get_optional(self, what: str, *arguments: object) -> Any:
        """Return None if the GPU, the driver or the bindings do not have the answer."""
        try:
            return self._get(what, *arguments)
        except (self.nvml.NVMLError, AttributeError):
            return None

    def _field(self, number: int) -> int:
        (answer,) = self._get("FieldValues", [number])
        if answer.nvmlReturn:
            raise self.nvml.NVMLError(answer.nvmlReturn)
        return int(answer.value.uiVal)

    def _clock_reasons(self) -> int:
        reasons = self._get_optional("CurrentClocksEventReasons")  # Driver 535 brought this name.
        return int(self._get("CurrentClocksThrottleReasons") if reasons is None else reasons)

    def _read_repairs(self) -> bool:
        """Record remapped rows and failed repairs, and return whether a repair is pending."""
        if rows := self._get_optional("RemappedRows"):
            _, self.gpu.remapped_rows, pending, failed = rows
        else:  # GPUs before Ampere retire pages instead.
            pending, failed = self._get("RetiredPagesPendingStatus"), False
        failed = failed or self._get_optional("UnrepairableMemoryFlag_v1")
        if not failed and hasattr(self.nvml, "c_nvmlEccSramErrorStatus_v1_t"):
            sram = self.nvml.c_nvmlEccSramErrorStatus_v1_t()
            self._get_optional("SramEccErrorStatus", ctypes.pointer(sram))
            failed = sram.bThresholdExceeded
        self.gpu.repair_failed = bool(failed)
        return bool(pending) or any(self._get_optional("RepairStatus") or ())

    def _recovery_action(self) -> str:
        action = self._field(_RECOVERY)
        return _RECOVERIES.get(action, f"recovery action {action}")

    def _c2c_rate(self) -> int | None:
        return self._field(_C2C_LINKS) * self._field(_C2C_LINK_MEGABYTES) * 10**6 or None

    def _mig_uuids(self) -> list[str]:
        count = self._get("MaxMigDeviceCount") if self.gpu.has_mig else 0  # The indices have gaps.
        instances = (self._get_optional("MigDeviceHandleByIndex", index) for index in range(count))
        uuids = (self.nvml.nvmlDeviceGetUUID(each) for each in instances if each is not None)
        return list(filter(UUID.fullmatch, uuids))
