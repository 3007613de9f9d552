"""This module reads weights from files without letting those files fill the RAM.

Direct reads go past the page cache into a fixed buffer, ahead of use. Files that a library has
mapped get their pages dropped.
"""

from __future__ import annotations

import contextlib
import ctypes
import errno
import fcntl
import mmap
import os
import re
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

from overspill._base.errors import CheckpointError
from overspill._base.sizes import KIB, round_up

_BLOCK = 4 * KIB  # a direct read starts and ends at a multiple, in the file and in memory
_SLOTS = 16
_THREADS = 2  # one reads while the other waits for the interpreter
_ENTRY = re.compile(rb"^(\w+)-(\w+) \S+ (\w+) \S+ \d+ +(/.*)\n((?:[A-Z].*\n)*)", re.M)
_WRITTEN = re.compile(rb"^(?:Anonymous|Swap): +[1-9]", re.M)


class DirectFile:
    """This is a file that is open for direct reads, and so outlives its name."""

    def __init__(self, path: Path, name: str, *, may_change: bool = False) -> None:
        """`name` is for messages. Unless the file `may_change`, a read fails once it has."""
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


class FileRegion(NamedTuple):
    file: DirectFile
    offset: int
    size: int

    def part(self, offset: int, size: int) -> FileRegion:
        return FileRegion(self.file, self.offset + offset, size)

    def rows(self, numbers: Iterable[int], row_bytes: int) -> list[FileRegion]:
        """Return the parts that hold those rows, with consecutive rows in one part."""
        parts: list[FileRegion] = []
        for number in numbers:
            part = self.part(number * row_bytes, row_bytes)
            if parts and parts[-1].offset + parts[-1].size == part.offset:
                parts[-1] = parts[-1].part(0, parts[-1].size + row_bytes)
            else:
                parts.append(part)
        return parts


class _ReadSlot:
    def __init__(self, memory: memoryview) -> None:
        self.memory = memory
        self.piece: FileRegion | None = None
        self.reading: Future[None] | None = None
        self.request = 0
        self.wait_until_copied: Callable[[], None] = lambda: None
        self.lock = threading.Lock()


class ReadAhead:
    """A read-ahead keeps its slots filled with the next expected pieces, for one caller."""

    def __init__(self, memory: memoryview) -> None:
        """`memory` must start at a page boundary."""
        self._slot_bytes = size = len(memory) // _SLOTS // _BLOCK * _BLOCK
        self._slots = [_ReadSlot(memory[n * size : (n + 1) * size]) for n in range(_SLOTS)]
        self._threads = ThreadPoolExecutor(_THREADS, "overspill-disk")

    def read(
        self,
        regions: Iterable[FileRegion],
        then: Iterable[FileRegion],
        copy: Callable[[FileRegion, memoryview], Callable[[], None]],
    ) -> None:
        """Hand over `regions` in order, and start on those that are expected `then`.

        `copy` is given each piece and its bytes. It returns a function that waits for that copy.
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
            slot.wait_until_copied = copy(piece, slot.memory[piece.offset % _BLOCK :][: piece.size])
            window = [*window[1:], *islice(ahead, 1)]
        if window:
            self._request(window)

    def _pieces(self, regions: Iterable[FileRegion]) -> Iterator[FileRegion]:
        for file, offset, size in regions:
            end = offset + size
            while offset < end:
                size = min(end - offset, self._slot_bytes - offset % _BLOCK)
                yield FileRegion(file, offset, size)
                offset += size

    def _request(self, window: list[FileRegion]) -> _ReadSlot:
        """Start to read the pieces that no slot has yet, and return the slot of the first."""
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

    def _fill(self, slot: _ReadSlot, request: int, piece: FileRegion) -> None:
        with slot.lock:
            if slot.request == request:
                slot.wait_until_copied()
                skew = piece.offset % _BLOCK
                piece.file.read_into(slot.memory, piece.offset - skew, piece.size + skew)


class FileMapping(NamedTuple):
    start: int
    end: int
    path: bytes
    offset: int


def file_mappings(*, only_clean: bool = False) -> list[FileMapping]:
    """List the mappings. Leaving out the private ones that were written to is slow."""
    table = Path("/proc/self", "smaps" if only_clean else "maps").read_bytes()
    return [
        FileMapping(int(start, 16), int(end, 16), path, int(offset, 16))
        for start, end, offset, path, detail in _ENTRY.findall(table)
        if not _WRITTEN.search(detail)
    ]


class MappedFiles:
    """This keeps files that a library maps and reads from piling up in resident memory."""

    def __init__(self, paths: Iterable[Path]) -> None:
        self.paths = {os.fsencode(path.resolve()): path for path in paths}
        # Another model may have mapped the same files, and written to its private pages.
        self._spared = self.mappings()

    def mappings(self, *, only_clean: bool = False) -> set[FileMapping]:
        return {each for each in file_mappings(only_clean=only_clean) if each.path in self.paths}

    def spare_written(self) -> None:
        """Never drop the mappings that have been written to by now, which would undo the writes."""
        self._spared |= self.mappings() - self.mappings(only_clean=True)

    def drop_pages(self) -> None:
        for start, end, *_ in self.mappings() - self._spared:
            address, size = ctypes.c_void_p(start), ctypes.c_size_t(end - start)
            ctypes.CDLL(None).madvise(address, size, mmap.MADV_DONTNEED)
