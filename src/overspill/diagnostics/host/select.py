"""This module selects GPUs for `overspill select`, and writes the selection in each format."""

import json
from dataclasses import replace
from enum import StrEnum
from pathlib import Path

from overspill._base.errors import UnsupportedError
from overspill.diagnostics.host.explain import DeviceOrder, station_environment
from overspill.machine import coherency, quick_facts
from overspill.machine.facts import Facts
from overspill.machine.quick_facts import STATION_ENVIRONMENT, STATION_SERVICE, VISIBLE
from overspill.machine.selection import profiles
from overspill.machine.selection.choice import GpuSelection, choose, is_ats

CONTAINER_NOTE = (
    "A container inherits none of this machine's choice: neither variables nor profiles. Pass it "
    "UUIDs, with --format docker, podman or compose."
)
_COMPOSE = """\
services:
  app:
    environment:
{variables}    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              device_ids: {uuids}
              capabilities: [gpu]
"""
_SYSTEMD = """\
# Save as /etc/systemd/system/overspill-select.service, then: systemctl enable overspill-select
[Unit]
Description=Order the GPUs for every service that starts later
DefaultDependencies=no
After=sysinit.target
Before=basic.target
ConditionPathExists=!/{station}

[Service]
Type=oneshot
RemainAfterExit=yes
ExecStart=systemctl set-environment {settings}
ExecStop=systemctl unset-environment {names}

[Install]
WantedBy=basic.target
"""


class SelectFormat(StrEnum):
    SHELL = "shell"
    DOCKER = "docker"
    PODMAN = "podman"
    COMPOSE = "compose"
    SYSTEMD = "systemd"
    WORKBENCH = "workbench"
    PROFILE = "profile"


def select_gpus(
    facts: Facts, root: Path, form: SelectFormat, prefers_ats: bool | None, only: bool
) -> GpuSelection:
    """Return the selection. Unless the user states a wish, a DGX Station's own order stands."""
    selection = choose(facts, prefers_ats is not False, only)
    if prefers_ats is not None and is_ats(selection.gpus[0], facts) != prefers_ats:
        lack = f"There is no {'ATS' if prefers_ats else 'non-ATS'} GPU here."
        if only:
            raise UnsupportedError(f"{lack} Leave out --only, or prefer the other kind.")
        selection.notes.append(lack)
    if quick_facts.has_station_service(root):
        if form is SelectFormat.SYSTEMD:
            raise UnsupportedError(
                f"{STATION_SERVICE} already orders this DGX Station's GPUs at boot, and a second "
                "unit would compete with it. Use --format shell, or a container's, for one job."
            )
        selection.notes.append(f"{STATION_SERVICE} still orders the GPUs for logins.")
        if prefers_ats is None and not only:
            selection = _station_selection(facts, root) or selection
    if form in (SelectFormat.SHELL, SelectFormat.SYSTEMD) and len(facts.gpus) > 1:
        selection.notes.append(CONTAINER_NOTE)
    return selection


def _station_selection(facts: Facts, root: Path) -> GpuSelection | None:
    """Return what a DGX Station's service chose, if its UUIDs can be told for certain."""
    given = station_environment(root)
    order = DeviceOrder(facts, given, root, "")
    gpus = [replace(gpu, uuid=uuid, mig_uuids=[]) for gpu, uuid in order.devices]
    if not (VISIBLE in given and order.is_certain and gpus and all(gpu.uuid for gpu in gpus)):
        return None
    is_one_kind = coherency.is_mixed(facts) and not order.warnings
    notes = [f"This is the order that {STATION_SERVICE} chose.", *order.warnings]
    return GpuSelection(gpus, is_ats(gpus[0], facts), is_one_kind, notes)


def render(selection: GpuSelection, form: SelectFormat) -> str:
    """Return the text for a shell, a container or systemd. UUIDs need no quoting."""
    uuids, environment = selection.uuids, selection.environment
    settings = [f"{name}={value}" for name, value in environment.items()]
    # A container runtime passes devices in but loses their order, so the variables go in too.
    options = " ".join(f"-e {setting}" for setting in settings)
    match form:
        case SelectFormat.DOCKER:  # Docker reads the value as CSV, so it needs inner quotes.
            return f"""--gpus '"device={",".join(uuids)}"' {options}\n"""
        case SelectFormat.PODMAN:
            return "".join(f"--device nvidia.com/gpu={uuid} " for uuid in uuids) + f"{options}\n"
        case SelectFormat.COMPOSE:
            variables = "".join(f'      {name}: "{value}"\n' for name, value in environment.items())
            return _COMPOSE.format(variables=variables, uuids=json.dumps(uuids))
        case SelectFormat.SYSTEMD:
            names, joined = " ".join(environment), " ".join(settings)
            return _SYSTEMD.format(station=STATION_ENVIRONMENT, settings=joined, names=names)
    return "".join(f"export {setting}\n" for setting in settings)


def render_profile(prefers_ats: bool, program: str | None) -> str:
    """Return an application profile. It names a kind of GPU, and no UUID."""
    name = "OverspillPrefersATS" if prefers_ats else "OverspillPrefersNonATS"
    setting = {"key": profiles.SETTING, "value": profiles.ATS if prefers_ats else profiles.NON_ATS}
    pattern = {"feature": "procname" if program else "true", "matches": program or ""}
    rule, profile = {"pattern": pattern, "profile": name}, {"name": name, "settings": [setting]}
    return json.dumps({"rules": [rule], "profiles": [profile]}, indent=4) + "\n"
