"""200 tenants start at once, for a pool that has room for 150. It needs no GPU.

Usage: python benchmarks/crowd.py
"""

import os
import subprocess
import sys
import tempfile
import time

from overspill import NoRoomError
from overspill.quota.client import DaemonClient
from overspill.quota.messages import JoinRequest

OVERSPILL = [sys.executable, "-m", "overspill"]
TENANTS = 200


def requests_alone() -> int:
    clients, admitted = [DaemonClient() for _ in range(TENANTS)], 0
    for client in clients:
        client.send(JoinRequest(quota="2MiB"))
    for client in clients:
        try:
            admitted += bool(client.receive())
        except NoRoomError:
            continue
    return admitted


def whole_processes() -> int:
    """Return how many jobs were admitted. The time includes each Python's start."""
    command = [*OVERSPILL, "run", "--quota", "2MiB", "--", "sh", "-c", "echo; exec cat"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    jobs = [subprocess.Popen(command, **pipes) for _ in range(TENANTS)]
    try:
        return sum(bool(job.stdout.readline()) for job in jobs)
    finally:
        for job in jobs:
            job.stdin.close()


def main() -> None:
    daemon = [*OVERSPILL, "daemon", "--device", "cpu", "--pool", "300MiB", "--metrics", "off"]
    for crowd in (requests_alone, whole_processes):
        with tempfile.TemporaryDirectory() as folder:
            os.environ["OVERSPILL_SOCKET"] = f"{folder}/daemon.sock"
            with subprocess.Popen(daemon, stderr=subprocess.PIPE) as process:
                process.stderr.readline()
                time.sleep(0.6)  # It first waits for an earlier daemon's tenants.
                start = time.monotonic()
                admitted, seconds = crowd(), time.monotonic() - start
                process.terminate()
        name, cores = crowd.__name__.replace("_", " "), len(os.sched_getaffinity(0))
        print(f"{name}: {admitted} admitted in {seconds:.2f} s, on {cores} cores")


if __name__ == "__main__":
    main()
