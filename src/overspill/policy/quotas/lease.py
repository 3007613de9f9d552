"""What a holder of fast memory says of its use, and the terms that it is answered with.

They pass between a process and its tenant's agent, and between the agent and the daemon.
`native/interposer/run.h` mirrors both. Every field is a whole number, and sizes are in bytes.
A new field goes last, since a running pod keeps its interposer when its agent is upgraded.
"""

from typing import NamedTuple

UNLIMITED = (1 << 63) - 1


class Usage(NamedTuple):
    serial: int = 0
    """Of the latest terms that it has taken in."""
    asks: int = 0
    """How often it has asked for an answer."""
    active: int = 0
    """Whether it has work at this moment, or waits to start some."""
    filling: int = 0
    """Whether it stands still until its pages are back."""
    holding: int = 0
    """The most that it may have resident before it takes in other terms."""
    resident: int = 0
    demand: int = 0
    """What it would have resident if all fitted."""
    working: int = 0
    """Of that, what it has used lately."""
    fixed: int = 0
    """Of that, what cannot spill."""
    repayable: int = 0
    """The host pages that it holds, filled or not."""
    spilled: int = 0
    pinned: int = 0
    """What counts against its host limit."""
    spillable: int = 0
    """The most that it could have spilled, by its host limit and the free RAM."""
    traffic: int = 0
    """Moved and staged so far."""
    stall_ns: int = 0
    moving_ns: int = 0


class Terms(NamedTuple):
    serial: int = 0
    answered: int = 0
    """The asks that these take into account."""
    budget: int = 0
    promised: int = 0
    """What the budget will be, once others have given back what they were told to."""
    guaranteed: int = 0
    """Only what is resident beyond this is ever given up."""
    host_limit: int = UNLIMITED
    held: int = 0
    """Whether it must start no work."""
    contested: int = 0
    """Whether memory is short, so that its working set is worth measuring."""
    pinned_by_others: int = 0
    """For a process: what its tenant's other processes have pinned."""
    pledged: int = 0
    """Its own beyond the guarantee, but lent while it waits. Memory beyond both is a loan."""
