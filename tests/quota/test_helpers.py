"""These tests cover a tenant's helper processes: its agent, and the one that asks NVML."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from overspill.quota.messages import ResumeRequest, SuspendRequest

NVML = {
    "lists two": "def nvmlInit(): pass",
    "fails": "def nvmlInit(): raise RuntimeError",
    "hangs": "import time\ndef nvmlInit(): time.sleep(600)",
}


@pytest.mark.parametrize("helper", ["SpawnedHelper", "ForkedHelper"])
@pytest.mark.parametrize("nvml", NVML)
def test_the_gpus_are_listed_or_not_whatever_nvml_does(tmp_path, helper, nvml):
    (tmp_path / "pynvml.py").write_text(
        f"{NVML[nvml]}\nnvmlDeviceGetCount = lambda: 2\nnvmlDeviceGetHandleByIndex = int\n"
        "nvmlDeviceGetUUID = 'GPU-{}'.format"
    )
    script = f"""
import sys
sys.path.insert(0, {str(tmp_path)!r})
from overspill.quota import helpers
helpers._NVML_TIMEOUT_SECONDS = {0.2 if nvml == "hangs" else 60}
print(helpers.gpu_uuids(helpers.{helper}), "pynvml" in sys.modules)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    listed = ["GPU-0", "GPU-1"] if nvml == "lists two" else []
    assert (done.stdout, done.stderr) == (f"{listed} False\n", "")


@pytest.mark.parametrize("helper", ["SpawnedHelper", "ForkedHelper"])
def test_a_hung_helper_ends_though_its_parent_was_killed(tmp_path, helper):
    os.mkfifo(fifo := tmp_path / "alive")
    (tmp_path / "pynvml.py").write_text(
        f"import os, time\nalive = open({str(fifo)!r}, 'w')\n"
        "os.kill(os.getppid(), 9)\ntime.sleep(60)\nalive.write('still here')\nalive.close()"
    )
    script = f"""
import socket, sys
sys.path.insert(0, {str(tmp_path)!r})
from overspill.quota import helpers
helpers._NVML_TIMEOUT_SECONDS, socket.socket.settimeout = 1, lambda *_: None
helpers.gpu_uuids(helpers.{helper})
"""
    with subprocess.Popen([sys.executable, "-c", script]) as parent:
        assert fifo.read_text() == ""
    assert parent.returncode == -signal.SIGKILL


def test_the_agent_keeps_no_file_of_the_launcher_and_outlasts_its_signals(on_cpu):
    on_cpu.start()
    job = on_cpu.tenant("job", 16, holds=8, works=True)
    pid = job.process.pid
    children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
    (agent,) = (Path("/proc", child) for child in children if os.getsid(int(child)) != pid)
    assert (agent / "comm").read_text() == "overspill-agent\n"
    kinds = {str(file.readlink()).split(":")[0] for file in (agent / "fd").iterdir()}
    assert kinds == {os.devnull, "socket", "anon_inode"}
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1):
        os.kill(int(agent.name), number)
    on_cpu.change(SuspendRequest("job"))
    on_cpu.change(ResumeRequest("job"))
    job.goes_on()
    job.end()
    assert on_cpu.tenants() == {}
