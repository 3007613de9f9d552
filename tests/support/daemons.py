"""This rig runs a daemon and its tenants as real processes."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from overspill.quota.client import DaemonClient
from overspill.quota.messages import DoneReply, StatusReply, StatusRequest
from tests.support.driver_api import MIB, eventually
from tests.support.running import OVERSPILL

HERE = Path(__file__).parent


class Machine:
    def __init__(self, folder, kind, driver=None):
        self.folder, self.kind = folder, kind
        self._sockets = tempfile.TemporaryDirectory()  # A socket's path must be short.
        self.socket = Path(self._sockets.name, "daemon.sock")
        self.environment = os.environ | {
            "XDG_CACHE_HOME": str(folder),
            "OVERSPILL_SOCKET": str(self.socket),
        }
        if driver:
            self.environment["LD_LIBRARY_PATH"] = str(Path(driver).parent)
        self._processes = []

    def close(self):
        for process in self._processes:
            with contextlib.suppress(ProcessLookupError), process:
                os.killpg(process.pid, signal.SIGKILL)
        self._sockets.cleanup()

    def spawn(self, command, **options):
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        options = {"env": self.environment, "cwd": self.folder, "text": True} | pipes | options
        self._processes.append(subprocess.Popen(command, start_new_session=True, **options))
        return self._processes[-1]

    def start(self, *options, pool="64MiB", devices=None):
        on_fake = [sys.executable, HERE / "daemon_on_the_fake.py"]
        program = on_fake if self.kind == "fake" else [*OVERSPILL, "daemon"]
        devices = devices or ("cpu" if self.kind == "cpu" else "0")
        basics = ["--metrics", "off", "--device", devices, *(["--pool", pool] if pool else [])]
        self.daemon = self.spawn([*program, *basics, *options])
        self.greeting = self.daemon.stderr.readline()
        assert "serving" in self.greeting, self.greeting + self.daemon.stderr.read()
        return self

    def command(self, *words):
        process = self.spawn([*OVERSPILL, *words])
        out, err = process.communicate(timeout=60)
        return subprocess.CompletedProcess(words, process.returncode, out, err)

    def change(self, request):
        with DaemonClient(self.socket) as client:
            return client.ask(request, DoneReply).message

    def status(self):
        with DaemonClient(self.socket) as client:
            return client.ask(StatusRequest(), StatusReply).status

    def tenants(self):
        return {tenant["name"]: tenant for tenant in self.status()["tenants"]}

    def shows(self, name, **figures):
        """Wait until the status shows these figures for the tenant. Sizes are in MiB."""
        wanted = {
            key if key == "state" else f"{key}_bytes": value if key == "state" else value * MIB
            for key, value in figures.items()
        }
        try:
            eventually(lambda: wanted.items() <= self.tenants().get(name, {}).items(), seconds=30)
        except AssertionError:
            raise AssertionError(f"{name} never had {wanted}: {self.tenants()}") from None

    def tenant(self, name, quota, *options, holds=0, works=False):
        run = [*OVERSPILL, "run", "--name", name, "--quota", f"{quota}MiB", *options]
        tenant = Tenant(self.spawn([*run, "--", sys.executable, HERE / "worker.py"]))
        tenant.pid = tenant("os.getpid()")
        if holds:
            tenant(f"w.hold({holds})")
        if works:
            tenant("w.start()")
        return tenant

    def connect(self):
        connection = socket.socket(socket.AF_UNIX)
        connection.settimeout(30)
        connection.connect(bytes(self.socket))
        return connection


class Tenant:
    def __init__(self, process):
        self.process = process

    def __call__(self, expression):
        self.tell(expression)
        return self.answer()

    def tell(self, expression):
        print(expression, file=self.process.stdin, flush=True)

    def answer(self):
        line = self.process.stdout.readline()
        assert line, self.process.stderr.read()
        return json.loads(line)

    def goes_on(self):
        before = self("w.sweeps")
        eventually(lambda: self("w.sweeps") > before + 2)

    def end(self):
        assert self("w.is_whole()")
        _, errors = self.process.communicate(timeout=60)
        assert self.process.returncode == 0, errors
        return errors


@pytest.fixture
def machine_of(request, tmp_path):
    def make(kind):
        driver = request.getfixturevalue("fake_driver") if kind == "fake" else None
        machine = Machine(tmp_path, kind, driver)
        request.addfinalizer(machine.close)
        return machine

    return make


@pytest.fixture
def on_cpu(machine_of):
    return machine_of("cpu")


@pytest.fixture
def on_fake(machine_of):
    return machine_of("fake")


@pytest.fixture(params=["fake", pytest.param("gpu", marks=pytest.mark.gpu)])
def gated(request, machine_of):
    """Return a machine whose tenants run behind the interposer."""
    return machine_of(request.param)


@pytest.fixture(params=["cpu", "fake", pytest.param("gpu", marks=pytest.mark.gpu)])
def machine(request, machine_of):
    return machine_of(request.param)
