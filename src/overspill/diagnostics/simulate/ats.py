"""Memory from `malloc` on a coherent machine, where the GPU reads the host's pages in place."""

from collections import defaultdict

from overspill._base.sizes import MIB
from overspill.diagnostics.simulate.frames import Tally
from overspill.diagnostics.simulate.scenario import Scenario
from overspill.diagnostics.simulate.workload import Workload

# From the driver's uvm_gpu_access_counters.c.
_REGION_BYTES = 2 * MIB
_ACCESSES_TO_MIGRATE = 256

_ACCESS_BYTES = 128  # assumed


def under_cdmm(workload: Workload) -> Tally:
    """Nothing migrates."""
    return Tally(requests=len(workload.requests), misses=len(workload.requests))


def under_numa(workload: Workload, scenario: Scenario) -> Tally:
    """A page follows its request to the GPU once its region is hot, while there is room."""
    tally = Tally(requests=len(workload.requests))
    resident: set[int] = set()
    remote_requests: defaultdict[int, int] = defaultdict(int)
    hot = _ACCESSES_TO_MIGRATE * _ACCESS_BYTES / workload.request_bytes
    for page in workload.steps:
        if page < 0:
            resident.discard(~page)
        elif page not in resident:
            tally.misses += 1
            region = page * scenario.page_bytes // _REGION_BYTES
            remote_requests[region] += 1
            if remote_requests[region] >= hot and len(resident) < scenario.frames:
                resident.add(page)
                tally.migrations += 1
    return tally
