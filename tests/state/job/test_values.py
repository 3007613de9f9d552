"""Values on which JSON libraries disagree come back exactly, from the disk and over a socket."""

import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import overspill

STATE = {
    "floats": [math.nan, math.inf, -math.inf, -0.0, 5e-324, 1.0],
    "integers": [
        sign * (2**bits - less) for sign in (1, -1) for bits in (63, 64) for less in (0, 1)
    ],
    "lone \ud800": {"\udfff": np.arange(6).reshape(2, 3).T, "text": "caf\udce9"},
}


def test_they_are_restored(tmp_path):
    overspill.checkpoint(tmp_path, STATE)
    assert repr(overspill.restore(tmp_path)) == repr(STATE)


def test_they_migrate(tmp_path_factory):
    address = tmp_path_factory.mktemp("s") / "job.sock"
    with ThreadPoolExecutor(1) as pool, overspill.Migration(address) as migration:
        arrival = pool.submit(overspill.receive, address)
        migration.stop_and_copy(STATE)
    assert repr(arrival.result()) == repr(STATE)
