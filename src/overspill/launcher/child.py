"""This module runs a child process, and passes on its signals, its stops and its exit status."""

import contextlib
import errno
import os
import resource
import shutil
import signal
import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from signal import SIGCHLD, SIGKILL, SIGSTOP, SIGTSTP, SIGTTIN, SIGTTOU
from typing import NoReturn

_CAUGHT = signal.valid_signals() - {SIGKILL, SIGSTOP}
_JOB_STOPS = (SIGTSTP, SIGTTIN, SIGTTOU)
_IGNORED_BY_PYTHON = (signal.SIGPIPE, signal.SIGXFSZ)
_SI_KERNEL = 0x80


def original_environment() -> dict[str, str]:
    """Return the environment as it was before Python changed it, as it does for the locale."""
    entries = os.fsdecode(Path("/proc/self/environ").read_bytes()).split("\0")
    return {name: value for name, _, value in (entry.partition("=") for entry in entries) if name}


class StartError(OSError):
    """The program itself could not be started."""


class ChildProcess:
    """A ChildProcess is the running program. Create it before any thread, which needs its mask."""

    def __init__(self, command: Sequence[str], environment: Mapping[str, str]) -> None:
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, _CAUGHT)
        signal.signal(SIGCHLD, signal.SIG_DFL)  # If it were ignored, there would be no status.
        try:
            self._pid = _spawn(command, environment, mask)
        except OSError as error:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            raise StartError(error.errno, error.strerror) from None
        _release_descriptors()
        self._probe = _GroupSignalProbe()

    def wait(self) -> int:
        """Return the exit status, or minus the signal that ended the program."""
        while True:
            pid, status = os.waitpid(self._pid, os.WNOHANG | os.WUNTRACED)
            if not pid:
                self._forward(signal.sigwaitinfo(_CAUGHT))
            elif not os.WIFSTOPPED(status):
                self._probe.stop()
                return os.waitstatus_to_exitcode(status)
            elif os.WSTOPSIG(status) in _JOB_STOPS:
                _raise_default(os.WSTOPSIG(status))  # The shell must see its job stop.

    def _forward(self, received: signal.struct_siginfo) -> None:
        """Forward a signal, unless it went to our process group and so has reached the program."""
        number = received.si_signo
        if number == SIGCHLD:
            return
        to_the_group = self._probe.has_seen(number)
        if to_the_group is None:
            to_the_group = received.si_code == _SI_KERNEL
        if not to_the_group or os.getpgid(self._pid) != os.getpgrp():
            with contextlib.suppress(PermissionError):
                os.kill(self._pid, number)


def exit_like(code: int) -> NoReturn:
    """End this process as the program ended: with its status, or by its signal."""
    if code < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # Only the program should dump core.
        _raise_default(-code)
    sys.exit(code if code >= 0 else 128 - code)


class _GroupSignalProbe:
    """A `cat` in our process group blocks all signals, so one pending there went to the group."""

    def __init__(self) -> None:
        self._pid: int | None = None
        self._start()

    def has_seen(self, number: int) -> bool | None:
        """Return whether the signal went to the whole group, or None if that is unknown."""
        if self._pid is None:
            return None
        # The kernel goes through a group from its newest member, so the probe has it before us.
        rows = (row.split() for row in Path(f"/proc/{self._pid}/status").read_text().splitlines())
        pending = next((int(row[1], 16) for row in rows if row[0] == "ShdPnd:"), None)
        if pending is None:
            return None
        if not (self._unhandled | pending) >> (number - 1) & 1:
            return False
        unhandled = (self._unhandled | pending) & ~(1 << (number - 1))
        self.stop()
        self._start(unhandled)
        return True

    def stop(self) -> None:
        if self._pid is not None:
            os.kill(self._pid, SIGKILL)
            os.waitpid(self._pid, 0)
            os.close(self._stdin)
            self._pid = None

    def _start(self, unhandled: int = 0) -> None:
        """Start a new `cat`. `unhandled` masks the signals that the last one saw before we did."""
        self._unhandled = unhandled
        read_end, self._stdin = os.pipe()
        files = [(os.POSIX_SPAWN_DUP2, read_end, 0), (os.POSIX_SPAWN_DUP2, 1, 2)]
        with contextlib.suppress(OSError):
            self._pid = os.posix_spawnp("cat", ["cat"], {}, file_actions=files, setsigmask=_CAUGHT)
        os.close(read_end)


def _spawn(command: Sequence[str], environment: Mapping[str, str], mask: Iterable[int]) -> int:
    if not command[0]:
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT))
    try:
        return os.posix_spawnp(
            command[0], list(command), environment, setsigmask=mask, setsigdef=_IGNORED_BY_PYTHON
        )
    except OSError as error:
        if error.errno != errno.ENOEXEC or command[0] == "/bin/sh":
            raise
    script = shutil.which(command[0]) or command[0]  # Shells too run a file without #! this way.
    return _spawn(["/bin/sh", script, *command[1:]], environment, mask)


def _release_descriptors() -> None:
    """Drop our copies of the program's descriptors, so that a pipe closes when it closes it."""
    nothing = os.open(os.devnull, os.O_RDWR)
    for fd in map(int, os.listdir("/proc/self/fd")):  # noqa: PTH208
        with contextlib.suppress(OSError):
            if fd != 2 and os.get_inheritable(fd):
                os.dup2(nothing, fd, inheritable=fd < 2)
    os.close(nothing)


def _raise_default(number: int) -> None:
    """Take a signal's default action."""
    if number != SIGKILL:
        signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [number])
    signal.pthread_sigmask(signal.SIG_BLOCK, [number])
