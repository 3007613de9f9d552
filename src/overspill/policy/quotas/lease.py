"""This module defines the usage that a process or tenant reports, and the grant that it receives.

Both pass between a process and its tenant's agent, and between the agent and the daemon.
`native/interposer/run.h` mirrors them. Every field is a whole number, and sizes are in bytes.
A new field goes last, since a running pod keeps its interposer when its agent is upgraded.
"""

from typing import NamedTuple

UNLIMITED = (1 << 63) - 1


class QuotaUsage(NamedTuple):
    serial: int = 0  # This acknowledges the latest grant that the sender has received.
    asks: int = 0  # The sender has asked for an answer this many times.
    active: int = 0  # The sender has work at this moment, or waits to start some.
    filling: int = 0  # The sender is paused until its pages are resident again.
    holding: int = 0  # The sender may have this much resident until it receives another grant.
    resident: int = 0
    demand: int = 0  # This much would be resident if everything fitted.
    working: int = 0  # The working set is the part of the demand that was used lately.
    fixed: int = 0  # This part of the demand cannot spill.
    repayable: int = 0  # The sender holds this much in host pages, filled or not.
    spilled: int = 0
    pinned: int = 0  # This much counts against the host limit.
    spillable: int = 0  # The host limit and the free RAM allow this much to be spilled in all.
    traffic: int = 0  # This much has been moved or staged so far.
    stall_ns: int = 0
    moving_ns: int = 0


class Grant(NamedTuple):
    serial: int = 0
    answered: int = 0  # The grant takes this many asks into account.
    budget: int = 0
    promised: int = 0  # The budget will be this once others have returned what they owe.
    guaranteed: int = 0  # Only what is resident beyond this is ever evicted.
    host_limit: int = UNLIMITED
    held: int = 0  # The receiver must start no work.
    contested: int = 0  # Memory is short, so the working set is worth measuring.
    pinned_by_others: int = 0  # The other processes of the same tenant have pinned this much.
    yielded: int = 0  # This much more is its own, but is lent during others' time slices.

    @property
    def is_pending(self) -> bool:
        """Return whether the receiver waits for a later grant, to run or to get more memory."""
        return bool(self.held) or self.promised > self.budget
