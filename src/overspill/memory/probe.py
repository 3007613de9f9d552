"""Asking CUDA itself which GPUs it sees, and whether they can page.

That happens in a process of its own, which can be given up on. It makes no context, so it takes no
GPU memory, and works beside a job in exclusive mode.
"""

import contextlib
import json
import os
import sys
from ctypes import c_void_p

from overspill._base.errors import OverspillError
from overspill.machine.facts import Addressing, Facts
from overspill.machine.live.deadline import Command, Deadline
from overspill.memory.driver import INTEGRATED, NO_DEVICE, USES_HOST_PAGE_TABLES, Driver
from overspill.memory.native import core

_PAGEABLE_ACCESS = 88


class Probe:
    def __init__(self, deadline: Deadline) -> None:
        self._command = Command([sys.executable, "-P", "-m", __name__], deadline)

    def add_to(self, facts: Facts) -> list[str] | None:
        """Return the UUIDs by CUDA ordinal, if CUDA answered. GPUs are matched by UUID alone."""
        uuids = failure = None
        for line in self._command.output().splitlines():
            with contextlib.suppress(ValueError, AttributeError):  # someone else's line
                answer = json.loads(line)
                uuids, failure = answer.get("uuids", uuids), answer.get("failure")
                if gpu := facts.gpu_with(answer.get("uuid", "")):
                    gpu.addressing = gpu.addressing or answer["addressing"]
                    gpu.has_own_memory = not answer["integrated"]
                    gpu.can_page, gpu.paging_problem = not answer["problem"], answer["problem"]
        late = self._command.problem and f"CUDA {self._command.problem}"
        hidden = "CUDA does not show it to this process" if uuids is not None else "CUDA crashed"
        facts.unread["can_page"] = failure or late or hidden
        if failure and not failure.endswith("is not installed"):
            facts.cuda_failure = failure
        return uuids


def _describe(driver: Driver, ordinal: int) -> dict[str, object]:
    def has(attribute: int) -> bool:
        return bool(
            driver.ask("cuDeviceGetAttribute", attribute, driver.ask("cuDeviceGet", ordinal))
        )

    addressing: Addressing = "none"
    if has(_PAGEABLE_ACCESS):
        addressing = "ats" if has(USES_HOST_PAGE_TABLES) else "hmm"
    problem = None
    try:
        core().ovs_load_guest_driver(os.fsencode(driver.path))
        core().ovs_open_guest(ordinal, 0, c_void_p())  # it maps one host page, and keeps nothing
    except OverspillError as error:
        problem = str(error)
    return {"addressing": addressing, "integrated": has(INTEGRATED), "problem": problem}


def _main() -> None:
    def tell(**answer: object) -> None:
        print(json.dumps(answer), flush=True)

    try:
        driver = Driver()
        tell(uuids=(uuids := driver.uuids()))
        for ordinal, uuid in enumerate(uuids):
            tell(uuid=uuid, **_describe(driver, ordinal))
    except OverspillError as error:
        tell(uuids=[]) if NO_DEVICE in str(error) else tell(failure=str(error))


if __name__ == "__main__":
    _main()
