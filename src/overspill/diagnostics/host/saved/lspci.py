"""`lspci -vvv`, and what its shorter forms give."""

import re

from overspill.machine.facts import ADDRESS, Facts, Gpu, PciDevice, pci_address

_HEADER = re.compile(
    rf"\n[ \t]*({ADDRESS})(?<=\.[0-7]) +([\w -]{{3,50}})(?: \[\w{{4}}\])?: ([^\n]{{0,300}})"
)
_GPU_CLASSES = ("3D controller", "VGA compatible controller")
_LINK = r":[^\n]{0,40}?Speed ([0-9]{1,3}(?:\.[0-9])?)GT/s[^,\n]{0,20}, Width x([0-9]{1,2})[\s,]"


def parse_lspci(text: str) -> Facts | None:
    if not any(word in text for word in (" controller", " bridge")):
        return None
    headers = list(_HEADER.finditer(text))
    facts = Facts()
    bridge_to: dict[str, str] = {}
    for header, following in zip(headers, [*headers[1:], None], strict=False):
        block = text[header.end() : following.start() if following else None]
        device = _device(pci_address(header[1]), block)
        facts.pci.append(device)
        if bus := re.search(r"Bus: primary=\w\w, secondary=(\w\w)", block):
            bridge_to[f"{device.address.partition(':')[0]}:{bus[1]}"] = device.address
        if header[2] in _GPU_CLASSES and "NVIDIA" in header[3]:
            model = re.search(r"\[(?!10de)([^]]{1,80})\]", header[3])
            node = re.search(r"NUMA node:? ([0-9]{1,5})\s", block)
            name, near = model[1] if model else None, int(node[1]) if node else None
            facts.gpus.append(Gpu(name, address=device.address, near_node=near))
    for device in facts.pci:
        device.parent = bridge_to.get(device.address.rpartition(":")[0])
    return facts if headers else None


def _device(address: str, block: str) -> PciDevice:
    def number(pattern: str) -> int | None:
        return int(match[1]) if (match := re.search(pattern, block)) else None

    device = PciDevice(
        address,
        payload=number(r"MaxPayload ([0-9]{3,4}) bytes, MaxReadReq"),
        max_payload=number(r"DevCap:\s+MaxPayload ([0-9]{3,4}) bytes"),
    )
    if link := re.search("LnkSta" + _LINK, block):
        device.gigatransfers, device.width = float(link[1]), int(link[2])
    if link := re.search("LnkCap" + _LINK, block):
        device.max_gigatransfers, device.max_width = float(link[1]), int(link[2])
    if driver := re.search(r"Kernel driver in use: ([\w-]+)\s", block):
        device.driver = driver[1]
    if acs := re.search(r"ACSCtl:[^\n]{0,60}ReqRedir([+-]) +CmpltRedir([+-])", block):
        device.acs_redirects = "+" in acs.groups()
    elif driver and link and "Access Control Services" not in block:  # all of it is there
        device.acs_redirects = False
    return device
