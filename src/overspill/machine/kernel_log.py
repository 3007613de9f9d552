"""Xid events and IOMMU faults, from dmesg, the journal or /dev/kmsg."""

import re
from collections import Counter
from collections.abc import Iterator

from overspill.machine.facts import ADDRESS, Facts, Fault, pci_address

_IN_HEX = ADDRESS.replace("[0-9a-fA-F]{2}", "(?:0x)?[0-9a-fA-F]{2}")  # as Linux 5.14 wrote it
_XID = re.compile(rf"NVRM: +Xid +\((?:PCI:)?({ADDRESS})[^)\n]{{0,40}}\): +([0-9]{{1,4}}),")
_DEAD = re.compile(
    rf"NVRM: GPU (?:at )?({ADDRESS}):? (?:GPU )?(has fallen off|RmInitAdapter failed)"
)
_OWNED = re.compile(rf"(?:NVRM: GPU at PCI:|nvidia )({ADDRESS}): ")
_INTEL = re.compile(rf"DMAR: +\[DMA [^]\n]{{1,40}}\] +Request device +\[({_IN_HEX})\]")
_AMD = re.compile(rf"AMD-Vi: +Event logged +\[IO_PAGE_FAULT(?: +device=({ADDRESS}))?")
_ARM = re.compile(r"event 0x1[0-3] received:")
_ARM_DECODED = re.compile(rf"event: F_[A-Z_]{{1,30}} client: +({ADDRESS})?")
_SPEAKER = re.compile(rf"([\w-]{{1,32}}) +({ADDRESS}): *$")
_LINE = re.compile(
    r"\[ *[0-9]{1,10}\.[0-9]{6}\] | kernel: |NVRM: "
    r"|\[[A-Z][a-z]{2} [A-Z][a-z]{2} +[0-9]{1,2} [0-9:]{8} [0-9]{4}\] "
    r"|T[0-9:]{8},[0-9]{6}[+-][0-9:]{5} "
)
_LOOK_FOR_A_LINE = 1 << 16
_DECODED_WITHIN = 600  # characters: newer kernels dump an event's words, then decode it

_Event = tuple[str | None, str | None]  # the device, and its driver


def parse_kernel_log(text: str) -> Facts | None:
    xids = Counter((pci_address(m[1]), int(m[2]), None) for m in _XID.finditer(text))
    faults = [Fault("xid", *event, count) for event, count in xids.items()]
    for (address, what), count in Counter(_DEAD.findall(text)).items():
        faults.append(
            Fault("lost" if "fallen" in what else "no_start", pci_address(address), count=count)
        )
    events = Counter(_iommu_faults(text))
    owned = set(map(pci_address, set(_OWNED.findall(text)))) if events else set()
    for (address, driver), count in events.items():
        faults.append(
            Fault("iommu", address, None, "nvidia" if address in owned else driver, count)
        )
    if not (faults or _LINE.search(text, 0, _LOOK_FOR_A_LINE)):
        return None
    return Facts(faults=faults, processor="aarch64" if "arm-smmu" in text else None)


def _iommu_faults(text: str) -> Iterator[_Event]:
    for match in _INTEL.finditer(text):
        yield pci_address(match[1].replace("0x", "")), None
    for match in _ARM_DECODED.finditer(text):
        yield match[1] and pci_address(match[1]), None
    for match in _AMD.finditer(text):
        # With device= the speaker is the IOMMU itself. Without, it is the device's driver.
        speaker = _SPEAKER.search(text, max(0, match.start() - 60), match.start())
        if match[1] or not speaker:
            yield match[1] and pci_address(match[1]), None
        else:
            yield pci_address(speaker[2]), speaker[1]
    for match in _ARM.finditer(text):
        if not _ARM_DECODED.search(text, match.end(), match.end() + _DECODED_WITHIN):
            yield None, None
