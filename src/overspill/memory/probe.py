"""This module asks CUDA itself which GPUs it sees, and whether they can page.

It asks in a child process, which can be killed if the driver hangs. The child creates no context,
so it takes no GPU memory, and works beside a job in exclusive mode.
"""

import contextlib
import json
import os
import sys
from ctypes import c_void_p

from overspill._base.errors import OverspillError
from overspill.machine.facts import Facts
from overspill.machine.live.deadline import BackgroundCommand, Deadline
from overspill.memory.driver import INTEGRATED, NO_DEVICE, USES_HOST_PAGE_TABLES, Driver
from overspill.memory.native import core

_PAGEABLE_ACCESS = 88


class CudaProbe:
    def __init__(self, deadline: Deadline) -> None:
        self._command = BackgroundCommand([sys.executable, "-P", "-m", __name__], deadline)

    def add_to(self, facts: Facts) -> list[str] | None:
        """Return the UUIDs by CUDA ordinal, if CUDA answered. GPUs are matched by UUID alone."""
        uuids = failure = None
        for line in self._command.output().splitlines():
            with contextlib.suppress(ValueError, AttributeError):  # Another library printed it.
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
    device = driver.ask("cuDeviceGet", ordinal)
    is_pageable, uses_ats, is_integrated = (
        bool(driver.ask("cuDeviceGetAttribute", attribute, device))
        for attribute in (_PAGEABLE_ACCESS, USES_HOST_PAGE_TABLES, INTEGRATED)
    )
    addressing = ("ats" if uses_ats else "hmm") if is_pageable else "none"
    problem = None
    try:
        core().ovs_load_interposed_driver(os.fsencode(driver.path))
        core().ovs_open_interposed(ordinal, 0, c_void_p())  # It maps one host page, and frees it.
    except OverspillError as error:
        problem = str(error)
    return {"addressing": addressing, "integrated": is_integrated, "problem": problem}


def _tell(**answer: object) -> None:
    print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    try:
        driver = Driver()
        _tell(uuids=(uuids := driver.uuids()))
        for ordinal, uuid in enumerate(uuids):
            _tell(uuid=uuid, **_describe(driver, ordinal))
    except OverspillError as error:
        _tell(uuids=[]) if NO_DEVICE in str(error) else _tell(failure=str(error))
