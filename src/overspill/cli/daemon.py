"""`overspill daemon`."""

from __future__ import annotations

import contextlib
import importlib.resources
import json
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from overspill._base.errors import ArgumentError, UnsupportedError
from overspill._base.sizes import format_size
from overspill.cli.paths import Socket, expanded
from overspill.cli.terminal import say, stream

if TYPE_CHECKING:
    from overspill.daemon.devices import Device
    from overspill.daemon.kubernetes.plugin import Plugin
    from overspill.daemon.service import Service

_METRICS = "127.0.0.1:9477"
_KUBELET_DIR, _STATE_DIR = Path("/var/lib/kubelet"), Path("/var/lib/overspill")
_KUBERNETES = "On a Kubernetes node"


def _folder_option(meaning: str, default: object) -> Any:
    return typer.Option(
        metavar="DIR", help=meaning, show_default=str(default), rich_help_panel=_KUBERNETES
    )


def daemon(
    socket: Socket = None,
    pool: Annotated[
        str | None,
        typer.Option(
            metavar="SIZE",
            help="The most that tenants' pages take of each GPU, or of RAM if no GPU is served.",
            show_default="the card, or half of RAM",
        ),
    ] = None,
    device: Annotated[
        list[str] | None,
        typer.Option(
            metavar="GPU",
            help="Serve only this: an index, a UUID or cpu. It can be repeated.",
            show_default="every GPU, and the CPU",
        ),
    ] = None,
    policy: Annotated[
        str | None, typer.Option(metavar="NAME", help="lend, strict or lru.", show_default="lend")
    ] = None,
    config: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE", help="Settings, in TOML.", show_default="/etc/overspill/daemon.toml"
        ),
    ] = None,
    metrics: Annotated[
        str | None,
        typer.Option(
            metavar="[HOST:]PORT", help="Where Prometheus finds it, or off.", show_default=_METRICS
        ),
    ] = None,
    unit: Annotated[
        bool, typer.Option("--unit", help="Print a systemd unit for this installation, and end.")
    ] = False,
    kubernetes: Annotated[
        bool,
        typer.Option(
            "--kubernetes",
            help="Be a device plugin, so that pods can ask for overspill.dev/gpu-memory.",
            rich_help_panel=_KUBERNETES,
        ),
    ] = False,
    kubelet_dir: Annotated[
        Path | None, _folder_option("Where device-plugins and pod-resources are.", _KUBELET_DIR)
    ] = None,
    state_dir: Annotated[
        Path | None, _folder_option("For what pods mount. It must outlast the daemon.", _STATE_DIR)
    ] = None,
    cdi_dir: Annotated[
        Path | None, _folder_option("Supply pods through CDI specs, written here.", "no CDI")
    ] = None,
    feature_dir: Annotated[
        Path | None, _folder_option("Node Feature Discovery's features.d.", "no labels")
    ] = None,
) -> None:
    """Share this machine's GPUs among jobs, under quotas."""
    from overspill.daemon import devices
    from overspill.daemon.config import check_policy, check_size, read_config
    from overspill.daemon.requests import Desk
    from overspill.daemon.service import Service, listening_at
    from overspill.quota.client import socket_paths

    folders = (kubelet_dir, state_dir, cdi_dir, feature_dir)
    if any(folders) and not kubernetes:
        raise ArgumentError("A device plugin's folders need --kubernetes. Add it, or drop them.")
    if kubernetes:
        _require_grpc()
    if unit:
        stream(_unit())
        return
    settings = read_config(config and expanded(config))
    if pool is not None:
        settings = settings.overridden(pool=check_size(pool, "pool"))
    if policy is not None:
        settings = settings.overridden(policy=check_policy(policy))
    path = socket_paths(socket)[-1]
    gpus = [] if device == ["cpu"] else devices.find_gpus(_note)
    served = devices.open_devices(gpus, device or (), settings)
    with listening_at(path) as listener:
        plugin = _plugin(served, *folders) if kubernetes else None
        service = Service(Desk(served, settings, time.monotonic(), _note))
        pools = ", ".join(f"{format_size(d.pool.size)} of {d.hardware.label}" for d in served)
        ready = f"serving {pools} at {path}, under the policy {settings.policy}"
        if metrics is None or metrics.strip().lower() != "off":
            ready += _start_metrics(metrics, service)
        service.run(listener, lambda: _note(ready), plugin.run(service) if plugin else None)


def _require_grpc() -> None:
    try:
        for module in ("grpc", "google.protobuf"):
            importlib.import_module(module)
    except ImportError:
        raise UnsupportedError(
            "--kubernetes needs grpcio and protobuf. In Overspill's checkout, run: "
            'pip install ".[kubernetes]"'
        ) from None


def _plugin(served: list[Device], *given: Path | None) -> Plugin:
    from overspill.daemon.kubernetes.plugin import Folders, Plugin

    kubelet, state, cdi, features = (path and expanded(path).absolute() for path in given)
    folders = Folders(kubelet or _KUBELET_DIR, state or _STATE_DIR, cdi, features)
    return Plugin(served, folders, _note)


def _note(text: str) -> None:
    with contextlib.suppress(OSError):  # nobody may be reading any more
        say(f"overspill: {text}")


def _unit() -> str:
    template = importlib.resources.files("overspill.daemon") / "overspill.service"
    python = json.dumps(sys.executable, ensure_ascii=False).replace("%", "%%")
    return template.read_text().format(python=python)


def _start_metrics(address: str | None, service: Service) -> str:
    from overspill.daemon.metrics import parse_address, serve_metrics

    host, port = parse_address(_METRICS if address is None else address)
    try:
        port = serve_metrics(host, port, service.status)
    except (OSError, UnicodeError) as error:
        problem = f"{host}, port {port}: {getattr(error, 'strerror', None) or error}"
        if address is None:
            return f"; there are no metrics ({problem}), until --metrics names another port"
        raise ArgumentError(f"Cannot serve metrics at {problem}. Choose another.") from None
    return f"; metrics are at http://{f'[{host}]' if ':' in host else host}:{port}/metrics"
