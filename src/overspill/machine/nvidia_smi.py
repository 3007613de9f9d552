"""This module parses `nvidia-smi -q`, as text or XML, and the values that all its formats share.

A parser makes a row for each GPU, keyed by the names of `--query-gpu`. A value must match whole,
with its unit, so that a truncated one is unknown and not wrong.
"""

import contextlib
import re
from collections.abc import Iterable
from xml.etree import ElementTree

from overspill._base.sizes import MIB
from overspill.machine.facts import (
    ADDRESS,
    UUID,
    Addressing,
    Facts,
    GpuFacts,
    Slowdown,
    pci_address,
)

SmiRow = dict[str, str]

UNCORRECTED = "ecc.errors.uncorrected.volatile."
_REASON = "clocks_event_reasons."
_ADDRESSING: dict[str, Addressing] = {"ATS": "ats", "HMM": "hmm", "None": "none"}
_SWITCH = dict.fromkeys(("Enabled", "Yes", "Active", "1"), True)
_SWITCH |= dict.fromkeys(("Disabled", "No", "Not Active", "0"), False)
_SLOWDOWNS: dict[str, Slowdown] = {
    "sw_power_cap": "power_cap",
    "hw_slowdown": "hardware",
    "hw_thermal_slowdown": "hardware_heat",
    "hw_power_brake_slowdown": "power_brake",
    "sw_thermal_slowdown": "heat",
}
_REPAIRS = ("remapped_rows", "retired_pages", "channel_repair", "tpc_repair")
_WORN_OUT = ("remapped_rows.failure", "sram_threshold_exceeded", "unrepairable_memory")
_TROUBLE = re.compile(r"GPU is lost|GPU requires (reset|restart)|ERR!")
_QUOTED_IF_UNKNOWN = {
    "addressing": "addressing_mode",
    "width": "pcie.link.width.current",
    "generation": "pcie.link.gen.current",
    "uncorrected_errors": UNCORRECTED + "dram",
    "slowdowns": _REASON + "hw_slowdown",
}
# These are each field's labels in the text, in snake case, and its XML tag if that differs. A
# label is "heading/name" where the name alone is ambiguous.
_LABELS = {
    "name": ["product_name"],
    "uuid": ["gpu_uuid", "gpu/uuid"],
    "architecture": ["product_architecture"],
    "c2c.mode": ["gpu_c2c_mode", "c2c_mode"],
    "mig.mode.current": ["mig_mode/current", "current_mig"],
    "pstate": ["performance_state"],
    "memory.total": ["fb_memory_usage/total"],
    "pcie.link.gen.current": ["pcie_generation/current", "current_link_gen"],
    "pcie.link.gen.max": ["pcie_generation/max", "max_link_gen"],
    "pcie.link.gen.gpumax": ["pcie_generation/device_max", "max_device_link_gen"],
    "pcie.link.width.current": ["link_width/current", "current_link_width"],
    "pcie.link.width.max": ["link_width/max", "max_link_width"],
    "ecc.mode.current": ["ecc_mode/current", "current_ecc"],
    UNCORRECTED + "total": ["double_bit/total"],
    UNCORRECTED + "dram": ["volatile/dram_uncorrectable"],
    UNCORRECTED + "sram": ["volatile/sram_uncorrectable"],
    UNCORRECTED + "parity": ["volatile/sram_uncorrectable_parity"],
    UNCORRECTED + "ecc": ["volatile/sram_uncorrectable_secded"],
    "retired_pages.pending": ["pending_page_blacklist", "pending_blacklist"],
    "remapped_rows.uncorrectable": ["remapped_rows/uncorrectable_error", "remapped_row_unc"],
    "remapped_rows.pending": ["remapped_rows/pending", "remapped_row_pending"],
    "remapped_rows.failure": ["remapping_failure_occurred", "remapped_row_failure"],
    "channel_repair.pending": ["channel_repair_pending"],
    "tpc_repair.pending": ["tpc_repair_pending"],
    _REASON + "gpu_idle": ["idle", "gpu_idle"],
    **{_REASON + name: [name] for name in _SLOWDOWNS},
    **{name: [name] for name in ("addressing_mode", "gpu_recovery_action", *_WORN_OUT[1:])},
}
_FIELDS = {label: name for name, labels in _LABELS.items() for label in labels}
_GPU_HEADING = re.compile(rf"GPU +({ADDRESS})")
_REASON_PREFIX = re.compile(r"clocks_(event|throttle)_reason_")
_DRIVER = [rf"{name}(?<!\w{name}) *:[ \t]*(\S+)\s" for name in ("KMD Version", "Driver Version")]
_LONGEST_LINE = 200


def parse_query(text: str) -> Facts | None:
    """Parse `nvidia-smi -q` by its headings, since pasting often loses the indentation."""
    if not any(mark in text for mark in ("NVSMI LOG", "Product Name", "Addressing Mode")):
        return None
    rows: list[SmiRow] = []
    heading, in_mig_device = "", False
    for line in text.split("\n"):
        line = " ".join(line[:_LONGEST_LINE].split())
        key, colon, value = (part.strip() for part in line.partition(":"))
        key = key.lower().replace(" ", "_").replace("sec-ded", "secded")
        if gpu := _GPU_HEADING.fullmatch(line):
            rows.append({"pci.bus_id": gpu[1]})
            in_mig_device = False
        elif not colon:
            heading = key or heading
            in_mig_device |= key == "mig_device"
        elif in_mig_device:  # A MIG instance lists memory and errors of its own.
            in_mig_device = key != "accounting_mode"
        elif name := _FIELDS.get(f"{heading}/{key}") or _FIELDS.get(key):
            # Output that went through grep has lost its GPU headings.
            is_another = not rows or (name in rows[-1] and "pci.bus_id" not in rows[-1])
            if name in ("name", "addressing_mode") and is_another:
                rows.append({})
            if rows:
                rows[-1].setdefault(name, value)
    rows = [row for row in rows if row.keys() != {"name"}]  # dmidecode has a "Product Name" too.
    driver = next((found[1] for pattern in _DRIVER if (found := re.search(pattern, text))), None)
    return facts_from_rows(rows, driver) if rows or driver else None


def parse_xml(text: str) -> Facts | None:
    """Parse `nvidia-smi -q -x`, up to the first damage."""
    if not (start := re.search("<nvidia_smi_log>|<gpu id=", text)):
        return None
    parser: ElementTree.XMLPullParser[ElementTree.Element]
    parser = ElementTree.XMLPullParser(("start", "end"))
    parser.feed("<paste>" + text[start.start() :])  # Without the doctype, no entity can expand.
    rows: list[SmiRow] = []
    driver = None
    path: list[str] = []
    with contextlib.suppress(ElementTree.ParseError):
        for event, *_, element in parser.read_events():  # type: ignore[misc]
            assert isinstance(element, ElementTree.Element)
            if event == "start":
                path.append(element.tag)
                if element.tag == "gpu":
                    rows.append({"pci.bus_id": element.get("id", "")})
                continue
            tag, value = _REASON_PREFIX.sub("", path.pop()), (element.text or "").strip()
            is_of_gpu = "gpu" in path[:3] and "mig_devices" not in path[:4]
            if tag in ("driver_version", "kmd_version"):
                driver = value if value[:1].isdigit() else driver
            elif is_of_gpu and (name := _FIELDS.get(f"{path[-1]}/{tag}") or _FIELDS.get(tag)):
                rows[-1].setdefault(name, value)
    return facts_from_rows(rows, driver)


def facts_from_rows(rows: list[SmiRow], driver: str | None) -> Facts:
    version = re.match(r"[0-9]{3}\.[0-9.]{2,12}", driver or "")
    return Facts(gpus=deduplicate(map(_gpu_from, rows)), driver=version[0] if version else None)


def deduplicate(gpus: Iterable[GpuFacts]) -> list[GpuFacts]:
    """Keep the first entry for each GPU, since a paste may hold several runs of one command."""
    found: dict[object, GpuFacts] = {}
    for position, gpu in enumerate(gpus):
        identifier = gpu.address or gpu.uuid or (position if gpu.index is None else gpu.label)
        found.setdefault(identifier, gpu)
    return list(found.values())


def _gpu_from(row: SmiRow) -> GpuFacts:
    def text(name: str, pattern: str = r"(?!N/A|Unknown Error).{1,100}") -> str | None:
        return row[name] if re.fullmatch(pattern, row.get(name, "")) else None

    def number(name: str, unit: str = "") -> int | None:
        value = text(name, rf"[0-9]{{1,18}}{unit}")
        return int(value.removesuffix(unit)) if value else None

    def switch(name: str) -> bool | None:
        return _SWITCH.get(row.get(name, ""))

    address = text("pci.bus_id", ADDRESS + r"(?<=\.[0-7])")
    mebibytes = number("memory.total", " MiB")
    pending = [switch(f"{kind}.pending") for kind in _REPAIRS]
    gpu = GpuFacts(
        name=text("name"),
        uuid=text("uuid", UUID.pattern),
        address=pci_address(address) if address else None,
        index=number("index"),
        architecture=text("architecture"),
        addressing=_ADDRESSING.get(row.get("addressing_mode", "")),
        has_c2c=False if row.get("c2c.mode") == "N/A" else switch("c2c.mode"),
        memory_bytes=mebibytes and mebibytes * MIB,
        has_mig=switch("mig.mode.current"),
        is_idle=switch(_REASON + "gpu_idle"),
        generation=number("pcie.link.gen.current"),
        max_generation=number("pcie.link.gen.max"),
        own_max_generation=number("pcie.link.gen.gpumax"),
        width=number("pcie.link.width.current", "x"),
        max_width=number("pcie.link.width.max", "x"),
        has_ecc=False if row.get("ecc.mode.current") == "N/A" else switch("ecc.mode.current"),
        remapped_rows=number("remapped_rows.uncorrectable"),
        repair_is_pending=max((known for known in pending if known is not None), default=None),
        repair_failed=any(map(switch, _WORN_OUT)) or switch("remapped_rows.failure"),
        recovery_action=text("gpu_recovery_action", "(?i)none|.*(reset|reboot|p2p)"),
    )
    errors = {key.removeprefix(UNCORRECTED): number(key) for key in row if UNCORRECTED in key}
    total = errors.get("total") or sum(filter(None, errors.values()))
    all_are_known = errors.get("dram") == 0 and None not in errors.values()
    if total or errors.get("total") == 0 or all_are_known:
        gpu.uncorrected_errors = total
    states = {slowdown: switch(_REASON + name) for name, slowdown in _SLOWDOWNS.items()}
    if any(states.values()) or None not in (states["hardware"], states["heat"]):
        gpu.slowdowns = [slowdown for slowdown, is_active in states.items() if is_active]
    if gpu.repair_failed is None and switch("retired_pages.pending") is not None:
        gpu.repair_failed = False  # A GPU that retires pages remaps no rows.
    if sign := _TROUBLE.search(" ".join(row.values())):
        gpu.trouble = f"nvidia-smi shows {sign[0]!r} for its readings"
    if mebibytes or row.get("memory.total") in ("N/A", "Not Supported"):
        gpu.has_own_memory = bool(mebibytes)
    if state := text("pstate", "P[0-9]{1,2}"):
        gpu.is_idle = gpu.is_idle or int(state[1:]) > 2
    for fact, name in _QUOTED_IF_UNKNOWN.items():
        if getattr(gpu, fact) is None and name in row:
            gpu.unread[fact] = f"nvidia-smi says {row[name][:60]!r}"
    return gpu
