"""This module bounds every wait for the driver, which a failing GPU can make hang."""

import contextlib
import time
from collections.abc import Sequence
from subprocess import DEVNULL, PIPE, Popen, TimeoutExpired


class Deadline:
    def __init__(self, seconds: float) -> None:
        self._end = time.monotonic() + seconds
        self.missed = f"gave no answer within {seconds:g} s (--wait allows longer)"

    @property
    def left(self) -> float:
        return max(0.0, self._end - time.monotonic())


class BackgroundCommand:
    """A BackgroundCommand starts at once, and runs while other facts are read."""

    def __init__(self, arguments: Sequence[str], deadline: Deadline) -> None:
        self._deadline, self._process = deadline, None
        self.problem: str | None = None
        try:
            self._process = Popen(arguments, stdin=DEVNULL, stdout=PIPE, stderr=DEVNULL)
        except OSError as error:
            self.problem = f"cannot be run ({error.strerror})"

    def output(self) -> str:
        """Return what the command has printed by the deadline."""
        if self._process is None:
            return ""
        try:
            output, _ = self._process.communicate(timeout=max(self._deadline.left, 0.01))
        except TimeoutExpired as late:
            output, self.problem = late.stdout or b"", self._deadline.missed
            self._process.kill()
            with contextlib.suppress(TimeoutExpired):  # It may be stuck in the kernel.
                self._process.communicate(timeout=0.05)
        return output.decode(errors="replace")
