"""This module finds where the weights would settle, by calling the runtime's own policies."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from overspill._base.sizes import GRANULE, page_size, round_up
from overspill.diagnostics.plan.job import (
    JobKind,
    ModelShape,
    PassSize,
    PlanJob,
    TokenSet,
    WeightRole,
    WeightShape,
)
from overspill.policy.platforms import Platform
from overspill.policy.weights import disk_tier, experts, layout, packing, placement
from overspill.policy.weights.cost import BlockUse, CostModel, WeightAccess, WeightPlan
from overspill.policy.weights.usage import AccessTracker, guess_use

_DISK_HEAT = {WeightRole.EMBEDDING: disk_tier.TABLE_HEAT, WeightRole.EXPERTS: disk_tier.EXPERT_HEAT}
_FIRST_GUESS = {WeightRole.EMBEDDING: WeightAccess.LOOKUP}
_TOKENS_PER_PROMPT = 32  # An encoder is read this much less often than its decoder.
_NO_DISK_TIER = disk_tier.DiskTierPlan(frozenset(), frozenset(), 0, 0)


class MemoryUse(NamedTuple):
    """A MemoryUse says where one kind of data is. `outside_bytes` are fast, beyond the budget."""

    fast_bytes: int = 0
    host_bytes: int = 0
    disk_bytes: int = 0
    outside_bytes: int = 0

    @property
    def slow_bytes(self) -> int:
        return self.host_bytes + self.disk_bytes


class PlacedWeights(NamedTuple):
    blocks: dict[int, list[WeightShape]]  # These weights have backing buffers, of their `nbytes`.
    profile: dict[int, BlockUse]
    plan: WeightPlan
    disk: disk_tier.DiskTierPlan = _NO_DISK_TIER
    packed_alone: Sequence[WeightShape] = ()
    on_disk: Sequence[WeightShape] = ()

    @property
    def spills(self) -> bool:
        return self.disk != _NO_DISK_TIER or placement.spilled_bytes(self.profile, self.plan) > 0

    @property
    def packed(self) -> list[WeightShape]:
        return [*self.packed_alone, *(w for block in self.plan.packed for w in self.blocks[block])]

    @property
    def packed_bytes(self) -> int:
        return sum(weight.nbytes for weight in self.packed)

    def parts(self, platform: Platform) -> dict[str, MemoryUse]:
        fast, slow = sum(self.plan.fast_bytes.values()), packing.host_bytes(self.profile, self.plan)
        on_disk = sum(weight.nbytes for weight in self.on_disk)
        slots = self.plan.ring_bytes + self.plan.scratch_bytes + self.disk.scratch_bytes
        weights = MemoryUse(fast, slow, on_disk) if platform.has_gpu else MemoryUse(fast, 0, slow)
        return {"weights": weights, "slots": MemoryUse(slots, self.disk.buffer_bytes)}


def cost_model_of(platform: Platform) -> CostModel:
    """Return the cost model that the runtime plans with: its constants, and the link's speed."""
    return (CostModel.gpu if platform.has_gpu else CostModel.cpu)(platform.link_bytes_per_second)


def staged_bytes(weight: WeightShape, forward: PassSize, platform: Platform) -> int:
    """Return how much of a weight the pass would stage at once, or 0 if it does not prefetch it.

    A GPU's grouped GEMM takes all of the stacked experts. A loop over experts, which is also what
    the CPU's grouped GEMM is, takes one at a time.
    """
    rows = forward.rows(weight)
    if not (rows and weight.is_gemm_operand):
        return 0
    if weight.role is not WeightRole.EXPERTS:
        return weight.nbytes
    if weight.is_stacked and platform.has_gpu:
        routed = round(rows * weight.share * weight.matrices)
        return weight.nbytes if experts.stages_whole_stack(weight.matrices, routed) else 0
    return weight.nbytes // weight.matrices if rows >= experts.PROMPT_ROWS else 0


def whole_size(shape: ModelShape) -> int:
    return sum(block.size for block in _lay_out(shape.weights))


def can_use_disk(shape: ModelShape, job: PlanJob) -> bool:
    """Return whether the disk tier applies. A weight without a backing buffer is read-only."""
    return shape.quantization is None and job.kind is not JobKind.FINE_TUNE


def fits(shape: ModelShape, job: PlanJob, platform: Platform) -> bool:
    """Return whether `place` would succeed, in less time. The budget must hold a page."""
    # Whole pages can leave at most this much of the budget unused.
    slack = GRANULE + page_size(max(weight.nbytes for weight in shape.weights) + GRANULE)
    if whole_size(shape) <= job.budget + job.host_limit - slack:
        return True
    return bool(_disk_plan(shape, job) or _in_memory(shape, job, platform))


def place(shape: ModelShape, job: PlanJob, platform: Platform) -> PlacedWeights | None:
    if job.budget < GRANULE:
        return None
    if placed := _in_memory(shape, job, platform):
        may_pack = job.pack and platform.has_gpu and job.kind is not JobKind.FINE_TUNE
        return _packed(shape, placed, job, platform) if may_pack and placed.spills else placed
    if (disk := _disk_plan(shape, job)) is None:
        return None
    held = [
        weight._replace(nbytes=weight.packed_bytes) if index in disk.packed else weight
        for index, weight in enumerate(shape.weights)
        if index not in disk.on_disk
    ]
    budget, host_limit = job.budget - disk.scratch_bytes, job.host_limit - disk.buffer_bytes
    rest = _placed(held, job._replace(budget=budget, host_limit=host_limit), platform)
    packed, on_disk = ([shape.weights[i] for i in sorted(s)] for s in (disk.packed, disk.on_disk))
    return rest._replace(disk=disk, packed_alone=packed, on_disk=on_disk)


def _lay_out(weights: Sequence[WeightShape]) -> list[layout.WeightBlock]:
    return layout.lay_out([weight.nbytes for weight in weights], [False] * len(weights))


def _in_memory(shape: ModelShape, job: PlanJob, platform: Platform) -> PlacedWeights | None:
    if shape.nbytes > job.budget + job.host_limit:
        return None
    placed = _placed(shape.weights, job, platform)
    is_within = placement.spilled_bytes(placed.profile, placed.plan) <= job.host_limit
    return placed if is_within else None


def _placed(weights: Sequence[WeightShape], job: PlanJob, platform: Platform) -> PlacedWeights:
    laid_out = _lay_out(weights)
    blocks = {n: [weights[index] for index in block.offsets] for n, block in enumerate(laid_out)}
    guess = {}
    for number, members in blocks.items():
        accesses = [(w.nbytes, _FIRST_GUESS.get(w.role, WeightAccess.UNKNOWN)) for w in members]
        guess[number] = guess_use(laid_out[number], accesses)
    profile = _usage(blocks, job, platform).profile(guess)
    for number, members in blocks.items():
        if job.kind is JobKind.GENERATE and all(w.sees is TokenSet.PROMPT for w in members):
            use = profile[number]
            profile[number] = replace(use, heat=use.heat / _TOKENS_PER_PROMPT)
    machine = cost_model_of(platform)
    plan = placement.plan_placement(profile, job.budget, lambda: machine, job.host_limit)
    return PlacedWeights(blocks, profile, plan)


def _usage(blocks: dict[int, list[WeightShape]], job: PlanJob, platform: Platform) -> AccessTracker:
    """Return the accesses that the runtime would have seen in a prompt, and then in a token."""
    usage = AccessTracker()
    prompt = PassSize(job.tokens, job.batch if job.kind is JobKind.GENERATE else job.tokens)
    for block, members in blocks.items():
        for weight in members:
            rows = prompt.tokens if weight.sees is TokenSet.PROMPT else prompt.sequences
            if weight.role in (WeightRole.EMBEDDING, WeightRole.EXPERTS):
                usage.lookup(block, int(weight.read_bytes(rows)))
                if staged := staged_bytes(weight, prompt, platform):
                    usage.gemm(block, 0, prompt.matrix_rows(weight))
                    usage.widen(block, staged)
            elif weight.is_gemm_operand:
                usage.gemm(block, weight.nbytes, rows)
                usage.gemm(block, 0, prompt.rows(weight))
    return usage


def _packed(
    shape: ModelShape, placed: PlacedWeights, job: PlanJob, platform: Platform
) -> PlacedWeights:
    """Pack what the runtime would. A model that generates text is first packed for single rows."""
    sizes = {
        block: round_up(sum(weight.packed_bytes for weight in members), GRANULE)
        for block, members in placed.blocks.items()
        if all(weight.packed_bytes and weight.is_gemm_operand for weight in members)
    }
    uses = dict(placed.profile)
    for block, (first, *_) in placed.blocks.items():
        is_light = job.kind is JobKind.GENERATE and job.batch * first.share <= experts.MOST_GATHERED
        if first.is_stacked and block in sizes and is_light:
            uses[block] = replace(uses[block], is_gathered=True)
    profiles = [uses]
    if shape.generates and job.kind is JobKind.GENERATE:
        profiles.insert(0, {b: _at_the_first_tokens(use) for b, use in uses.items()})
    now, machine = placed.plan, cost_model_of(platform)
    for profile in profiles:
        then = packing.choose(profile, sizes, placed.plan, job.budget, machine, job.host_limit)
        if (now.packed or then.packed) and packing.worth_switching(profile, now, then, machine):
            now = then
    return placed._replace(plan=now, profile=uses)


def _at_the_first_tokens(use: BlockUse) -> BlockUse:
    """The prompt, which has read every expert, is then about half of all that was seen."""
    return replace(use, fewest_rows=1, heat=max(use.heat, 0.5 * use.is_gathered))


def _disk_plan(shape: ModelShape, job: PlanJob) -> disk_tier.DiskTierPlan | None:
    if not can_use_disk(shape, job):
        return None
    items = []
    for weight in shape.weights:
        size, heat = weight.nbytes, _DISK_HEAT.get(weight.role, 1.0)
        needs_buffer = size < disk_tier.SMALLEST_ON_DISK or weight.role is WeightRole.OTHER
        packed = weight.packed_bytes if job.pack and not (needs_buffer or weight.is_stacked) else 0
        scratch = 0 if weight.role is WeightRole.EMBEDDING else size
        items.append(disk_tier.DiskCandidate(size, packed or size, heat, scratch, needs_buffer))
    return disk_tier.choose(items, job.budget, job.host_limit)
