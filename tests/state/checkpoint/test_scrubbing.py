"""Damage to pages that checkpoints share is healed, and pruning spares the last intact one."""

import os
import subprocess
import sys
import threading
import warnings

import numpy as np
import pytest

import overspill
from overspill import CheckpointError, OverspillWarning
from overspill.memory.hashing import PAGE
from overspill.state.checkpoint import folder as folders
from overspill.state.checkpoint import maintenance


def join():
    for thread in threading.enumerate():
        if thread.name == "overspill-scrub":
            thread.join()


@pytest.fixture
def large(monkeypatch):
    """A few pages count as a large state."""
    monkeypatch.setattr(maintenance, "_SMALL", 0)
    monkeypatch.setattr(maintenance, "_STRIPE", PAGE)
    monkeypatch.setattr(folders, "_BATCH_PAGES", 2)
    yield
    join()


@pytest.fixture
def state():
    return {"frozen": np.ones((6, PAGE), np.uint8), "head": np.zeros(8)}


def save(folder, state, keep):
    """Take a checkpoint, and return its warnings."""
    state["head"] += 1
    with warnings.catch_warnings(record=True, action="always") as caught:
        overspill.checkpoint(folder, state, keep=keep)
    return " ".join(str(each.message) for each in caught)


def spoil(path, place=9):
    with path.open("r+b") as file:
        os.pwrite(file.fileno(), b"x", place)


def intact(folder):
    """Restoring would mark the damage, so this works on links to the files."""
    (copy := folder / "copy").mkdir()
    for path in folder.glob("0*"):
        (copy / path.name).hardlink_to(path)
    numbers = []
    for path in sorted(copy.glob("*.manifest")):
        try:
            overspill.restore(path)
        except CheckpointError:
            continue
        numbers.append(int(path.stem))
    subprocess.run(["rm", "-r", copy], check=True)
    return numbers


def test_a_small_state_is_healed_by_the_next_save_even_if_warnings_are_errors(tmp_path, state):
    save(tmp_path, state, 3)
    spoil(tmp_path / "000001.pages")
    with pytest.raises(OverspillWarning, match=r"000001\.pages is damaged"):
        overspill.checkpoint(tmp_path, state, keep=3)
    np.testing.assert_equal(overspill.restore(tmp_path), state)


@pytest.mark.parametrize("thread", ["finishes", "is killed"])
@pytest.mark.parametrize(("keep", "pages"), [(1, [5]), (2, [0]), (3, [2, 3]), (None, [0, 1])])
def test_damage_is_healed_within_keep_saves(
    tmp_path, large, state, monkeypatch, keep, pages, thread
):
    monkeypatch.setattr(maintenance, "_MAX_SAVES", 4)
    if thread == "is killed":
        monkeypatch.setattr(maintenance, "_scrub", lambda *_: None)
    for page in pages:
        save(folder := tmp_path / str(page), state, keep)
        join()
        spoil(folder / "000001.pages", page * PAGE)
        said = ""
        for _ in range(keep or 4):
            said += save(folder, state, keep)
            join()
        assert "000001.pages is damaged" in said
        np.testing.assert_equal(overspill.restore(folder), state)


def test_a_save_does_not_read_what_the_thread_has(tmp_path, large, state, monkeypatch):
    def counting(to, path, offset, direct):
        read[direct] += len(to)
        return read_into(to, path, offset, direct)

    read_into, read = folders._read_into, {True: 0, False: 0}
    monkeypatch.setattr(folders, "_read_into", counting)
    for _ in range(4):
        assert not save(tmp_path, state, 3)
        join()
    assert read[False] < PAGE
    assert read[True] // PAGE == 12
    assert intact(tmp_path) == [2, 3, 4]


@pytest.mark.parametrize("keep", [2, 3])
def test_pruning_spares_the_last_intact_checkpoint(tmp_path, large, state, keep):
    """The damage comes after its page was read, and only the oldest checkpoint lacks that page."""
    for page in range(keep - 1):
        save(folder := tmp_path / str(page), state, keep)
        state["frozen"] += 1
        for _ in range(keep - 1):
            save(folder, state, keep)
        join()
        spoil(folder / "000002.pages", page * PAGE)
        for _ in range(keep + 1):
            save(folder, state, keep)
            join()
            assert intact(folder)
        assert len(intact(folder)) == len(list(folder.glob("*.manifest"))) == keep


def test_a_process_that_saves_once_finishes_its_reading(tmp_path):
    script = f"""if True:
        import time, numpy, overspill
        from overspill.state.checkpoint import maintenance
        def late(*arguments):
            time.sleep(0.2)
            with open({str(tmp_path / "000001.pages")!r}, "r+b") as file:
                file.seek(33 << 20), file.write(b"x")
            scrub(*arguments)
        scrub, maintenance._scrub = maintenance._scrub, late
        overspill.checkpoint({str(tmp_path)!r}, {{"a": numpy.ones(34 << 20, "u1")}}, keep=2)"""
    subprocess.run([sys.executable, "-c", script], check=True)
    assert (tmp_path / "000001.damaged").exists()


@pytest.mark.usefixtures("large")
def test_the_thread_puts_no_file_into_a_folder_that_is_being_removed(tmp_path, state, monkeypatch):
    def late(*arguments, scrub=maintenance._scrub):
        is_removed.wait()
        scrub(*arguments)

    is_removed = threading.Event()
    monkeypatch.setattr(maintenance, "_scrub", late)
    save(tmp_path, state, 2)
    (tmp_path / "000001.pages").unlink()
    left = set(tmp_path.iterdir())
    is_removed.set()
    join()
    assert set(tmp_path.iterdir()) == left
    save(tmp_path, state, 2)
    np.testing.assert_equal(overspill.restore(tmp_path), state)
