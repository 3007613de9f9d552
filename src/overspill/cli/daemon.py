"""This module is the command `overspill daemon`."""

import contextlib
import importlib.resources
import json
import logging
import sys
import time
from pathlib import Path
from typing import Annotated, Any

import typer

from overspill._base.errors import ArgumentError
from overspill._base.optional import require
from overspill._base.sizes import format_size
from overspill.cli.paths import Socket, expanded
from overspill.cli.terminal import say, stream

_POOL_HELP = "The most that tenants' pages take of each GPU, or of RAM if no GPU is served."
_DEVICE_HELP = "Serve only this: an index, a UUID or cpu. It can be repeated."
_METRICS_HELP = "Where Prometheus finds it, or off."
_UNIT_HELP = "Print a systemd unit for this installation, and end."
_PLUGIN_HELP = "Be a device plugin, so that pods can ask for overspill.dev/gpu-memory."
_KUBELET_HELP = "Where device-plugins and pod-resources are."
_STATE_HELP = "For what pods mount. It must outlast the daemon."
_CDI_HELP = "Set pods up through CDI specs, written here."
_FEATURE_HELP = "Node Feature Discovery's features.d."
_CONFIG = "/etc/overspill/daemon.toml"
_KUBELET_DIR, _STATE_DIR = Path("/var/lib/kubelet"), Path("/var/lib/overspill")
_PANEL = "On a Kubernetes node"
_KUBERNETES = typer.Option("--kubernetes", help=_PLUGIN_HELP, rich_help_panel=_PANEL)


class _StderrHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        with contextlib.suppress(OSError):  # Nobody may be reading any more.
            say(f"overspill: {record.getMessage()}")


def _option(metavar: str, meaning: str, default: object) -> Any:
    panel, shown = _PANEL if metavar == "DIR" else None, str(default)
    return typer.Option(metavar=metavar, help=meaning, show_default=shown, rich_help_panel=panel)


def daemon(
    socket: Socket = None,
    pool: Annotated[str | None, _option("SIZE", _POOL_HELP, "the card, or half of RAM")] = None,
    device: Annotated[list[str] | None, _option("GPU", _DEVICE_HELP, "all, and the CPU")] = None,
    policy: Annotated[str | None, _option("NAME", "lend, strict or lru.", "lend")] = None,
    config: Annotated[Path | None, _option("FILE", "Settings, in TOML.", _CONFIG)] = None,
    metrics: Annotated[str | None, _option("[HOST:]PORT", _METRICS_HELP, "127.0.0.1:9477")] = None,
    unit: Annotated[bool, typer.Option("--unit", help=_UNIT_HELP)] = False,
    kubernetes: Annotated[bool, _KUBERNETES] = False,
    kubelet_dir: Annotated[Path | None, _option("DIR", _KUBELET_HELP, _KUBELET_DIR)] = None,
    state_dir: Annotated[Path | None, _option("DIR", _STATE_HELP, _STATE_DIR)] = None,
    cdi_dir: Annotated[Path | None, _option("DIR", _CDI_HELP, "no CDI")] = None,
    feature_dir: Annotated[Path | None, _option("DIR", _FEATURE_HELP, "no labels")] = None,
) -> None:
    """Share this machine's GPUs among jobs, under quotas."""
    from overspill.daemon.config import read_config
    from overspill.daemon.devices import open_devices
    from overspill.daemon.requests import RequestHandler
    from overspill.daemon.service import DaemonService, listening_at
    from overspill.quota.client import socket_paths

    folders = (kubelet_dir, state_dir, cdi_dir, feature_dir)
    if any(folders) and not kubernetes:
        raise ArgumentError("A device plugin's folders need --kubernetes. Add it, or drop them.")
    if kubernetes:
        require("grpc", "google", "google.protobuf", extra="kubernetes")
    if unit:
        template = importlib.resources.files("overspill.daemon") / "overspill.service"
        python = json.dumps(sys.executable, ensure_ascii=False).replace("%", "%%")
        stream(template.read_text().format(python=python))
        return
    logging.getLogger("overspill.daemon").handlers = [_StderrHandler()]
    logging.getLogger("overspill.daemon.kubernetes").setLevel(logging.INFO)
    settings = read_config(config and expanded(config), pool=pool, policy=policy)
    path = socket_paths(socket)[-1]
    served, plugin = open_devices(device or [], settings), None
    with listening_at(path) as listener:
        if kubernetes:
            from overspill.daemon.kubernetes.plugin import DevicePlugin

            kubelet, state, *rest = (each and expanded(each).absolute() for each in folders)
            plugin = DevicePlugin(served, kubelet or _KUBELET_DIR, state or _STATE_DIR, *rest)
        service = DaemonService(RequestHandler(served, settings, time.monotonic()))
        pools = ", ".join(f"{format_size(each.pool.size)} of {each.label}" for each in served)
        ready = f"serving {pools} at {path}, under the policy {settings.policy}"
        if metrics is None or metrics.strip().lower() != "off":
            from overspill.daemon.metrics import serve_metrics

            ready += f"; {serve_metrics(metrics, service.status)}"
        service.run(listener, ready, plugin.run(service) if plugin else None)
