"""nvidia-smi's tables: plain, `-L` and `topo -m`, and its complaints."""

import re

from overspill.machine.facts import ADDRESS, NO_NODE, UUID, Facts, Gpu, pci_address
from overspill.machine.smi_fields import UNCORRECTED, facts_from, once_each

_LISTED = re.compile(
    rf"GPU +([0-9]{{1,4}}): +([^\n]{{1,100}}?) +\(UUID: +(?=GPU)({UUID.pattern})"
    rf"|MIG [^\n]{{1,60}}\(UUID: +(?=MIG)({UUID.pattern})"
)
_SUMMARY_ROW = re.compile(
    rf"\| +([0-9]{{1,4}}) +(\S[^|\n]{{0,40}}?) +(?:On|Off) +\| +({ADDRESS}) "
    r"(?:[^|\n]{0,20}\| +(\S+) +\|)?[^\n]{0,60}"
    r"(?:\n[^|\n]{0,16}\|([^|\n]{0,60})\|(?:[^|/\n]{0,30}/ +([0-9]+)MiB| +(Not Supported)))?"
)
_TOPOLOGY_HEADER = re.compile(r"GPU0\s[^\n]{0,2000}?CPU\s+Affinity([^\n]{0,60})")
_TOPOLOGY_ROW = re.compile(
    r"GPU([0-9]{1,4})(?:[ \t]+(?:X|SYS|NODE|PHB|PXB|PIX|NV[0-9]+|C2C|SOC))+"
    r"((?:[ \t]+(?:N/A|[0-9][0-9,-]*))*)"
)
_NO_HANDLE = re.compile(
    rf"Unable to determine the device handle for GPU ?(?:[0-9]+: )?({ADDRESS}): ([\w ]{{0,40}})"
)
_NO_DRIVER = ("Driver/library version mismatch", "couldn't communicate with the NVIDIA driver")


def parse_list(text: str) -> Facts | None:
    if "(UUID:" not in text:
        return None
    gpus: list[Gpu] = []
    for index, name, uuid, instance in _LISTED.findall(text):
        if uuid:
            gpus.append(Gpu(name, uuid, index=int(index)))
        elif gpus:
            gpus[-1].has_mig = True
            gpus[-1].mig_uuids.append(instance)
    return Facts(gpus=once_each(gpus)) if gpus else None


def parse_summary(text: str) -> Facts | None:
    if not (version := re.search(r"NVIDIA-SMI [^\n]{0,60}(?:Driver|KMD) Version: +(\S+)\s", text)):
        return None
    rows = []
    for index, name, address, errors, readings, size, none in _SUMMARY_ROW.findall(text):
        row = {"index": index, "name": name, "pci.bus_id": address}
        row |= {
            "memory.total": none or f"{size} MiB",
            UNCORRECTED + "total": errors,
        }
        rows.append(row | {"readings": f"{readings} {errors}"})
    return facts_from(rows, version[1])


def parse_topology(text: str) -> Facts | None:
    """It goes by the cells' contents, since rows and header differ in their tabs."""
    if "Affinity" not in text or not (header := _TOPOLOGY_HEADER.search(text)):
        return None
    gpus = []
    for index, rest in _TOPOLOGY_ROW.findall(text, header.end()):
        cells = rest.split()
        if len(cells) == 2 and "GPU" in header[1] and "\t\t" in rest.strip():
            cells.insert(1, "")  # the nearest node was left empty
        cpus, near, own = [*cells, "", "", ""][:3]
        gpu = Gpu(index=int(index), near_cpus=cpus if cpus[:1].isdigit() else None)
        # Some drivers list the GPU's own nodes after the nearest.
        if first := re.match("[0-9]{1,5}", near):
            gpu.near_node = int(first[0])
        if "GPU" in header[1] and (first := re.match("[0-9]{1,5}|N/A", own)):
            gpu.own_node = NO_NODE if own == "N/A" else int(first[0])
        gpus.append(gpu)
    return Facts(gpus=once_each(gpus))


def parse_failures(text: str) -> Facts | None:
    """What nvidia-smi prints when it cannot reach a GPU, or the driver."""
    gpus = [
        Gpu(address=pci_address(address), trouble=f"nvidia-smi cannot reach it ({cause.strip()})")
        for address, cause in _NO_HANDLE.findall(text)
    ]
    failure = next((cause for cause in _NO_DRIVER if cause in text), None)
    return Facts(gpus=once_each(gpus), cuda_failure=failure) if gpus or failure else None
