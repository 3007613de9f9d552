"""This module speaks gRPC with the kubelet: it registers, serves the plugin API and lists pods."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

import grpc

from overspill._base.errors import OverspillError
from overspill.daemon.kubernetes import units
from overspill.daemon.kubernetes.api import message_types, v1beta1
from overspill.daemon.kubernetes.node import NodeAllocator

PLUGIN_SOCKET = Path("device-plugins/overspill.sock")

_SERVICE = "v1beta1.DevicePlugin"
_REGISTER = ("device-plugins/kubelet.sock", "v1beta1.Registration", "Register")
_LIST_PODS = ("pod-resources/kubelet.sock", "v1.PodResourcesLister", "List")
_OPTIONS = v1beta1.DevicePluginOptions(get_preferred_allocation_available=True)
_POLL_SECONDS, _RETRY_SECONDS, _TIMEOUT_SECONDS = 0.2, 1.0, 5.0
_CHANNEL_OPTIONS = [
    ("grpc.default_authority", "localhost"),  # The default is the path, which Go refuses.
    ("grpc.enable_http_proxy", 0),
    ("grpc.max_receive_message_length", 16 << 20),
]

_log = logging.getLogger(__name__)


class KubeletLink:
    def __init__(self, folder: Path, node: NodeAllocator) -> None:
        self._folder, self._node = folder, node
        self._watched_at = 0.0
        self._problems: dict[str, str] = {}

    async def stay_registered(self) -> None:
        """Register again if a new kubelet deletes our socket, or the kubelet stops watching."""
        path = self._folder / PLUGIN_SOCKET
        while True:
            server = grpc.aio.server(handlers=[self._handlers()])
            try:
                path.unlink(missing_ok=True)
                server.add_insecure_port(f"unix:{path}")
            except (OSError, RuntimeError):
                raise OverspillError(
                    f"Cannot listen at {path}. Run as the kubelet's user, which is usually root."
                ) from None
            await server.start()
            try:
                while path.exists() and not await self._register():
                    await asyncio.sleep(_RETRY_SECONDS)
                while path.exists() and time.monotonic() - self._watched_at < _TIMEOUT_SECONDS:
                    await asyncio.sleep(_POLL_SECONDS)
            finally:
                await server.stop(None)

    async def follow_pods(self) -> None:
        while True:
            asked_at = time.monotonic()
            if (response := await self._call(*_LIST_PODS)) is not None:
                self._node.record_containers(_containers(response), asked_at)
            await asyncio.sleep(_RETRY_SECONDS)

    async def _register(self) -> bool:
        us = {"version": "v1beta1", "endpoint": PLUGIN_SOCKET.name, "resource_name": units.RESOURCE}
        if await self._call(*_REGISTER, options=_OPTIONS, **us) is None:
            return False
        self._watched_at = time.monotonic()
        _log.info("registered %s with the kubelet", units.RESOURCE)
        return True

    async def _call(self, socket: str, service: str, method: str, **fields: object) -> Any:
        """Return the response, or None after a failure, which is logged once."""
        path, (request, response) = self._folder / socket, message_types(service, method)
        # Each call has a new channel, so that there is no backoff to wait out.
        async with grpc.aio.insecure_channel(f"unix:{path}", _CHANNEL_OPTIONS) as channel:
            codec = request.SerializeToString, response.FromString
            call = channel.unary_unary(f"/{service}/{method}", *codec)
            try:
                answer = await call(request(**fields), timeout=_TIMEOUT_SECONDS)
            except grpc.aio.AioRpcError as error:
                is_away = error.code() == grpc.StatusCode.UNAVAILABLE
                problem = "does not answer" if is_away else f"says {error.details()!r}"
                if self._problems.get(socket) != problem:
                    _log.warning("the kubelet %s at %s. Trying on.", problem, path)
                self._problems[socket] = problem
                return None
        self._problems.pop(socket, None)
        return answer

    def _handlers(self) -> grpc.GenericRpcHandler:
        once, stream = grpc.unary_unary_rpc_method_handler, grpc.unary_stream_rpc_method_handler
        methods: dict[str, tuple[Any, Any]] = {
            "GetDevicePluginOptions": (once, self._get_options),
            "ListAndWatch": (stream, self._list_and_watch),
            "GetPreferredAllocation": (once, self._get_preferred_allocation),
            "Allocate": (once, self._allocate),
        }
        handlers = {}
        for method, (kind, function) in methods.items():
            request, response = message_types(_SERVICE, method)
            handlers[method] = kind(function, request.FromString, response.SerializeToString)
        return grpc.method_handlers_generic_handler(_SERVICE, handlers)

    async def _get_options(self, *_: object) -> Any:
        return _OPTIONS

    async def _list_and_watch(self, *_: object) -> AsyncIterator[Any]:
        sent = None
        while True:
            self._watched_at = time.monotonic()
            if (health := self._node.health()) != sent:
                sent = health
                devices = [
                    v1beta1.Device(ID=unit, health="Healthy" if is_usable else "Unhealthy")
                    for unit, is_usable in health.items()
                ]
                yield v1beta1.ListAndWatchResponse(devices=devices)
            await asyncio.sleep(_POLL_SECONDS)

    async def _get_preferred_allocation(self, request: Any, _: object) -> Any:
        response = v1beta1.PreferredAllocationResponse()
        for each in request.container_requests:
            available, required = each.available_deviceIDs, each.must_include_deviceIDs
            chosen = units.prefer(available, required, each.allocation_size)
            response.container_responses.add(deviceIDs=chosen)
        return response

    async def _allocate(self, request: Any, context: Any) -> Any:
        try:
            answers = [await self._node.allocate(c.devices_ids) for c in request.container_requests]
        except (OverspillError, OSError) as error:  # `kubectl describe pod` shows the text.
            _log.warning("a container was refused: %s", error)
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, str(error))
        return v1beta1.AllocateResponse(container_responses=answers)


def _containers(response: Any) -> dict[frozenset[str], str]:
    """Return each container's name by the units that it holds."""
    names = {}
    for pod in response.pod_resources:
        for container in pod.containers:
            ours = (d.device_ids for d in container.devices if d.resource_name == units.RESOURCE)
            names[frozenset().union(*ours)] = f"{pod.namespace}/{pod.name}/{container.name}"
    return names
