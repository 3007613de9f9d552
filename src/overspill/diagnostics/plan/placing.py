"""Where the weights would settle, decided by the calls that the runtime makes of its policies."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from overspill._base.sizes import GRANULE, page_size, round_up
from overspill.diagnostics.plan.job import Job, Part, Work
from overspill.diagnostics.plan.shape import Call, Role, Sees, Shape, Weight
from overspill.policy.platforms import Platform
from overspill.policy.weights import disk_tier, layout, packing, placement
from overspill.policy.weights.cost import Access, Machine, Plan, Profile
from overspill.policy.weights.disk_tier import Item, Shelving
from overspill.policy.weights.layout import Block
from overspill.policy.weights.usage import Usage, guess_use

_SHELF_HEAT = {Role.TABLE: disk_tier.TABLE_HEAT, Role.EXPERTS: disk_tier.EXPERT_HEAT}
_TOKENS_PER_PROMPT = 32  # so much colder is an encoder than its decoder
_NO_SHELF = Shelving(frozenset(), frozenset(), 0, 0)


@dataclass(frozen=True, slots=True)
class Placed:
    blocks: dict[int, list[Weight]]
    """The weights that have a home, with the sizes of those homes."""
    profile: Profile
    plan: Plan
    shelf: Shelving = _NO_SHELF
    packed_alone: Sequence[Weight] = ()
    on_disk: Sequence[Weight] = ()

    @property
    def spills(self) -> bool:
        return placement.spilled_bytes(self.profile, self.plan) > 0 or self.shelf is not _NO_SHELF

    @property
    def packed(self) -> list[Weight]:
        return [*self.packed_alone, *(w for block in self.plan.packed for w in self.blocks[block])]

    def parts(self, platform: Platform) -> dict[str, Part]:
        fast, slow = sum(self.plan.fast_bytes.values()), packing.host_bytes(self.profile, self.plan)
        on_disk = sum(weight.nbytes for weight in self.on_disk)
        slots = self.plan.ring_bytes + self.plan.scratch_bytes + self.shelf.scratch_bytes
        weights = Part(fast, slow, on_disk) if platform.has_gpu else Part(fast, 0, slow)
        return {"weights": weights, "slots": Part(slots, self.shelf.buffer_bytes)}


def beside(parts: dict[str, Part], job: Job, platform: Platform, size: int, share: int) -> Part:
    """It gets what `parts` leave of both limits. The rest stays in ordinary memory."""
    fast = min(size, share, job.budget - sum(part.fast_bytes for part in parts.values()))
    slow = min(size - fast, job.host_limit - sum(part.host_bytes for part in parts.values()))
    outside = size - fast - slow
    return Part(fast, slow, 0, outside) if platform.has_gpu else Part(fast, 0, slow, outside)


def machine_of(platform: Platform) -> Machine:
    """As the runtime plans: with its own constants, and the link's speed."""
    return (Machine.gpu if platform.has_gpu else Machine.cpu)(platform.link_bytes_per_second)


def whole_size(shape: Shape) -> int:
    return sum(block.size for block in _lay_out(shape.weights))


def can_use_disk(shape: Shape, job: Job) -> bool:
    """A weight with no home cannot be written."""
    return shape.quantization is None and job.work is not Work.FINE_TUNE


def fits(shape: Shape, job: Job, platform: Platform) -> bool:
    """Whether `place` would succeed. This is quicker."""
    if job.budget < GRANULE:
        return False
    if whole_size(shape) <= job.budget + job.host_limit - _slack(shape):
        return True
    return bool(_shelving(shape, job) or _in_memory(shape.weights, job, platform))


def place(shape: Shape, job: Job, platform: Platform) -> Placed | None:
    if job.budget < GRANULE:
        return None
    if placed := _in_memory(shape.weights, job, platform):
        may_pack = job.pack and platform.has_gpu and job.work is not Work.FINE_TUNE
        return _packed(placed, job, machine_of(platform)) if may_pack and placed.spills else placed
    if (shelf := _shelving(shape, job)) is None:
        return None
    held = [
        replace(weight, nbytes=weight.packed_bytes) if index in shelf.packed else weight
        for index, weight in enumerate(shape.weights)
        if index not in shelf.on_file
    ]
    budget, host_limit = job.budget - shelf.scratch_bytes, job.host_limit - shelf.buffer_bytes
    rest = _placed(held, replace(job, budget=budget, host_limit=host_limit), platform)
    packed, on_disk = ([shape.weights[i] for i in sorted(s)] for s in (shelf.packed, shelf.on_file))
    return replace(rest, shelf=shelf, packed_alone=packed, on_disk=on_disk)


def _slack(shape: Shape) -> int:
    """The most of the budget that whole pages can leave unused."""
    return GRANULE + page_size(max(weight.nbytes for weight in shape.weights) + GRANULE)


def _lay_out(weights: Sequence[Weight]) -> list[Block]:
    return layout.pack([weight.nbytes for weight in weights], [False] * len(weights))


def _in_memory(weights: Sequence[Weight], job: Job, platform: Platform) -> Placed | None:
    if sum(weight.nbytes for weight in weights) > job.budget + job.host_limit:
        return None
    placed = _placed(weights, job, platform)
    is_within = placement.spilled_bytes(placed.profile, placed.plan) <= job.host_limit
    return placed if is_within else None


def _placed(weights: Sequence[Weight], job: Job, platform: Platform) -> Placed:
    laid_out = _lay_out(weights)
    blocks = {n: [weights[index] for index in block.offsets] for n, block in enumerate(laid_out)}
    guess = {
        number: guess_use(laid_out[number], [(weight.nbytes, _guess(weight)) for weight in members])
        for number, members in blocks.items()
    }
    profile = _usage(blocks, job).profile(guess)
    for number, members in blocks.items():
        if job.work is Work.GENERATE and all(weight.sees is Sees.PROMPT for weight in members):
            use = profile[number]
            profile[number] = replace(use, heat=use.heat / _TOKENS_PER_PROMPT)
    machine = machine_of(platform)
    plan = placement.plan_placement(profile, job.budget, lambda: machine, job.host_limit)
    return Placed(blocks, profile, plan)


def _guess(weight: Weight) -> Access:
    return Access.LOOKUP if weight.role is Role.TABLE else Access.UNKNOWN


def _usage(blocks: dict[int, list[Weight]], job: Job) -> Usage:
    """What the runtime would have seen of a prompt, and then of a token."""
    usage = Usage()
    prompt = Call(job.tokens, job.batch if job.work is Work.GENERATE else job.tokens)
    for block, members in blocks.items():
        for weight in (weight for weight in members if not weight.is_quantized):
            rows = prompt.tokens if weight.sees is Sees.PROMPT else prompt.sequences
            if weight.role in (Role.TABLE, Role.EXPERTS):
                usage.lookup(block, int(weight.read_bytes(rows)))
            elif weight.is_multiplied:
                usage.gemm(block, weight.nbytes, rows)
                usage.gemm(block, 0, prompt.rows(weight))
    return usage


def _packed(placed: Placed, job: Job, machine: Machine) -> Placed:
    sizes = {
        block: round_up(sum(weight.packed_bytes for weight in members), GRANULE)
        for block, members in placed.blocks.items()
        if all(weight.packed_bytes and weight.is_multiplied for weight in members)
    }
    profile, raw = placed.profile, placed.plan
    plan = packing.choose(profile, sizes, raw, job.budget, machine, job.host_limit)
    is_worth = plan.packed and packing.worth_switching(profile, raw, plan, machine)
    return replace(placed, plan=plan) if is_worth else placed


def _shelving(shape: Shape, job: Job) -> Shelving | None:
    def item(weight: Weight) -> Item:
        size, is_matrix = weight.nbytes, weight.role is not Role.OTHER
        needs_home = size < disk_tier.SMALLEST or not is_matrix
        packed = (
            weight.packed_bytes if job.pack and weight.packed_bytes and not needs_home else size
        )
        scratch = 0 if weight.role is Role.TABLE else size
        return Item(size, packed, _SHELF_HEAT.get(weight.role, 1.0), scratch, needs_home)

    if not can_use_disk(shape, job):
        return None
    return disk_tier.choose([item(weight) for weight in shape.weights], job.budget, job.host_limit)
