"""This script runs `overspill daemon` with the fake driver's two GPUs in place of NVML's.

The file `used` in the current folder, if there is one, says how much of GPU 0 is in use.
"""

import sys
from pathlib import Path

from overspill import cli
from overspill.daemon import devices
from overspill.policy.quotas.time_slices import Bandwidths

CARD = 1 << 36


def uuid_of(index):
    return "GPU-" + "-".join("ba"[index] * length for length in (8, 4, 4, 4, 12))


def read_used():
    return int(Path("used").read_text() or 0) if Path("used").exists() else 0


if __name__ == "__main__":
    speeds = Bandwidths(2e12, 4e10)
    devices.find_gpus = lambda: [
        devices.ServedDevice(uuid_of(n), n, "Fake", CARD, speeds, None if n else read_used)
        for n in range(2)
    ]
    sys.argv.insert(1, "daemon")
    cli.main()
