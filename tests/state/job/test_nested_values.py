"""Nothing that is given inside a container is left unfilled in silence."""

import random
import threading
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

import overspill
from overspill import ArgumentError

pytestmark = pytest.mark.usefixtures("isolated")


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"g": nn.Linear(2, 2)}, r"fill in 'a'.*'a\.g', which is a Linear"),
        ({"list": [random.Random()]}, r"'a\.list\.0', which is a Random"),
        (SimpleNamespace(g=nn.Linear(2, 2)), "which is a SimpleNamespace"),
        ({"g": object(), "list": [torch.zeros(2)]}, "which is a object"),
        ({"g": {"weights": torch.zeros(2, 2)}}, r"No 'a\.g\.weights' was saved"),
        ({"g": {"bias": [np.zeros(2)]}}, r"No 'a\.g\.bias\.0' was saved"),
        ({"list": [torch.zeros(2), torch.zeros(2)]}, r"No 'a\.list\.1' was saved"),
        ({"list": [torch.zeros(2), nn.Parameter(torch.zeros(()))]}, r"No 'a\.list\.1' was saved"),
        ({"scale": torch.zeros(())}, r"No 'a\.scale' was saved"),
    ],
)
def test_what_would_be_left_unfilled_is_refused_first(tmp_path, given, message):
    kept = {"g": nn.Linear(2, 2).state_dict(), "list": [torch.ones(2)]}
    overspill.checkpoint(tmp_path, {"first": np.ones(2), "a": kept})
    with pytest.raises(ArgumentError, match=message):
        overspill.restore(tmp_path, {"first": (first := np.zeros(2)), "a": given})
    assert not first.any()


def test_receive_refuses_it_too(tmp_path):
    address = f"{tmp_path.parent}/nested{threading.get_native_id()}.sock"
    with ThreadPoolExecutor(1) as pool, overspill.Migration(address) as migration:
        pool.submit(overspill.receive, address, {"nets": {"g": nn.Linear(2, 2)}})
        with pytest.raises(overspill.MigrationError, match="Cannot fill in 'nets'"):
            migration.stop_and_copy({"nets": {"g": nn.Linear(2, 2).state_dict()}})


def test_a_container_of_numbers_is_replaced_whatever_its_length(tmp_path):
    kept = {"losses": [0.5], "by_step": {1: 0.5}, "best": None, "ema": [torch.ones(2)] * 2}
    overspill.checkpoint(tmp_path, {"log": kept})
    (ema := torch.zeros(2)).grad = torch.ones(2)
    for loss in (0.25, torch.tensor(0.25), torch.ones(2, requires_grad=True).sum()):
        given = {"losses": [0.5, loss], "by_step": {1: 0.5, 2: loss}, "best": loss, "new": "text"}
        restored = overspill.restore(tmp_path, {"log": given | {"ema": [ema]}})["log"]
        assert repr(restored) == repr(kept)
        assert restored["ema"][0] is ema
    assert repr(overspill.restore(tmp_path, {"log": {"losses": deque([1])}})["log"]) == repr(kept)


@pytest.mark.parametrize("library", [np, torch])
def test_what_was_saved_under_two_names_fills_what_is_given_under_each(tmp_path, library):
    overspill.checkpoint(tmp_path, {"ema": dict.fromkeys("abcd", library.ones(2))})
    given = {"a": library.zeros(2), "b": library.zeros(2), "c": library.zeros(3)}
    overspill.restore(tmp_path, {"ema": given})
    assert [each.tolist() for each in given.values()] == [[1, 1], [1, 1], [0, 0, 0]]
