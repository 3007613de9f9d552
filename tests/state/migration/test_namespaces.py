"""These tests run two processes in network namespaces, joined by a link of 200 Mbit/s."""

import contextlib
import json
import os
import shutil
import subprocess
import sys

import pytest

from tests.support import moving_job

ADDRESS, BYTES_PER_SECOND = "10.0.0.2:7000", 25e6


class Network:
    def __init__(self):
        self._processes = []

    def join(self):
        self.near, self.far = (self._namespace() for _ in range(2))
        self.run(self.near, f"ip link add name near type veth peer name far netns {self.far}")
        for number, (side, name) in enumerate([(self.near, "near"), (self.far, "far")], 1):
            self.run(side, f"ip address add 10.0.0.{number}/24 dev {name}")
            self.run(side, f"ip link set dev {name} up")
        self.run(self.near, "tc qdisc add dev near root tbf rate 200mbit burst 256k latency 50ms")

    def run(self, side, command):
        subprocess.run(["nsenter", "-n", "-t", str(side), *command.split()], check=True)

    def job(self, side, *arguments):
        program = [sys.executable, moving_job.__file__, *map(str, arguments)]
        return self._start(["nsenter", "-n", "-t", str(side), *program])

    def close(self):
        for process in self._processes:
            process.kill()
            process.communicate()

    def _namespace(self):
        process = self._start(["unshare", "-n", "sh", "-c", "echo; exec sleep 600"])
        if not process.stdout.readline():
            raise subprocess.CalledProcessError(1, "unshare -n")
        return process.pid

    def _start(self, command):
        environment = os.environ | {"OVERSPILL_SECRET": "a secret for this test"}
        self._processes.append(subprocess.Popen(command, stdout=subprocess.PIPE, env=environment))
        return self._processes[-1]


@pytest.fixture
def network():
    pytest.importorskip("cryptography")
    if not all(map(shutil.which, ("ip", "tc", "nsenter", "unshare"))):
        pytest.skip("needs iproute2 and util-linux")
    with contextlib.closing(Network()) as network:
        try:
            network.join()
        except subprocess.CalledProcessError as error:
            pytest.skip(f"needs the right to make network namespaces and links: {error}")
        yield network


def ending(process):
    return json.loads(process.stdout.read().splitlines()[-1])


def test_a_job_moves_over_a_slow_link_while_it_runs(network):
    there = network.job(network.far, "arrive", ADDRESS, 60)
    here = ending(network.job(network.near, "leave", ADDRESS, 60, 80, 30, 0))
    assert (here["outcome"], here["is_whole"]) == ("moved", True)
    assert here["steps"] >= 2  # One follows the greeting, and one is during the first round.
    assert ending(there) == {"outcome": "runs", "steps": here["steps"], "is_whole": True}


@pytest.mark.slow
def test_one_that_rewrites_itself_is_refused_before_it_is_sent(network):
    there = network.job(network.far, "arrive", ADDRESS, 60)
    here = ending(network.job(network.near, "leave", ADDRESS, 60, 256, 1, 1))
    assert here["outcome"].startswith("The job would have to pause")
    assert here["needed"] > 0.9 * (64 << 20) / BYTES_PER_SECOND
    assert (here["sent"] < 64 << 20, here["is_whole"]) == (True, True)
    assert "runs" not in ending(there)["outcome"]


def test_when_the_link_is_cut_the_job_stays_and_is_whole(network):
    there = network.job(network.far, "arrive", ADDRESS, 3)
    source = network.job(network.near, "leave", ADDRESS, 3, 400, 30, 0)
    assert source.stdout.readline() == b"sending\n"
    network.run(network.far, "ip link set dev far down")
    here = ending(source)
    assert (here["outcome"].endswith("The job stays here."), here["is_whole"]) == (True, True)
    assert ending(there)["outcome"].endswith("The job stays with the source.")
