"""Direct reads from files into a fixed buffer, ahead of their use."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import os
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import chain, islice
from typing import NamedTuple

from overspill._base.errors import CheckpointError
from overspill._base.sizes import KIB, round_up

_BLOCK = 4 * KIB  # a direct read starts and ends at a multiple, in the file and in memory
_SLOTS = 16
_THREADS = 2  # one reads while the other waits for the interpreter


class File:
    """It stays the same file if its name is removed or given to another."""

    def __init__(self, path: str, name: str, *, may_change: bool = False) -> None:
        """`name` is for messages. One that `may_change` is Overspill's own."""
        self._name = name
        self._fd = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._fd)
        self._stamp = None if may_change else self._stamp_now()
        with contextlib.suppress(OSError):  # not every file system can
            fcntl.fcntl(self._fd, fcntl.F_SETFL, os.O_DIRECT)

    def read_into(self, memory: memoryview, offset: int, size: int) -> None:
        done = 0
        try:
            while done < size:
                if not (count := self._read(memory[done : round_up(size, _BLOCK)], offset + done)):
                    break
                done += count
        except OSError as error:
            raise CheckpointError(
                f"Cannot read weights from {self._name}: {error.strerror}. Check its disk."
            ) from error
        if done < size or self._stamp not in (None, self._stamp_now()):
            raise CheckpointError(
                f"{self._name} has changed since the model was loaded, and weights are still read "
                "from it. Load the model again."
            )

    def _read(self, memory: memoryview, offset: int) -> int:
        if fcntl.fcntl(self._fd, fcntl.F_GETFL) & os.O_DIRECT:
            try:
                return os.preadv(self._fd, [memory], offset)
            except OSError as error:
                if error.errno not in (errno.EINVAL, errno.EFAULT):
                    raise
                fcntl.fcntl(self._fd, fcntl.F_SETFL, 0)
        count = os.preadv(self._fd, [memory], offset)
        os.posix_fadvise(self._fd, offset, count, os.POSIX_FADV_DONTNEED)
        return count

    def _stamp_now(self) -> tuple[int, int]:
        status = os.fstat(self._fd)
        return status.st_size, status.st_mtime_ns


class Region(NamedTuple):
    file: File
    offset: int
    size: int

    def part(self, offset: int, size: int) -> Region:
        return Region(self.file, self.offset + offset, size)


class _Slot:
    def __init__(self, start: int) -> None:
        self.start = start
        self.piece: Region | None = None
        self.reading: Future[None] | None = None
        self.request = 0
        self.wait_until_copied: Callable[[], None] = lambda: None
        self.lock = threading.Lock()


class ReadAhead:
    """Its slots always hold the next pieces that are expected. For one thread at a time."""

    def __init__(self, memory: memoryview) -> None:
        """`memory` starts at a page."""
        self._memory = memory
        self._slot_bytes = len(memory) // _SLOTS // _BLOCK * _BLOCK
        self._slots = [_Slot(number * self._slot_bytes) for number in range(_SLOTS)]
        self._threads = ThreadPoolExecutor(_THREADS, "overspill-disk")

    def read(
        self,
        regions: Iterable[Region],
        then: Iterable[Region],
        copy: Callable[[Region, int], Callable[[], None]],
    ) -> None:
        """Hand over `regions` in order, and go on to what is expected `then`.

        `copy` is given a piece and its place in the memory. It returns what waits for that copy.
        """
        wanted = list(self._pieces(regions))
        ahead = chain(wanted, self._pieces(then))
        window = list(islice(ahead, _SLOTS))
        for piece in wanted:
            slot = self._request(window)
            try:
                if slot.reading is not None:
                    slot.reading.result()
            except Exception:
                for each in self._slots:  # the next may have failed too, and the disk may recover
                    each.piece = each.reading = None
                raise
            slot.wait_until_copied = copy(piece, slot.start + piece.offset % _BLOCK)
            window = [*window[1:], *islice(ahead, 1)]
        if window:
            self._request(window)

    def _pieces(self, regions: Iterable[Region]) -> Iterator[Region]:
        for file, offset, size in regions:
            end = offset + size
            while offset < end:
                size = min(end - offset, self._slot_bytes - offset % _BLOCK)
                yield Region(file, offset, size)
                offset += size

    def _request(self, window: list[Region]) -> _Slot:
        """Return the slot of its first piece."""
        wanted = dict.fromkeys(window)
        held = {slot.piece: slot for slot in self._slots if slot.piece in wanted}
        spare = (slot for slot in self._slots if slot.piece not in wanted)
        for piece in wanted:
            if piece not in held:
                held[piece] = slot = next(spare)
                slot.piece = None
                slot.request += 1
                try:
                    slot.reading = self._threads.submit(self._fill, slot, slot.request, piece)
                except RuntimeError:  # the pool takes no work once the main thread has returned
                    self._fill(slot, slot.request, piece)
                    slot.reading = None
                slot.piece = piece
        return held[window[0]]

    def _fill(self, slot: _Slot, request: int, piece: Region) -> None:
        with slot.lock:
            if slot.request == request:
                slot.wait_until_copied()
                skew = piece.offset % _BLOCK
                piece.file.read_into(
                    self._memory[slot.start :], piece.offset - skew, piece.size + skew
                )
