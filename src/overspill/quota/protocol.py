"""This module holds the limits and names of the daemon's protocol. `messages` has its messages.

Programs that lack Overspill's dependencies import this module, so it must not import msgspec.
"""

from overspill._base.errors import ArgumentError

LONGEST_REQUEST = 8192
LONGEST_REPLY = 1 << 24
LONGEST_NAME = 128
MOST_PIDS = 64
HEARTBEAT_SECONDS = 0.25  # Usage is reported this often even if it has not changed.
CPU = "cpu"


def check_name(name: str) -> str:
    if not 0 < len(name) <= LONGEST_NAME or not name.strip():
        raise ArgumentError(f"A tenant's name must have 1 to {LONGEST_NAME} characters to show.")
    if any("\ud800" <= char <= "\udfff" or char == "\0" for char in name):
        raise ArgumentError(f"The name {name!r} is not text. Write it in UTF-8.")
    return name
