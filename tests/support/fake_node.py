"""A stand-in kubelet, the real plugin, and processes in place of containers.

tests/cluster has the real kubelet, and so checks the wire format that both sides share here.
"""

import contextlib
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc

from overspill.daemon.kubernetes import api
from tests.support.daemon_on_the_fake import uuid_of
from tests.support.daemons import HERE as SHARING
from tests.support.daemons import Machine, Tenant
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
        for method, answer in ((api.REGISTER, self._register), (api.LIST_PODS, self._list)):
            handler = grpc.unary_unary_rpc_method_handler(
                answer, method.request.FromString, method.response.SerializeToString
            )
            handlers = grpc.method_handlers_generic_handler(method.service, {method.name: handler})
            self._server.add_generic_rpc_handlers([handlers])
        for name in ("device-plugins", "pod-resources"):
            self._server.add_insecure_port(f"unix:{self.folder / name}/kubelet.sock")
        self._server.start()

    def stop(self):
        self._server.stop(None).wait()

    def _register(self, request, _):
        self.registrations.append(request)
        return api.REGISTER.response()

    def _list(self, *_):
        def container(held):
            theirs = {"resource": "example.com/other", "units": ["other"]}
            ours = [{"resource": RESOURCE, "units": [unit]} for unit in held]
            return {"name": "main", "holdings": [theirs, *ours]}

        return api.LIST_PODS.response(
            pods=[
                {"namespace": "team", "name": name, "containers": [container(held)]}
                for name, held in dict(self.pods).items()
            ]
        )

    @contextlib.contextmanager
    def _calling(self, method, kind):
        endpoint = self.folder / "device-plugins" / self.registrations[-1].endpoint
        options = [("grpc.use_local_subchannel_pool", 1)]
        with grpc.insecure_channel(f"unix:{endpoint}", options) as channel:
            yield getattr(channel, kind)(
                method.path, method.request.SerializeToString, method.response.FromString
            )

    def call(self, method, **fields):
        with self._calling(method, "unary_unary") as call:
            return call(method.request(**fields), timeout=30)

    def inventory(self):
        with self._calling(api.LIST_AND_WATCH, "unary_stream") as call:
            listed = next(call(api.LIST_AND_WATCH.request())).units
            return {unit.id: unit.health for unit in listed}

    def healthy(self):
        return [unit for unit, health in self.inventory().items() if health == "Healthy"]

    def allocate(self, held, pod=None):
        """Without a pod's name it is for an init container, which is never listed."""
        (supply,) = self.call(api.ALLOCATE, containers=[{"units": held}]).containers
        if pod:
            self.pods[pod] = held
        return supply


class FakeNode(Machine):
    def __init__(self, driver):
        self._root = tempfile.TemporaryDirectory()  # a socket's path must be short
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
        """It has nothing but what was supplied. Paths are rewritten, since nothing is mounted."""
        variables = variables | {
            "LD_PRELOAD": Path(mounts["/etc/ld.so.preload"]).read_text().strip()
        }
        environment = {name: on_host(value, mounts) for name, value in variables.items()} | others
        return Tenant(self.spawn([sys.executable, SHARING / "worker.py"], env=environment))

    def run(self, supply, **others):
        variables = {variable.name: variable.value for variable in supply.variables}
        return self.container(variables, {m.inside: m.on_host for m in supply.mounts}, **others)
