import errno
import hashlib
import json
import os
import signal
import struct
import sys
from pathlib import Path

import numpy as np
import pytest

import overspill
from overspill import CheckpointError, NoRoomError, OverspillWarning, Space
from overspill.memory.hashing import PAGE
from overspill.state.checkpoint import saving

FILES = ["000001.pages", "000002.pages", "000002.manifest"]


def state_of(generation):
    array = np.ones((3, PAGE), np.uint8)
    array[1] = generation
    return {"a": array, "generation": generation}


def generation_in(folder):
    state = overspill.restore(folder)
    assert (state["a"] == state_of(state["generation"])["a"]).all()
    return state["generation"]


@pytest.fixture
def folder(tmp_path):
    for generation in (1, 2):
        overspill.checkpoint(tmp_path, state_of(generation))
    return tmp_path


def at_call(count, act):
    """Call `act` once the checkpoint code has made `count` calls that can change a file."""
    left, ours = [count], str(Path(saving.__file__).parent)
    changers = {"open", "write", "flush", "fsync", "rename", "unlink", "__exit__", "result"}

    def watch(frame, event, function):
        name = function.__name__ if event == "c_call" else frame.f_code.co_name
        caller = frame if event == "c_call" else frame.f_back
        is_ours = event in ("call", "c_call") and caller.f_code.co_filename.startswith(ours)
        if is_ours and name in changers:
            left[0] -= 1
            if left[0] < 0:
                sys.setprofile(None)
                act()

    sys.setprofile(watch)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_kill_at_any_moment_leaves_the_last_checkpoint_whole(folder):
    last, outcomes = 2, set()
    for moment in range(1000):
        if not (child := os.fork()):
            try:
                at_call(moment, lambda: os.kill(os.getpid(), signal.SIGKILL))
                overspill.checkpoint(folder, state_of(last + 1), keep=1)
            finally:
                os._exit(0)
        was_killed = os.waitpid(child, 0)[1] == signal.SIGKILL
        outcomes.add(((found := generation_in(folder)) - last, was_killed))
        last = found
        if not was_killed:
            break
    assert outcomes == {(0, True), (1, True), (1, False)}
    assert len(list(folder.iterdir())) <= 4


def test_a_full_disk_leaves_the_folder_as_it_was(folder, monkeypatch):
    before = {path.name: path.read_bytes() for path in folder.iterdir()}
    open_, full = Path.open, None

    def open_on_a_full_disk(path, mode="r", **options):
        if path.name != full:
            return open_(path, mode, **options)
        path.touch()
        return open_(Path("/dev/full"), "wb")

    monkeypatch.setattr(Path, "open", open_on_a_full_disk)
    for full in ("000003.pages", "000003.unfinished"):  # noqa: B007
        with pytest.raises(NoRoomError, match=r"No space left.*Earlier ones are intact"):
            overspill.checkpoint(folder, state_of(3), keep=1)
        assert {path.name: path.read_bytes() for path in folder.iterdir()} == before

    full = None

    def refuse(_):  # A network file system learns of a full quota this late.
        raise OSError(errno.EDQUOT, os.strerror(errno.EDQUOT))

    monkeypatch.setattr(os, "fsync", refuse)
    with pytest.raises(NoRoomError, match="quota"):
        overspill.checkpoint(folder, state_of(3))
    assert generation_in(folder) == 2


def test_a_state_that_changes_meanwhile_is_not_saved(folder, monkeypatch):
    state, sync = state_of(3), saving._sync
    monkeypatch.setattr(saving, "_sync", lambda file: (state["a"].fill(9), sync(file)))
    with pytest.raises(CheckpointError, match="'a' changed while"):
        overspill.checkpoint(folder, state, keep=1)
    assert generation_in(folder) == 2


@pytest.mark.parametrize("name", FILES)
def test_a_cut_or_changed_file_is_refused_by_name_and_nothing_is_overwritten(folder, name):
    whole, random = (folder / name).read_bytes(), np.random.default_rng(0)
    places = [0, 8, 12, 16, 23, 24, *random.integers(min(len(whole), PAGE), size=6), len(whole) - 1]
    for place in places:
        flipped = whole[:place] + bytes([whole[place] ^ 16]) + whole[place + 1 :]
        for damaged in (whole[:place], flipped):
            (folder / name).write_bytes(damaged)
            with pytest.raises(CheckpointError, match=name):
                overspill.restore(folder, {"a": (mine := np.zeros((3, PAGE), np.uint8))})
            assert not mine.any()


def test_a_damaged_space_is_refused_and_leaves_nothing(rig, tmp_path):
    with rig.space(1) as space:
        space.array(PAGE, "int16", name="grid").numpy()[:] = 1
        space.checkpoint(tmp_path)
    with (tmp_path / "000001.pages").open("r+b") as file:
        os.pwrite(file.fileno(), b"x", PAGE + 5)
    with pytest.raises(
        CheckpointError, match=r"byte 262,144 of .*000001.pages.* part of 'space.grid'"
    ):
        Space.restore(tmp_path, "2MiB", device=rig.device)


@pytest.mark.parametrize("name", FILES)
def test_the_next_checkpoint_does_not_build_on_a_cut_file(folder, name):
    os.truncate(folder / name, 100)
    with pytest.warns(OverspillWarning, match=name):
        overspill.checkpoint(folder, state_of(2), keep=1)
    assert generation_in(folder) == 2


def spoil(path, place):
    with path.open("r+b") as file:
        os.pwrite(file.fileno(), b"x", place)


def test_rot_that_was_found_is_not_built_on(folder):
    spoil(folder / "000002.pages", 9)
    with pytest.raises(CheckpointError, match="Try number 1"):
        overspill.restore(folder)
    with pytest.warns(OverspillWarning, match="000002.pages is damaged"):
        assert overspill.checkpoint(folder, state_of(2), keep=2).written_bytes == 3 * PAGE
    assert overspill.checkpoint(folder, state_of(2), keep=2).written_bytes == 0
    assert generation_in(folder) == 2
    assert not list(folder.glob("000002.*"))


def test_a_full_checkpoint_needs_no_earlier_file(folder):
    spoil(folder / "000001.pages", 9)
    assert overspill.checkpoint(folder, state_of(2), full=True).written_bytes == 3 * PAGE
    assert generation_in(folder) == 2


def test_a_number_that_is_used_again_spares_a_linked_copy(folder, tmp_path_factory):
    copy = tmp_path_factory.mktemp("copy")
    for path in folder.iterdir():
        (copy / path.name).hardlink_to(path)
    (folder / "000002.manifest").rename(folder / "000002.unfinished")
    overspill.checkpoint(folder, state_of(7))
    assert (generation_in(folder), generation_in(copy)) == (7, 2)


def test_a_damaged_version_is_not_taken_for_a_newer_one(folder):
    spoil(folder / "000002.manifest", 9)
    with pytest.raises(CheckpointError, match="does not match its checksum"):
        overspill.restore(folder)
    with pytest.warns(OverspillWarning, match="000002.manifest is damaged"):
        overspill.checkpoint(folder, state_of(3))
    assert generation_in(folder) == 3


def test_a_newer_version_is_neither_read_nor_built_on(folder):
    body = b"OVSPCKPT" + struct.pack("<I", 2) + bytes(PAGE)
    (folder / "000003.manifest").write_bytes(body + hashlib.sha256(body).digest())
    for attempt in (overspill.restore, lambda path: overspill.checkpoint(path, {}, keep=1)):
        with pytest.raises(CheckpointError, match=r"000003.manifest has format version 2.*Upgrade"):
            attempt(folder)
    assert overspill.restore(folder, number=2)["generation"] == 2


def forge(folder, change):
    """Change the last manifest, and give it a checksum that is right."""
    path = folder / "000002.manifest"
    data = path.read_bytes()
    _, _, length, _ = struct.unpack_from("<8sIIQ", data)
    fields = json.loads(data[24 : 24 + length])
    table = np.frombuffer(data[24 + length : -32], "<u8").reshape(-1, 6).copy()
    change(fields, fields["state"]["a"]["parts"][0], table)
    text = json.dumps(fields).encode()
    body = struct.pack("<8sIIQ", b"OVSPCKPT", 1, len(text), len(table)) + text + table.tobytes()
    path.write_bytes(body + hashlib.sha256(body).digest())


@pytest.mark.parametrize(
    "change",
    [
        lambda _, part, __: part["items"][0].update(shape=[1 << 40]),
        lambda _, part, __: part["items"][0].update(shape=[1 << 60, 1 << 60]),
        lambda _, part, __: part["items"][0].update(shape=[-3, -PAGE]),
        lambda _, part, __: part["items"][0].update(shape=[3.0, PAGE]),
        lambda _, part, __: part["items"][0].update(dtype="V1000000000"),
        lambda _, part, __: part["items"][0].update(dtype="O", itemsize=8, shape=[3, PAGE // 8]),
        lambda _, part, __: part["items"][0].update(axes=[0, 0]),
        lambda _, part, __: part["items"][0].update(axes=[1, 0]),
        lambda _, part, __: part["items"][0].update(library="pickle"),
        lambda _, part, __: part["items"][0].pop("name"),
        lambda _, part, __: part.update(values={"item": "b"}),
        lambda _, part, __: part.update(values={"eval": "1"}),
        lambda _, part, __: part.update(layouts={"a": [[1], 0, ""]}),
        lambda _, part, __: part.update(layouts={"a": [[1 << 60, 1], 0, ""]}),
        lambda _, part, __: part.update(layouts={"a": [[1, 3]]}),
        lambda fields, *_: fields.update(state=[]),
        lambda fields, *_: fields.update(seed="00"),
        lambda fields, *_: fields.update(number=1),
        lambda fields, *_: fields["state"]["a"].update(parts=[]),
        lambda fields, *_: fields["state"]["(random)"]["parts"][0].update(values={"dict": []}),
        lambda _, __, table: table[:, 5].fill(0),
        lambda _, __, table: table[:1, 5].fill(1 << 40),
        lambda _, __, table: table[:1, 5].fill((1 << 64) - 1),
        lambda _, __, table: table[:1, 4].fill(9),
    ],
)
def test_a_manifest_that_lies_is_refused(folder, change):
    forge(folder, lambda *_: None)
    assert generation_in(folder) == 2
    forge(folder, change)
    with pytest.raises(CheckpointError, match=r"Checkpoint 2 of .* is damaged.*Try number 1"):
        overspill.restore(folder)
