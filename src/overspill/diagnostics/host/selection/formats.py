"""A choice of GPUs, written for whatever starts the program. UUIDs need no quoting."""

import json

from overspill.machine.selection import profiles, station
from overspill.machine.selection.choice import Choice


def for_shell(choice: Choice) -> str:
    return "".join(f"export {name}={value}\n" for name, value in choice.environment.items())


def for_docker(choice: Choice) -> str:
    """Docker reads the value as CSV, so a list needs quotes that get past the shell."""
    return f"""--gpus '"device={",".join(choice.uuids)}"' {_variables(choice)}\n"""


def for_podman(choice: Choice) -> str:
    devices = " ".join(f"--device nvidia.com/gpu={uuid}" for uuid in choice.uuids)
    return f"{devices} {_variables(choice)}\n"


def _variables(choice: Choice) -> str:
    """A runtime passes devices in, but does not keep their order."""
    return " ".join(f"-e {name}={value}" for name, value in choice.environment.items())


def for_compose(choice: Choice) -> str:
    variables = "".join(f'      {name}: "{value}"\n' for name, value in choice.environment.items())
    return f"""\
services:
  app:
    environment:
{variables}    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              device_ids: {json.dumps(choice.uuids)}
              capabilities: [gpu]
"""


def for_systemd(choice: Choice) -> str:
    assignments = " ".join(f"{name}={value}" for name, value in choice.environment.items())
    return f"""\
# Save as /etc/systemd/system/overspill-select.service, then: systemctl enable overspill-select
[Unit]
Description=Order the GPUs for every service that starts later
DefaultDependencies=no
After=sysinit.target
Before=basic.target
ConditionPathExists=!/{station.ENVIRONMENT}

[Service]
Type=oneshot
RemainAfterExit=yes
ExecStart=systemctl set-environment {assignments}
ExecStop=systemctl unset-environment {" ".join(choice.environment)}

[Install]
WantedBy=basic.target
"""


def for_profile(prefers_ats: bool, program: str | None) -> str:
    """A profile names a kind of GPU, and no UUID."""
    name = "OverspillPrefersATS" if prefers_ats else "OverspillPrefersNonATS"
    value = profiles.ATS if prefers_ats else profiles.NON_ATS
    pattern = {"feature": "procname" if program else "true", "matches": program or ""}
    document = {
        "rules": [{"pattern": pattern, "profile": name}],
        "profiles": [{"name": name, "settings": [{"key": profiles.SETTING, "value": value}]}],
    }
    return json.dumps(document, indent=4) + "\n"
