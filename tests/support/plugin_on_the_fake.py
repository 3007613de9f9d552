"""This script runs `overspill daemon` over a fake NVML that shows the fake driver's two GPUs.

Writing a number to the file `xid-0` or `xid-1` in FAULTS raises that Xid on that GPU.
"""

import os
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pynvml

sys.path.append(str(Path(__file__).parents[2]))
from overspill import cli
from tests.support.daemon_on_the_fake import CARD, uuid_of
from tests.support.machines import Nvml, nvml_gpu


def wait_for_event(events, _):
    (gpu,) = events
    time.sleep(0.05)
    path = Path(os.environ["FAULTS"], f"xid-{gpu['Index']}")
    if not (code := path.exists() and path.read_text()):
        raise pynvml.NVMLError(pynvml.NVML_ERROR_TIMEOUT)
    path.unlink()
    return SimpleNamespace(eventData=int(code))


if __name__ == "__main__":
    answers = {
        "MemoryInfo": SimpleNamespace(total=CARD, free=CARD),
        "MaxPcieLinkGeneration": 5,
        "CurrPcieLinkWidth": 16,
    }
    gpus = [nvml_gpu(uuid=uuid_of(n), bus=f"0{n + 1}", Index=n, **answers) for n in range(2)]
    Nvml(SimpleNamespace(setattr=setattr), *gpus)
    pynvml.nvmlDeviceGetHandleByUUID = {gpu["UUID"]: gpu for gpu in gpus}.get
    pynvml.nvmlEventSetCreate = list
    pynvml.nvmlDeviceRegisterEvents = lambda gpu, _, events: events.append(gpu)
    pynvml.nvmlEventSetWait_v2 = wait_for_event
    cli.main()
