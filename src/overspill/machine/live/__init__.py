"""This package reads the machine that it runs on. It needs no root, and changes nothing."""

import os
import platform
import resource
from pathlib import Path

from overspill.machine.facts import Facts, merge
from overspill.machine.live import linux
from overspill.machine.live.deadline import Deadline
from overspill.machine.live.nvml import NvmlQuery
from overspill.machine.quick_facts import ROOT, is_container


def read_machine(deadline: Deadline, root: Path = ROOT) -> Facts:
    """Return all the facts. Under another root, only the files of that tree are read."""
    if root != ROOT:
        return merge(linux.read_files(root))
    query = NvmlQuery(deadline)
    memlock, _ = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    xnack = os.environ.get("HSA_XNACK", "")[:8]
    process = Facts(processor=platform.machine(), memlock_bytes=memlock, xnack=xnack)
    files, log = merge(linux.read_files(root)), linux.read_kernel_log(deadline)
    nvml = query.result()
    listed = {gpu.address for gpu in nvml.gpus}
    if "gpus" not in nvml.unread and None not in listed:
        if is_container(root):  # A container's /sys shows the host's other GPUs too.
            files.gpus = [gpu for gpu in files.gpus if gpu.address in listed]
        for gpu in (gpu for gpu in files.gpus if gpu.address not in listed):
            bound = (device := files.device(gpu.address)) and device.driver
            gpu.unread["gpu"] = f"NVML does not list it, and its driver is {bound or 'not loaded'}"
    return merge([nvml, files, process, log])


def read_gpus(deadline: Deadline) -> Facts:
    """Return only what NVML knows, which covers the GPUs that this process may use."""
    return merge([NvmlQuery(deadline).result()])
