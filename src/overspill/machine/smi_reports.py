"""`nvidia-smi -q`, as text and as XML."""

import contextlib
import re
from xml.etree import ElementTree

from overspill.machine.facts import ADDRESS, Facts
from overspill.machine.smi_fields import UNCORRECTED, facts_from

_REASON = "clocks_event_reasons."
# Each field's place in the text and in the XML: a name, with its heading where that is needed.
_PLACES = {
    "name": ("Product Name", "product_name"),
    "uuid": ("GPU UUID", "gpu/uuid"),
    "architecture": ("Product Architecture", "product_architecture"),
    "addressing_mode": ("Addressing Mode", "addressing_mode"),
    "c2c.mode": ("GPU C2C Mode", "c2c_mode"),
    "mig.mode.current": ("MIG Mode/Current", "current_mig"),
    "gpu_recovery_action": ("GPU Recovery Action", "gpu_recovery_action"),
    "pstate": ("Performance State", "performance_state"),
    "memory.total": ("FB Memory Usage/Total", "fb_memory_usage/total"),
    "pcie.link.gen.current": ("PCIe Generation/Current", "current_link_gen"),
    "pcie.link.gen.max": ("PCIe Generation/Max", "max_link_gen"),
    "pcie.link.gen.gpumax": ("PCIe Generation/Device Max", "max_device_link_gen"),
    "pcie.link.width.current": ("Link Width/Current", "current_link_width"),
    "pcie.link.width.max": ("Link Width/Max", "max_link_width"),
    "ecc.mode.current": ("ECC Mode/Current", "current_ecc"),
    UNCORRECTED + "total": ("Double Bit/Total", "double_bit/total"),
    UNCORRECTED + "dram": ("Volatile/DRAM Uncorrectable", "volatile/dram_uncorrectable"),
    UNCORRECTED + "sram": ("Volatile/SRAM Uncorrectable", "volatile/sram_uncorrectable"),
    UNCORRECTED + "parity": (
        "Volatile/SRAM Uncorrectable Parity",
        "volatile/sram_uncorrectable_parity",
    ),
    UNCORRECTED + "ecc": (
        "Volatile/SRAM Uncorrectable SEC-DED",
        "volatile/sram_uncorrectable_secded",
    ),
    "retired_pages.pending": ("Pending Page Blacklist", "pending_blacklist"),
    "remapped_rows.uncorrectable": ("Remapped Rows/Uncorrectable Error", "remapped_row_unc"),
    "remapped_rows.pending": ("Remapped Rows/Pending", "remapped_row_pending"),
    "remapped_rows.failure": ("Remapping Failure Occurred", "remapped_row_failure"),
    "channel_repair.pending": ("Channel Repair Pending", "channel_repair_pending"),
    "tpc_repair.pending": ("TPC Repair Pending", "tpc_repair_pending"),
    "sram_threshold_exceeded": ("SRAM Threshold Exceeded", "sram_threshold_exceeded"),
    "unrepairable_memory": ("Unrepairable Memory", "unrepairable_memory"),
    _REASON + "gpu_idle": ("Idle", "gpu_idle"),
    _REASON + "sw_power_cap": ("SW Power Cap", "sw_power_cap"),
    _REASON + "hw_slowdown": ("HW Slowdown", "hw_slowdown"),
    _REASON + "hw_thermal_slowdown": ("HW Thermal Slowdown", "hw_thermal_slowdown"),
    _REASON + "hw_power_brake_slowdown": ("HW Power Brake Slowdown", "hw_power_brake_slowdown"),
    _REASON + "sw_thermal_slowdown": ("SW Thermal Slowdown", "sw_thermal_slowdown"),
}
_IN_TEXT = {place.lower(): name for name, (place, _) in _PLACES.items()}
_IN_XML = {place: name for name, (_, place) in _PLACES.items()}
_GPU_HEADING = re.compile(rf"GPU +({ADDRESS})")
_REASON_PREFIX = re.compile(r"clocks_(event|throttle)_reason_")
_DRIVER = [
    re.compile(rf"{name}(?<!\w{name}) *:[ \t]*(\S+)\s")
    for name in ("KMD Version", "Driver Version")
]
_LONGEST_LINE = 200


def parse_query(text: str) -> Facts | None:
    """It goes by headings, since pasting often loses the indentation."""
    if not any(mark in text for mark in ("NVSMI LOG", "Product Name", "Addressing Mode")):
        return None
    rows: list[dict[str, str]] = []
    heading, in_mig_device = "", False
    for line in text.split("\n"):
        line = " ".join(line[:_LONGEST_LINE].split())
        key, colon, value = (part.strip() for part in line.partition(":"))
        key = key.lower()
        if gpu := _GPU_HEADING.fullmatch(line):
            rows.append({"pci.bus_id": gpu[1]})
            in_mig_device = False
        elif not colon:
            heading = key or heading
            in_mig_device |= key == "mig device"
        elif in_mig_device:  # it has memory and errors of its own
            in_mig_device = key != "accounting mode"
        elif name := _IN_TEXT.get(f"{heading}/{key}") or _IN_TEXT.get(key):
            _place_in_text(rows, name, value)
    # A system's own "Product Name", from dmidecode, is no GPU.
    rows = [row for row in rows if row.keys() != {"name"}]
    driver = next((found[1] for pattern in _DRIVER if (found := pattern.search(text))), None)
    return facts_from(rows, driver) if rows or driver else None


def _place_in_text(rows: list[dict[str, str]], name: str, value: str) -> None:
    """Output that went through grep has lost its GPU headings."""
    is_another = not rows or (name in rows[-1] and "pci.bus_id" not in rows[-1])
    if name in ("name", "addressing_mode") and is_another:
        rows.append({})
    if rows:
        rows[-1].setdefault(name, value)


def parse_xml(text: str) -> Facts | None:
    starts = [at for mark in ("<nvidia_smi_log>", "<gpu id=") if (at := text.find(mark)) >= 0]
    if not starts:
        return None
    # Starting after the document type leaves no entity to expand.
    parser: ElementTree.XMLPullParser[ElementTree.Element]
    parser = ElementTree.XMLPullParser(("start", "end"))
    parser.feed("<paste>" + text[min(starts) :])
    rows: list[dict[str, str]] = []
    driver = None
    path: list[str] = []
    with contextlib.suppress(ElementTree.ParseError):  # what came before the damage stands
        for event, *_, element in parser.read_events():  # type: ignore[misc]
            assert isinstance(element, ElementTree.Element)
            if event == "start":
                path.append(element.tag)
                if element.tag == "gpu":
                    rows.append({"pci.bus_id": element.get("id", "")})
                continue
            tag, value = _REASON_PREFIX.sub("", path.pop()), (element.text or "").strip()
            if tag in ("driver_version", "kmd_version"):
                driver = value if value[:1].isdigit() else driver
            elif "gpu" in path[:3] and "mig_devices" not in path[:4]:
                place = _IN_XML.get(f"{path[-1]}/{tag}") or _IN_XML.get(tag)
                if place:
                    rows[-1].setdefault(place, value)
    return facts_from(rows, driver)
