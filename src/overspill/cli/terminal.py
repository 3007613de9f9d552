"""Writing text from a user or a model, so that a terminal shows it and obeys none of it."""

import re
import sys

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def inert(text: str) -> str:
    return _CONTROL.sub(lambda match: f"\\x{ord(match[0]):02x}", text)


def say(message: str) -> None:
    print(inert(message), file=sys.stderr)


def stream(text: str) -> None:
    """To standard output: exactly, unless that is a terminal."""
    if sys.stdout is None:  # it was closed
        return
    text = inert(text) if sys.stdout.isatty() else text
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding), end="", flush=True)
