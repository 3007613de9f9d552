"""A sick GPU makes its driver hang, and that is when people ask what is wrong."""

import contextlib
import subprocess
import time
from collections.abc import Sequence


class Deadline:
    def __init__(self, seconds: float) -> None:
        self._end = time.monotonic() + seconds
        self.missed = f"gave no answer within {seconds:g} s (--wait allows longer)"

    @property
    def left(self) -> float:
        return max(0.0, self._end - time.monotonic())


class Command:
    """It runs from now on, beside whatever else is read."""

    def __init__(self, arguments: Sequence[str], deadline: Deadline) -> None:
        self._deadline = deadline
        self._process = None
        self.problem: str | None = None
        try:
            self._process = subprocess.Popen(
                arguments,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
            )
        except OSError as error:
            self.problem = f"cannot be run ({error.strerror})"

    def output(self) -> str:
        """As much as there is by the deadline."""
        if self._process is None:
            return ""
        try:
            output, _ = self._process.communicate(timeout=max(self._deadline.left, 0.01))
        except subprocess.TimeoutExpired as late:
            output, self.problem = late.stdout or b"", self._deadline.missed
            self._process.kill()
            with contextlib.suppress(subprocess.TimeoutExpired):  # it may be stuck in the kernel
                self._process.communicate(timeout=0.05)
        return output.decode(errors="replace")
