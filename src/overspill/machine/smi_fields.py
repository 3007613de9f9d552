"""nvidia-smi's values, which read the same in each of its formats.

Fields go by their names in `--query-gpu`. A value must match whole, with its unit, so that one
that was cut short is unknown and not wrong.
"""

import re
from collections.abc import Iterable, Mapping

from overspill._base.sizes import MIB
from overspill.machine.facts import ADDRESS, UUID, Addressing, Facts, Gpu, Slowdown, pci_address

Fields = Mapping[str, str]

_ADDRESSING: dict[str, Addressing] = {"ATS": "ats", "HMM": "hmm", "None": "none"}
_SWITCH = {
    **dict.fromkeys(("Enabled", "Yes", "Active", "1"), True),
    **dict.fromkeys(("Disabled", "No", "Not Active", "0"), False),
}
_SLOWDOWNS: dict[str, Slowdown] = {
    "sw_power_cap": "power_cap",
    "hw_slowdown": "hardware",
    "hw_thermal_slowdown": "hardware_heat",
    "hw_power_brake_slowdown": "power_brake",
    "sw_thermal_slowdown": "heat",
}
UNCORRECTED = "ecc.errors.uncorrected.volatile."
_REPAIRS = ("remapped_rows", "retired_pages", "channel_repair", "tpc_repair")
_WORN_OUT = ("remapped_rows.failure", "sram_threshold_exceeded", "unrepairable_memory")
_TROUBLE = re.compile(r"GPU is lost|GPU requires (reset|restart)|ERR!")
_NOT_AVAILABLE = ("N/A", "Not Supported")
_EXPLAINED = {
    "addressing": "addressing_mode",
    "width": "pcie.link.width.current",
    "generation": "pcie.link.gen.current",
    "uncorrected_errors": UNCORRECTED + "dram",
    "slowdowns": "clocks_event_reasons.hw_slowdown",
}


def facts_from(rows: list[dict[str, str]], driver: str | None) -> Facts:
    version = re.match(r"[0-9]{3}\.[0-9.]{2,12}", driver or "")
    return Facts(gpus=once_each(map(_gpu, rows)), driver=version[0] if version else None)


def once_each(gpus: Iterable[Gpu]) -> list[Gpu]:
    """A command may have been run more than once. Its first word stands."""
    found: dict[object, Gpu] = {}
    for position, gpu in enumerate(gpus):
        found.setdefault(
            gpu.address or gpu.uuid or (position if gpu.index is None else gpu.label), gpu
        )
    return list(found.values())


def _gpu(fields: Fields) -> Gpu:
    def text(name: str, pattern: str = r"(?!N/A|Unknown Error).{1,100}") -> str | None:
        return fields[name] if re.fullmatch(pattern, fields.get(name, "")) else None

    def number(name: str, unit: str = "") -> int | None:
        value = text(name, rf"[0-9]{{1,18}}{unit}")
        return int(value.removesuffix(unit)) if value else None

    def switch(name: str) -> bool | None:
        return _SWITCH.get(fields.get(name, ""))

    address, mebibytes = (
        text("pci.bus_id", ADDRESS + r"(?<=\.[0-7])"),
        number("memory.total", " MiB"),
    )
    pending = [switch(f"{kind}.pending") for kind in _REPAIRS]
    gpu = Gpu(
        name=text("name"),
        uuid=text("uuid", UUID.pattern),
        address=pci_address(address) if address else None,
        index=number("index"),
        architecture=text("architecture"),
        addressing=_ADDRESSING.get(fields.get("addressing_mode", "")),
        has_c2c=False if fields.get("c2c.mode") == "N/A" else switch("c2c.mode"),
        memory_bytes=mebibytes and mebibytes * MIB,
        has_mig=switch("mig.mode.current"),
        is_idle=switch("clocks_event_reasons.gpu_idle"),
        generation=number("pcie.link.gen.current"),
        max_generation=number("pcie.link.gen.max"),
        own_max_generation=number("pcie.link.gen.gpumax"),
        width=number("pcie.link.width.current", "x"),
        max_width=number("pcie.link.width.max", "x"),
        has_ecc=False if fields.get("ecc.mode.current") == "N/A" else switch("ecc.mode.current"),
        remapped_rows=number("remapped_rows.uncorrectable"),
        repair_is_pending=max((known for known in pending if known is not None), default=None),
        repair_failed=any(map(switch, _WORN_OUT)) or switch("remapped_rows.failure"),
        recovery_action=text("gpu_recovery_action", "(?i)none|.*(reset|reboot|p2p)"),
        slowdowns=_slowdowns(fields),
    )
    counts = {
        name.removeprefix(UNCORRECTED): number(name)
        for name in fields
        if name.startswith(UNCORRECTED)
    }
    total = counts.get("total") or sum(filter(None, counts.values()))
    if (
        total
        or counts.get("total") == 0
        or (counts.get("dram") == 0 and None not in counts.values())
    ):
        gpu.uncorrected_errors = total
    if gpu.repair_failed is None and switch("retired_pages.pending") is not None:
        gpu.repair_failed = False  # such a GPU remaps no rows
    if sign := _TROUBLE.search(" ".join(fields.values())):
        gpu.trouble = f"nvidia-smi shows {sign[0]!r} for its readings"
    if mebibytes or fields.get("memory.total") in _NOT_AVAILABLE:
        gpu.has_own_memory = bool(mebibytes)
    if state := text("pstate", "P[0-9]{1,2}"):
        gpu.is_idle = gpu.is_idle or int(state[1:]) > 2
    for fact, name in _EXPLAINED.items():
        if getattr(gpu, fact) is None and name in fields:
            gpu.unread[fact] = f"nvidia-smi says {fields[name][:60]!r}"
    return gpu


def _slowdowns(fields: Fields) -> list[Slowdown] | None:
    states = {
        slowdown: _SWITCH.get(fields.get(f"clocks_event_reasons.{name}", ""))
        for name, slowdown in _SLOWDOWNS.items()
    }
    active = [slowdown for slowdown, state in states.items() if state]
    return active if active or None not in (states["hardware"], states["heat"]) else None
