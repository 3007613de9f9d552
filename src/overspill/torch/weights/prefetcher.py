"""This is where weights are prefetched, and where an operator is handed a slot in their place.

A prefetched copy is used only if its weight was last written before the copy stream last waited
for all streams. Any other weight is copied at its use, in the order of its reader's stream, which
shows the kernel what the weight itself would. On the CPU a slot is the weight's own memory.
"""

import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch

from overspill.memory.address_space import AddressSpace, Extent
from overspill.memory.native import BusyError
from overspill.memory.pipeline import Pipeline
from overspill.policy.weights.order import OrderPredictor
from overspill.policy.weights.usage import AccessTracker
from overspill.torch import compat
from overspill.torch.backends import Backend
from overspill.torch.patches import Kernel
from overspill.torch.storage import byte_offset, bytes_at, elements_spanned, span
from overspill.torch.weights import buffers, passes
from overspill.torch.weights.experts import StackedExperts
from overspill.torch.weights.packed_copies import PackedCopies
from overspill.torch.weights.schedule import EMPTY, Step, compile_schedule
from overspill.torch.weights.weight import Weight
from overspill.torch.weights.write_tracking import ANY_TIME

Replan = Callable[[bool], None]


class Prefetcher:
    """A prefetcher learns the order in which passes read weights, and serves those reads."""

    def __init__(
        self, space: AddressSpace, backend: Backend, copies: PackedCopies, between_passes: Replan
    ) -> None:
        """`between_passes` may replan. It is told whether the access counts make that due."""
        self.space, self.backend, self.copies = space, backend, copies
        self.pipeline = Pipeline(space)
        self.usage = AccessTracker()
        self.order: OrderPredictor[Extent] = OrderPredictor([])
        self.experts: dict[int, StackedExperts] = {}
        """These are the stacked expert weights, by block."""
        self.spills = False
        self.lock = threading.Lock()
        self.poll: Callable[[], None] | None = None
        """It is called with the lock before each read, apart from those on the fast path."""
        self.after_unlock: Callable[[], None] | None = None
        """It is called once, when the present operator has returned."""
        self._between_passes = between_passes
        self._writes = copies.writes
        self._holder: int | None = None  # the thread whose operator has the lock
        self._pass: passes.Pass | None = None
        self._predicted: Sequence[Extent] | None = None  # None until the pass's first read
        self._schedule = EMPTY
        self._steps: Sequence[Step] = ()  # the schedule's, while the pass can rely on them
        self._began_at = self._waited_at = -1
        self._rings: dict[tuple[int, int, torch.dtype], torch.Tensor] = {}

    def if_active(self, action: Callable[..., Any], *arguments: Any) -> Any:
        """Call `action` with the lock, or return None if reads must be zero-copy now.

        A captured graph cannot ask whether a weight was written. A kernel may call GEMMs itself,
        on the CPU from its worker threads too, and those must not wait for the lock. This is no
        context manager, since one of ours could lose the lock to Ctrl-C.
        """
        holder = self._holder
        if holder and (holder == threading.get_ident() or self.backend.device.type == "cpu"):
            return None
        if not self.spills or self.backend.is_capturing():
            return None
        with self.lock:
            try:
                self._holder = threading.get_ident()
                result = action(*arguments)
            finally:
                self._holder = None
        if callback := self.after_unlock:
            self.after_unlock = None
            callback()
        if buffers.DEFERRED:
            buffers.free_deferred()
        return result

    @compat.untraced
    def begin_pass(self, entry: Hashable) -> bool:
        """Start a forward pass, and replan before its first operator if that is due.

        Passes with the same `entry` are alike. Return whether the caller must call `end_pass`,
        which it must not if it is nested in a longer pass. A pass that nobody announces, such as a
        backward pass, starts at its first read.
        """
        return compat.is_eager() and bool(self.if_active(self._begin, entry))

    @compat.untraced
    def end_pass(self) -> None:
        self.if_active(self._leave)

    def invalidate(self) -> None:
        """End the pass and drop its schedule. Call it with the lock, before a source changes."""
        self._schedule = EMPTY
        self._leave()

    def gemm(
        self, weight: Weight, rows: int, kernel: Kernel, args: Sequence[Any], position: int
    ) -> Any:
        """Return `kernel(*args)`, which multiplies so many rows by a view of the weight.

        Fast path: most GEMMs read all of the predicted weight, and decoding is CPU-bound, so a
        resident one takes no lock. A race there can only spoil a count.
        """
        trace, steps = self.order.trace, self._steps
        if (done := len(trace)) < len(steps):
            read, source, is_staged = steps[done]
            is_resident = source.extent is read and not is_staged
            if is_resident and read is weight.extent and args[position].nbytes == weight.nbytes:
                trace.append(read)
                self.usage.gemm(weight.block, weight.nbytes, rows)
                return kernel(*args)
        result = self.if_active(self._serve, weight, rows, kernel, args, position)
        return kernel(*args) if result is None else result

    def lookup(self, weight: Weight, count_bytes: Callable[[], int]) -> None:
        """Note a sparse, zero-copy read, such as an embedding's or that of the chosen experts."""

        def note() -> None:
            if self.poll:  # every GEMM after this may take the fast path
                self.poll()
            self._follow_pass(weight.address)
            self.usage.lookup(weight.block, count_bytes())

        self.if_active(note)

    def step_for(self, read: Extent) -> Step:
        return compile_schedule([read], self.copies.sources, self.pipeline.can_stage).steps[0]

    def reschedule(self, change: Callable[[], object]) -> None:
        """Change the placement or the sources in the middle of a pass, and prefetch the rest."""
        current, predicted, was_learned = self._pass, self._predicted, bool(self._steps)
        self.invalidate()
        change()
        self._pass = current
        if predicted is not None:
            self._start_prefetching(predicted, was_learned)

    def _serve(
        self, weight: Weight, rows: int, kernel: Kernel, args: Sequence[Any], position: int
    ) -> Any:
        if self.poll:
            self.poll()
        trace, steps, tensor = self.order.trace, self._steps, args[position]
        size = elements_spanned(tensor.shape, tensor.stride()) * tensor.itemsize
        is_whole = size == weight.nbytes and not tensor.storage_offset()
        done = len(trace)  # only once, since the fast path of another thread may add to it
        if is_whole and done < len(steps) and steps[done].read is weight.extent:
            step: Step | None = steps[done]
            trace.append(weight.extent)
        else:
            step = self._unpredicted_step(weight, tensor)
        if step is None:
            return kernel(*args)
        self.usage.gemm(weight.block, size, rows)

        _, source, is_staged = step
        if tensor.is_conj() or tensor.is_neg() or not (is_staged or source.packed_as):
            return kernel(*args)
        stream, pipeline = self.backend.stream(), self.pipeline
        if source.packed_as or self.space.ring_address:
            written_at = self._writes.last_write(weight, tensor)
            if not source.packed_as:
                if written_at == ANY_TIME and weight.has_moved():
                    return kernel(*args)
                if written_at > self._waited_at or written_at > self._began_at:
                    self._order_after_write(step.read, written_at, stream)
                elif pipeline.on_demand:
                    pipeline.on_demand.discard(step.read)
            elif (
                written_at > source.made_at
                or tensor.dtype is not source.packed_as
                or size > self.copies.scratch.size
            ):
                self.order.trace.pop()
                self.reschedule(lambda: self.copies.retire_stale(also=weight))
                return self._serve(weight, rows, kernel, args, position)
        operands = list(args)
        try:
            extent = source.extent
            address = extent.buffer.address + extent.offset
            if is_staged:
                address = pipeline.acquire(extent, stream)
            if source.packed_as:
                operands[position] = self.copies.scratch.unpack(address, tensor, size, stream)
                if is_staged:  # the GEMM reads the scratch, so the slot is free already
                    is_staged = False
                    pipeline.release()
            else:
                operands[position] = self._slot_view(address, tensor)
            return kernel(*operands)
        finally:
            if is_staged:
                pipeline.release()

    def _unpredicted_step(self, weight: Weight, tensor: torch.Tensor) -> Step | None:
        """Return the step for a slice or a mispredicted read, unless it is outside the weight."""
        offset, size = byte_offset(tensor), span(tensor)
        if offset + size > weight.nbytes:
            return None
        read = weight.extent
        if size < weight.nbytes:
            read = Extent(read.buffer, read.offset + offset, size)
        else:
            weight.read_as = tensor.dtype
        done = len(self.order.trace)
        if done >= len(self._steps) or self._steps[done].read != read:
            self._follow_pass(read)
        self.order.record(read)
        if (experts := self.experts.get(weight.block)) and size <= experts.expert_bytes:
            experts.note_slice(offset)
        step = self.step_for(read)
        if step.is_staged and not self.pipeline.expects_more():
            self.pipeline.expect(self.step_for(e).source.extent for e in self.order.after(read))
        return step

    def _follow_pass(self, read: Extent | int) -> None:
        """Start a pass if this read is in a new one. Its first read chooses its schedule."""
        current = passes.current_pass()
        self._enter(current, (read, current.kind))
        if self._predicted is None:
            learned = predicted = self.order.begin((read, current.kind))
            if learned is None and current.kind is passes.PassKind.FORWARD:
                predicted = self.order.guess(read if isinstance(read, Extent) else None)
            self._start_prefetching(predicted or (), learned is not None)

    def _begin(self, entry: Hashable) -> bool:
        self._enter(current := passes.current_pass(), entry)
        return current.depth == 1

    def _enter(self, current: passes.Pass, entry: Hashable) -> None:
        if current != self._pass:
            self._leave()
            is_due = self.usage.pass_begins(entry)
            if current.kind is not passes.PassKind.BACKWARD:
                self._between_passes(is_due)
            self._pass = current

    def _leave(self) -> None:
        self._pass, self._predicted, self._steps = None, None, ()
        self.pipeline.end_pass()

    def _start_prefetching(self, predicted: Sequence[Extent], is_learned: bool) -> None:
        if not self._schedule.is_for(predicted):
            can_stage = self.pipeline.can_stage
            self._schedule = compile_schedule(predicted, self.copies.sources, can_stage)
        steps, prefetches = self._schedule.steps, self._schedule.prefetches
        done = sum(step.is_staged for step in steps[: len(self.order.trace)])
        self._began_at = self._writes.now()
        self.pipeline.begin_pass(prefetches[done:], self.backend.stream())
        self._predicted, self._steps = predicted, steps if is_learned else ()

    def _order_after_write(self, read: Extent, written_at: int, stream: int) -> None:
        """Drop what was prefetched, and make the copy stream wait for a write to the weight."""
        if written_at > self._began_at:
            self.pipeline.on_demand.add(read)
            self.pipeline.refetch(stream)
            return
        self.pipeline.on_demand.discard(read)
        now = self._writes.now()
        try:
            self.pipeline.refetch(stream, every_stream=True)
            self._waited_at = now
        except BusyError:  # another thread is capturing a graph
            self.pipeline.refetch(stream)

    def _slot_view(self, address: int, like: torch.Tensor) -> torch.Tensor:
        """Return a view of the slot at that address, with the strides of the weight's view."""
        start, size, _ = key = (self.space.ring_address, self.space.ring_bytes, like.dtype)
        if not 0 <= address - start < size:  # it is the weight's own address
            return like
        if key not in self._rings:
            self._rings = {k: ring for k, ring in self._rings.items() if k[:2] == key[:2]}
            with torch.inference_mode(False):
                self._rings[key] = bytes_at(start, 2 * size, self.backend.device).view(like.dtype)
        offset = (address - start) // like.itemsize
        return self._rings[key].as_strided(like.shape, like.stride(), offset)
