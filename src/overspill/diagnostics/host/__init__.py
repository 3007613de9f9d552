"""This package implements `overspill doctor`, `configure` and `select`.

The choices of their options are defined here, so that `overspill --help` loads nothing else.
"""

from enum import StrEnum


class Purpose(StrEnum):
    KUBERNETES = "kubernetes"
    TRAINING = "training"
    OS_MANAGED = "os-managed"


class GpuKind(StrEnum):
    ATS = "ats"
    NON_ATS = "non-ats"


class SelectFormat(StrEnum):
    SHELL = "shell"
    DOCKER = "docker"
    PODMAN = "podman"
    COMPOSE = "compose"
    SYSTEMD = "systemd"
    WORKBENCH = "workbench"
    PROFILE = "profile"
