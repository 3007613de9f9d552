"""These are profiles of models, for the tests of the weight policies."""

import math
from dataclasses import replace

from overspill._base.sizes import MIB
from overspill.policy.weights.cost import Access, Machine, Use
from overspill.policy.weights.layout import Priority
from overspill.policy.weights.placement import plan_placement

PCIE = Machine.gpu(50e9)


def gemm(mib, **changes):
    use = Use(mib * MIB, Priority.ORDINARY, Access.GEMM, operand=mib * MIB, rows=1024)
    return replace(use, **changes)


def llama_8b():
    table = Use(1002 * MIB, Priority.ORDINARY, Access.LOOKUP, heat=0.001)
    layer = [gemm(mib) for mib in (32, 8, 8, 32, 112, 112, 112)]
    return dict(enumerate([table, *layer * 32, gemm(1002, rows=1)]))


def plan(profile, budget, machine=PCIE, host_limit=math.inf):
    return plan_placement(profile, budget, lambda: machine, host_limit)
