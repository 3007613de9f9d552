"""Looking at the CPU back end's nameless file from outside."""

import resource
import time
from contextlib import contextmanager, suppress
from pathlib import Path

from overspill.memory.spill import choose_folder


class SpillFile:
    def __init__(self, descriptor):
        self.folder, self._descriptor = choose_folder(None), descriptor

    def length(self):
        return self._descriptor.stat().st_size

    def disk_bytes(self):
        return self._descriptor.stat().st_blocks * 512


def spill_descriptors():
    found, folder = {}, choose_folder(None).resolve()
    for descriptor in Path("/proc/self/fd").iterdir():
        with suppress(OSError):
            if (target := descriptor.readlink()).parent == folder:
                found[target] = descriptor
    return found


@contextmanager
def new_spill_file():
    """Yield a function that finds the one file that has been made since."""
    before = spill_descriptors()

    def find():
        (descriptor,) = (fd for target, fd in spill_descriptors().items() if target not in before)
        return SpillFile(descriptor)

    yield find


@contextmanager
def limited(kind, limit):
    before = resource.getrlimit(kind)
    resource.setrlimit(kind, (limit, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(kind, before)


def eventually(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)
