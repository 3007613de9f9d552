"""Reading the machine that we run on. Nothing here needs root, or changes anything."""

import os
import platform
import resource
from pathlib import Path

from overspill.machine.facts import Facts
from overspill.machine.live import linux, nvml
from overspill.machine.live.deadline import Deadline
from overspill.machine.live.devices import read_devices
from overspill.machine.live.log import read_kernel_log
from overspill.machine.live.tree import Tree
from overspill.machine.merge import merge
from overspill.machine.quick_facts import ROOT, is_container


def read_machine(deadline: Deadline, root: Path = ROOT) -> Facts:
    """Under another root, only its files are read."""
    if root != ROOT:
        return _read_tree(Tree(root))
    survey = nvml.Survey(deadline)
    own = Facts(
        processor=platform.machine(),
        memlock_bytes=resource.getrlimit(resource.RLIMIT_MEMLOCK)[0],
        xnack=os.environ.get("HSA_XNACK", "")[:8],
    )
    files, log = _read_tree(Tree(root)), read_kernel_log(deadline)
    driver = survey.result()
    listed = {gpu.address for gpu in driver.gpus}
    if "gpus" not in driver.unread and None not in listed:
        if is_container(root):  # its /sys has the host's other GPUs too
            files.gpus = [gpu for gpu in files.gpus if gpu.address in listed]
        for gpu in (gpu for gpu in files.gpus if gpu.address not in listed):
            bound = (device := files.device(gpu.address)) and device.driver
            gpu.unread["gpu"] = f"NVML does not list it, and its driver is {bound or 'not loaded'}"
    return merge([driver, files, own, log])


def read_gpus(deadline: Deadline) -> Facts:
    """Only what NVML knows, which are the GPUs that this process may use."""
    return merge([nvml.Survey(deadline).result()])


def _read_tree(tree: Tree) -> Facts:
    return merge([linux.read_linux(tree), read_devices(tree), Facts(unread=tree.unread)])
