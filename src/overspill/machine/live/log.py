"""The running kernel's log."""

import os

from overspill.machine.facts import Facts
from overspill.machine.kernel_log import parse_kernel_log
from overspill.machine.live.deadline import Command, Deadline

_LONGEST_RECORD = 8192


def read_kernel_log(deadline: Deadline, device: str = "/dev/kmsg") -> Facts:
    try:
        text = _read_records(device)
    except OSError as error:
        journal = Command(["journalctl", "--dmesg", "--quiet", "--output=cat"], deadline)
        # To a user outside its groups, the journal seems empty.
        if not (text := journal.output()) or journal.problem:
            problem = journal.problem or "shows this user nothing"
            return Facts(unread={"faults": f"{device}: {error.strerror}, and journalctl {problem}"})
    return parse_kernel_log(text) or Facts(faults=[])


def _read_records(device: str) -> str:
    descriptor = os.open(device, os.O_RDONLY | os.O_NONBLOCK)
    records = []
    try:
        while True:
            try:
                record = os.read(descriptor, _LONGEST_RECORD)
            except BrokenPipeError:  # the ring overtook us
                continue
            except BlockingIOError:
                break
            if not record:
                break
            records.append(record)
    finally:
        os.close(descriptor)
    if not records:  # some containers put /dev/null there
        raise OSError(0, "it is empty")
    return b"".join(records).decode(errors="replace")
