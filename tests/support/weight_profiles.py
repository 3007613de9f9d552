"""These are profiles of models, for the tests of the weight policies."""

import math
from dataclasses import replace

from overspill._base.sizes import MIB
from overspill.policy.weights.cost import BlockUse, CostModel, WeightAccess
from overspill.policy.weights.layout import BlockPriority
from overspill.policy.weights.placement import plan_placement

PCIE = CostModel.gpu(50e9)


def gemm(mib, **changes):
    use = BlockUse(
        mib * MIB, BlockPriority.ORDINARY, WeightAccess.GEMM, operand=mib * MIB, rows=1024
    )
    return replace(use, **changes)


def llama_8b():
    table = BlockUse(1002 * MIB, BlockPriority.ORDINARY, WeightAccess.LOOKUP, heat=0.001)
    layer = [gemm(mib) for mib in (32, 8, 8, 32, 112, 112, 112)]
    return dict(enumerate([table, *layer * 32, gemm(1002, rows=1)]))


def plan(profile, budget, machine=PCIE, host_limit=math.inf):
    return plan_placement(profile, budget, lambda: machine, host_limit)
