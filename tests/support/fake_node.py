"""This rig has a fake kubelet, the real plugin, and processes in place of containers."""

import contextlib
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import grpc

from overspill.daemon.kubernetes.plugin import message_types
from tests.support.daemon_on_the_fake import uuid_of
from tests.support.daemons import HERE, Machine, Tenant
from tests.support.driver_api import eventually

RESOURCE = "overspill.dev/gpu-memory"
PLUGIN = [sys.executable, Path(__file__).parent / "plugin_on_the_fake.py", "daemon"]


def units(gpu, *numbers):
    return [f"{uuid_of(gpu)}_{number:04}" for number in numbers]


def on_host(text, mounts):
    for inside, outside in mounts.items():
        text = text.replace(inside, outside)
    return text


class Kubelet:
    def __init__(self, folder):
        self.folder, self.registrations, self.pods = folder, [], {}
        for name in ("device-plugins", "pod-resources"):
            (folder / name).mkdir(parents=True)
        self.start()

    def start(self):
        for socket in self.folder.glob("*/*.sock"):
            socket.unlink()
        self._server = grpc.server(ThreadPoolExecutor(2))
        for service, method, answer in (
            ("v1beta1.Registration", "Register", self._register),
            ("v1.PodResourcesLister", "List", self._list),
        ):
            request, response = message_types(service, method)
            handler = grpc.unary_unary_rpc_method_handler(
                partial(answer, response), request.FromString, response.SerializeToString
            )
            handlers = grpc.method_handlers_generic_handler(service, {method: handler})
            self._server.add_generic_rpc_handlers([handlers])
        for name in ("device-plugins", "pod-resources"):
            self._server.add_insecure_port(f"unix:{self.folder / name}/kubelet.sock")
        self._server.start()

    def stop(self):
        self._server.stop(None).wait()

    def _register(self, response, request, _):
        self.registrations.append(request)
        return response()

    def _list(self, response, *_):
        def container(held):
            theirs = {"resource_name": "example.com/other", "device_ids": ["other"]}
            ours = [{"resource_name": RESOURCE, "device_ids": [unit]} for unit in held]
            return {"name": "main", "devices": [theirs, *ours]}

        return response(
            pod_resources=[
                {"namespace": "team", "name": name, "containers": [container(held)]}
                for name, held in dict(self.pods).items()
            ]
        )

    @contextlib.contextmanager
    def _calling(self, method, kind):
        endpoint = self.folder / "device-plugins" / self.registrations[-1].endpoint
        options = [("grpc.use_local_subchannel_pool", 1)]
        with grpc.insecure_channel(f"unix:{endpoint}", options) as channel:
            request, response = message_types("v1beta1.DevicePlugin", method)
            path = f"/v1beta1.DevicePlugin/{method}"
            call = getattr(channel, kind)(path, request.SerializeToString, response.FromString)
            yield lambda **fields: call(request(**fields), timeout=30)

    def call(self, method, **fields):
        with self._calling(method, "unary_unary") as call:
            return call(**fields)

    def devices(self):
        with self._calling("ListAndWatch", "unary_stream") as call:
            return {device.ID: device.health for device in next(call()).devices}

    def healthy(self):
        return [unit for unit, health in self.devices().items() if health == "Healthy"]

    def allocate(self, held, pod=None):
        """Allocate for a pod, or without its name for an init container, which is never listed."""
        (response,) = self.call(
            "Allocate", container_requests=[{"devices_ids": held}]
        ).container_responses
        if pod:
            self.pods[pod] = held
        return response


class FakeNode(Machine):
    def __init__(self, driver):
        self._root = tempfile.TemporaryDirectory()  # A socket's path must be short.
        super().__init__(Path(self._root.name), "fake", driver)
        self.environment["FAULTS"] = str(self.folder)
        self.kubelet = Kubelet(self.folder / "kubelet")
        self.state = self.folder / "state"

    def close(self):
        super().close()
        self.kubelet.stop()
        self._root.cleanup()

    def command_for(self, *options):
        folders = ["--kubelet-dir", self.kubelet.folder, "--state-dir", self.state]
        return [*PLUGIN, "--kubernetes", "--metrics", "off", *folders, *options]

    def start(self, *options):
        before = len(self.kubelet.registrations)
        self.daemon = self.spawn(self.command_for(*options))

        def has_registered():
            assert self.daemon.poll() is None, self.daemon.stderr.read()
            return len(self.kubelet.registrations) > before

        eventually(has_registered)
        return self

    def container(self, variables, mounts, **others):
        """Start a process with only these variables. Paths are rewritten, as nothing is mounted."""
        variables = variables | {
            "LD_PRELOAD": Path(mounts["/etc/ld.so.preload"]).read_text().strip()
        }
        environment = {name: on_host(value, mounts) for name, value in variables.items()} | others
        return Tenant(self.spawn([sys.executable, HERE / "worker.py"], env=environment))

    def run(self, response, **others):
        mounts = {mount.container_path: mount.host_path for mount in response.mounts}
        return self.container(dict(response.envs), mounts, **others)
