"""Talking to the kubelet: serving it, registering with each new one, and asking about its pods."""

from __future__ import annotations

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from pathlib import Path
from typing import Any

import grpc

from overspill._base.errors import OverspillError
from overspill.daemon.kubernetes import api, units
from overspill.daemon.kubernetes.node import Node

SOCKET = Path("device-plugins/overspill.sock")
REGISTRY = Path("device-plugins/kubelet.sock")
PODS = Path("pod-resources/kubelet.sock")

_OPTIONS = {"states_preferences": True}
_GLANCE, _PAUSE, _PATIENCE = 0.2, 1.0, 5.0
_LARGEST_ANSWER = 16 << 20


class Kubelet:
    def __init__(self, folder: Path, node: Node, note: Callable[[str], None]) -> None:
        self._folder, self._node, self._note = folder, node, note
        self._watched_at = 0.0
        self._told: dict[Path, str] = {}

    async def stay_registered(self) -> None:
        """A kubelet that starts deletes our socket. One that has dropped us stops watching."""
        path = self._folder / SOCKET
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
                    await asyncio.sleep(_PAUSE)
                while path.exists() and time.monotonic() - self._watched_at < _PATIENCE:
                    await asyncio.sleep(_GLANCE)
            finally:
                await server.stop(None)

    async def follow_pods(self) -> None:
        while True:
            asked_at = time.monotonic()
            if (answer := await self._call(PODS, api.LIST_PODS)) is not None:
                self._node.hear(_containers(answer), asked_at)
            await asyncio.sleep(_PAUSE)

    async def _register(self) -> bool:
        ours = {"version": api.VERSION, "endpoint": SOCKET.name, "resource": units.RESOURCE}
        if await self._call(REGISTRY, api.REGISTER, options=_OPTIONS, **ours) is None:
            return False
        self._watched_at = time.monotonic()
        self._note(f"registered {units.RESOURCE} with the kubelet")
        return True

    async def _call(self, socket: Path, method: api.Method, **fields: object) -> Any:
        """None if it failed, which is said once. A new channel has no backing off to wait out."""
        path = self._folder / socket
        options = [
            ("grpc.default_authority", "localhost"),  # else it is the path, which Go refuses
            ("grpc.enable_http_proxy", 0),
            ("grpc.max_receive_message_length", _LARGEST_ANSWER),
        ]
        async with grpc.aio.insecure_channel(f"unix:{path}", options) as channel:
            call = channel.unary_unary(
                method.path, method.request.SerializeToString, method.response.FromString
            )
            try:
                answer = await call(method.request(**fields), timeout=_PATIENCE)
            except grpc.aio.AioRpcError as error:
                is_away = error.code() == grpc.StatusCode.UNAVAILABLE
                problem = "does not answer" if is_away else f"says {error.details()!r}"
                if self._told.get(socket) != problem:
                    self._note(f"the kubelet {problem} at {path}. Trying on.")
                self._told[socket] = problem
                return None
        self._told.pop(socket, None)
        return answer

    def _handlers(self) -> grpc.GenericRpcHandler:
        once, stream = grpc.unary_unary_rpc_method_handler, grpc.unary_stream_rpc_method_handler
        methods: list[tuple[api.Method, Any, Any]] = [
            (api.GET_OPTIONS, once, self._get_options),
            (api.LIST_AND_WATCH, stream, self._list_and_watch),
            (api.PREFER, once, self._prefer),
            (api.ALLOCATE, once, self._allocate),
        ]
        handlers = {
            method.name: kind(answer, method.request.FromString, method.response.SerializeToString)
            for method, kind, answer in methods
        }
        return grpc.method_handlers_generic_handler(api.PLUGIN, handlers)

    async def _get_options(self, *_: object) -> Any:
        return api.GET_OPTIONS.response(**_OPTIONS)

    async def _list_and_watch(self, *_: object) -> AsyncIterator[Any]:
        sent = None
        while True:
            self._watched_at = time.monotonic()
            if (health := self._node.health()) != sent:
                sent = health
                yield api.LIST_AND_WATCH.response(
                    units=[
                        {"id": unit, "health": api.HEALTHY if is_usable else api.UNHEALTHY}
                        for unit, is_usable in health.items()
                    ]
                )
            await asyncio.sleep(_GLANCE)

    async def _prefer(self, request: Any, _: object) -> Any:
        chosen = (units.prefer(c.available, c.required, c.size) for c in request.containers)
        return api.PREFER.response(containers=[{"units": each} for each in chosen])

    async def _allocate(self, request: Any, context: Any) -> Any:
        """A refusal's text is what `kubectl describe pod` shows."""
        try:
            supplies = [await self._node.allocate(each.units) for each in request.containers]
        except (OverspillError, OSError) as error:
            self._note(f"a container was refused: {error}")
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, str(error))
        return api.ALLOCATE.response(
            containers=[
                {
                    "variables": [{"name": k, "value": v} for k, v in supply.variables.items()],
                    "mounts": [
                        {"inside": inside, "on_host": on_host, "read_only": True}
                        for inside, on_host in supply.mounts.items()
                    ],
                    "cdi_devices": [{"name": name} for name in supply.cdi_devices],
                }
                for supply in supplies
            ]
        )


def _containers(answer: Any) -> dict[frozenset[str], str]:
    found = {}
    for pod in answer.pods:
        for container in pod.containers:
            ours = (each.units for each in container.holdings if each.resource == units.RESOURCE)
            found[frozenset().union(*ours)] = f"{pod.namespace}/{pod.name}/{container.name}"
    return found
