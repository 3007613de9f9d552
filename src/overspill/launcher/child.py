"""Being a program's parent without its caller noticing: signals, stops and the exit status."""

from __future__ import annotations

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
    """Before Python changed it, as it does to the locale."""
    entries = (
        entry.partition(b"=") for entry in Path("/proc/self/environ").read_bytes().split(b"\0")
    )
    return {os.fsdecode(name): os.fsdecode(value) for name, _, value in entries if name}


class Child:
    """Make it before any thread, since threads must inherit the blocking of signals."""

    def __init__(self, command: Sequence[str], environment: Mapping[str, str]) -> None:
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, _CAUGHT)
        signal.signal(SIGCHLD, signal.SIG_DFL)  # if it were ignored there would be no status
        try:
            self._pid = _spawn(command, environment, mask)
        except OSError:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            raise
        _let_go_of_files()
        self._witness = _Witness()

    def wait(self) -> int:
        """Return the exit status, or minus the signal that ended the program."""
        while True:
            pid, status = os.waitpid(self._pid, os.WNOHANG | os.WUNTRACED)
            if not pid:
                self._pass_on(signal.sigwaitinfo(_CAUGHT))
            elif not os.WIFSTOPPED(status):
                self._witness.dismiss()
                return os.waitstatus_to_exitcode(status)
            elif os.WSTOPSIG(status) in _JOB_STOPS:
                _suffer(os.WSTOPSIG(status))  # so that the shell sees its job stop

    def _pass_on(self, received: signal.struct_siginfo) -> None:
        """Unless it went to our whole process group, and so has reached the program already."""
        number = received.si_signo
        if number == SIGCHLD:
            return
        to_the_group = self._witness.has_seen(number)
        if to_the_group is None:
            to_the_group = received.si_code == _SI_KERNEL
        if not to_the_group or os.getpgid(self._pid) != os.getpgrp():
            with contextlib.suppress(PermissionError):
                os.kill(self._pid, number)


def exit_like(code: int) -> NoReturn:
    if code < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # the program has left its own
        _suffer(-code)
    sys.exit(code if code >= 0 else 128 - code)


class _Witness:
    """A process in our group that blocks every signal. What is pending there went to the group."""

    def __init__(self) -> None:
        self._pid: int | None = None
        self._summon()

    def has_seen(self, number: int) -> bool | None:
        if self._pid is None:
            return None
        # The kernel goes through a group from its newest member, so the witness has it before us.
        rows = (row.split() for row in Path(f"/proc/{self._pid}/status").read_text().splitlines())
        pending = next((int(row[1], 16) for row in rows if row[0] == "ShdPnd:"), None)
        if pending is None:
            return None
        if not (self._unheard | pending) >> (number - 1) & 1:
            return False
        unheard = (self._unheard | pending) & ~(1 << (number - 1))
        self.dismiss()
        self._summon(unheard)
        return True

    def dismiss(self) -> None:
        if self._pid is not None:
            os.kill(self._pid, SIGKILL)
            os.waitpid(self._pid, 0)
            os.close(self._lifeline)
            self._pid = None

    def _summon(self, unheard: int = 0) -> None:
        """`unheard` are the signals that the last one saw, and we have yet to ask about."""
        self._unheard = unheard
        far_end, self._lifeline = os.pipe()
        files = [(os.POSIX_SPAWN_DUP2, far_end, 0), (os.POSIX_SPAWN_DUP2, 1, 2)]
        with contextlib.suppress(OSError):
            self._pid = os.posix_spawnp("cat", ["cat"], {}, file_actions=files, setsigmask=_CAUGHT)
        os.close(far_end)


def _spawn(command: Sequence[str], environment: Mapping[str, str], mask: Iterable[int]) -> int:
    def spawn(*words: str) -> int:
        return os.posix_spawnp(
            words[0], words, environment, setsigmask=mask, setsigdef=_IGNORED_BY_PYTHON
        )

    if not command[0]:
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT))
    try:
        return spawn(*command)
    except OSError as error:
        if error.errno != errno.ENOEXEC:
            raise
    return spawn("/bin/sh", shutil.which(command[0]) or command[0], *command[1:])  # as shells do


def _let_go_of_files() -> None:
    """When the program closes a pipe, its other end must see that."""
    inherited = []
    for fd in map(int, os.listdir("/proc/self/fd")):  # noqa: PTH208
        with contextlib.suppress(OSError):
            if fd != 2 and os.get_inheritable(fd):
                inherited.append(fd)
    nothing = os.open(os.devnull, os.O_RDWR)
    for fd in inherited:
        os.dup2(nothing, fd, inheritable=fd < 2)
    os.close(nothing)


def _suffer(number: int) -> None:
    """Take a signal's default action."""
    if number != SIGKILL:
        signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [number])
    signal.pthread_sigmask(signal.SIG_BLOCK, [number])
