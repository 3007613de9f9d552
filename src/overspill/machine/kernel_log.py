"""This module finds Xid events and IOMMU faults in dmesg, the journal or /dev/kmsg."""

import re
from collections import Counter
from collections.abc import Iterator

from overspill.machine.facts import ADDRESS, Facts, FaultKind, LoggedFault, pci_address

_IN_HEX = ADDRESS.replace("[0-9a-fA-F]{2}", "(?:0x)?[0-9a-fA-F]{2}")  # Linux 5.14 wrote it so.
_XID = re.compile(rf"NVRM: +Xid +\((?:PCI:)?({ADDRESS})[^)\n]{{0,40}}\): +([0-9]{{1,4}}),")
_FAILURES: dict[str, FaultKind] = {"has fallen off": "lost", "RmInitAdapter failed": "no_start"}
_FAILURE = re.compile(rf"NVRM: GPU (?:at )?({ADDRESS}):? (?:GPU )?({'|'.join(_FAILURES)})")
_NVIDIA_DEVICE = re.compile(rf"(?:NVRM: GPU at PCI:|nvidia )({ADDRESS}): ")
_INTEL = re.compile(rf"DMAR: +\[DMA [^]\n]{{1,40}}\] +Request device +\[({_IN_HEX})\]")
_AMD = re.compile(rf"AMD-Vi: +Event logged +\[IO_PAGE_FAULT(?: +device=({ADDRESS}))?")
_ARM = re.compile(r"event 0x1[0-3] received:")
_ARM_DECODED = re.compile(rf"event: F_[A-Z_]{{1,30}} client: +({ADDRESS})?")
_DRIVER_PREFIX = re.compile(rf"([\w-]{{1,32}}) +({ADDRESS}): *$")
_LOG_LINE = re.compile(
    r"\[ *[0-9]{1,10}\.[0-9]{6}\] | kernel: |NVRM: "
    r"|\[[A-Z][a-z]{2} [A-Z][a-z]{2} +[0-9]{1,2} [0-9:]{8} [0-9]{4}\] "
    r"|T[0-9:]{8},[0-9]{6}[+-][0-9:]{5} "
)
_LOG_LINE_WITHIN = 1 << 16
_DECODED_WITHIN = 600  # Newer kernels dump an event, then decode it within so many characters.


def parse_kernel_log(text: str) -> Facts | None:
    xids = Counter((pci_address(address), int(code)) for address, code in _XID.findall(text))
    faults = [LoggedFault("xid", *event, count=count) for event, count in xids.items()]
    for (address, what), count in Counter(_FAILURE.findall(text)).items():
        faults.append(LoggedFault(_FAILURES[what], pci_address(address), count=count))
    events = Counter((at and pci_address(at), driver) for at, driver in _iommu_faults(text))
    gpus = set(map(pci_address, set(_NVIDIA_DEVICE.findall(text)))) if events else set()
    for (address, driver), count in events.items():
        driver = "nvidia" if address in gpus else driver
        faults.append(LoggedFault("iommu", address, driver=driver, count=count))
    if not (faults or _LOG_LINE.search(text, 0, _LOG_LINE_WITHIN)):
        return None
    return Facts(faults=faults, processor="aarch64" if "arm-smmu" in text else None)


def _iommu_faults(text: str) -> Iterator[tuple[str | None, str | None]]:
    """Yield each fault's device and that device's driver, as far as the log names them."""
    yield from ((address.replace("0x", ""), None) for address in _INTEL.findall(text))
    yield from ((match[1], None) for match in _ARM_DECODED.finditer(text))
    for match in _AMD.finditer(text):
        # With device=, the line's prefix names the IOMMU itself, and not the device's driver.
        prefix = _DRIVER_PREFIX.search(text, max(0, match.start() - 60), match.start())
        yield (prefix[2], prefix[1]) if prefix and not match[1] else (match[1], None)
    for match in _ARM.finditer(text):
        if not _ARM_DECODED.search(text, match.end(), match.end() + _DECODED_WITHIN):
            yield None, None
