import json
import math
import random
import subprocess
import sys
from collections import Counter, OrderedDict, defaultdict, namedtuple
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import overspill
from overspill import ArgumentError, CheckpointError, Space
from overspill.memory.hashing import PAGE
from overspill.state.job import items, schema

RECORD = np.dtype([("id", "i8"), ("where", "f4", (3,)), ("tag", "S2")], align=True)


def fill(array, seed=0):
    bytes_ = array.reshape(-1).view("uint8")
    bytes_.numpy()[:] = np.random.default_rng(seed).integers(256, size=bytes_.size, dtype=np.uint8)
    return array


def contents(space):
    arrays = (space[name] for name in space)
    return [(a.name, a.dtype, a.shape, a.page_size, a.numpy().tobytes()) for a in arrays]


def test_a_space_is_restored_under_another_budget_and_on_the_other_back_end(rig, tmp_path):
    with rig.space(2) as space:
        fill(space.array((5, 300_001), "float32", name="grid", page_size="4MiB"))
        fill(space.array(7, "bfloat16", name="a.b/<é>\n"))
        fill(space.array(1000, RECORD, name="records"))
        space.array((0, 3), "int8", name="empty")
        space.array((), "complex128", name="one")
        nameless = space.array(4, "int8")
        space["grid"][:1].prefetch()
        rig.add(space["grid"], 1, rig.backend.new_stream())
        space.checkpoint(tmp_path / "new/folder")
        expected = contents(space)
    for device, budget in ((rig.device, "64MiB"), ("cpu", "2MiB")):
        with Space.restore(tmp_path / "new/folder", budget, device=device) as restored:
            assert contents(restored) == expected
            restored.checkpoint(tmp_path / device)
    with Space.restore(tmp_path / "cpu", "4MiB", device=rig.device) as back:
        assert contents(back) == expected
        assert overspill.restore(tmp_path / "cpu", {"space": back}) == {"space": back}
    del nameless


def test_later_checkpoints_write_only_what_changed_and_each_restores(rig, tmp_path):
    with rig.space(1) as space:
        array, history = fill(space.array((12, PAGE), "uint8", name="a")), []
        for rows in ([], [], [3], [0, 1, 11]):
            for row in rows:
                rig.add(array[row, 17:18], 1)
            info = space.checkpoint(tmp_path)
            history.append(contents(space))
            due = len(rows) * PAGE if info.number > 1 else 12 * PAGE
            assert (info.number, info.total_bytes) == (len(history), 12 * PAGE)
            assert (
                info.written_bytes == (tmp_path / f"{info.number:06}.pages").stat().st_size == due
            )
    for number, expected in enumerate(history, 1):
        with Space.restore(tmp_path, "2MiB", number=number, device=rig.device) as restored:
            assert contents(restored) == expected


def test_a_random_history_restores_whatever_is_pruned(tmp_path, monkeypatch):
    monkeypatch.setattr("overspill.state.job.pages.BATCH_BYTES", 2 * PAGE)
    choose, state, history = random.Random(0), {}, {}
    for _ in range(30):
        for name in choose.sample("abc", 2):
            old, size = state.pop(name, np.empty(0, np.uint8)), choose.randrange(5 * PAGE)
            size = choose.choice([size, size - size % PAGE, len(old), len(old) + 1, None])
            if size is not None:
                state[name] = np.append(old[:size], np.zeros(max(0, size - len(old)), np.uint8))
                state[name][choose.randrange(size + 1) :][:9] += 1
        info = overspill.checkpoint(tmp_path, state, keep=choose.choice([None, None, 1, 3]))
        history[info.number] = {name: array.tobytes() for name, array in state.items()}
        for path in tmp_path.glob("*.manifest"):
            restored = overspill.restore(path)
            assert {k: array.tobytes() for k, array in restored.items()} == history[int(path.stem)]


def test_pruning_frees_the_disk_but_spares_a_linked_copy(tmp_path):
    def on_disk():
        return sum(path.stat().st_blocks * 512 for path in folder.glob("*.pages"))

    folder, state = tmp_path / "a", {"a": np.ones((16, PAGE), np.uint8)}
    overspill.checkpoint(folder, state)
    subprocess.run(["cp", "-al", folder, tmp_path / "copy"], check=True)
    state["a"][2:] = 2
    overspill.checkpoint(folder, state, keep=1)
    assert overspill.restore(tmp_path / "copy")["a"].all()
    (tmp_path / "copy/000001.pages").unlink()
    overspill.checkpoint(folder, state, keep=1)
    assert sorted(path.name for path in folder.iterdir()) == [
        *("000001.pages", "000002.pages", "000003.manifest", "lock")
    ]
    probe = ["fallocate", "--punch-hole", "-l", "4096", tmp_path / "copy/000001.manifest"]
    if subprocess.run(probe).returncode:
        pytest.skip("this file system cannot make holes")
    assert on_disk() < 17 * PAGE


SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.binary()


@given(
    st.recursive(
        SCALARS,
        lambda inner: st.one_of(
            st.lists(inner),
            st.lists(inner).map(tuple),
            st.dictionaries(SCALARS | st.tuples(st.integers()), inner),
            st.dictionaries(st.sampled_from(["item", "tuple"]), inner).map(OrderedDict),
        ),
        max_leaves=8,
    )
)
def test_plain_values_come_back_as_they_were(value):

    text = json.dumps(schema.encode_value(value, "", lambda *_: None), allow_nan=False)
    assert repr(schema.decode_value(json.loads(text), {})) == repr(value)


def test_arrays_scalars_and_random_state_come_back(tmp_path):
    def draw(state):
        own = [state[key].random() for key in ("python", "numpy", "legacy")]
        return [*own, random.gauss(0, 1), np.random.standard_normal()]

    def generators():
        legacy = np.random.RandomState()
        return {"python": random.Random(), "numpy": np.random.default_rng(), "legacy": legacy}

    arrays = [np.arange(12).reshape(3, 4).T, np.array(["é", "bc"]), np.array(2, ">i2")]
    plain = {"arrays": arrays, "others": (np.float32(0.1), Counter("aab"), {1}, -math.inf)}
    plain["defaults"] = [defaultdict(int, a=1), defaultdict(list)]
    draw(state := generators())
    overspill.checkpoint(tmp_path, state | plain)
    expected = draw(state)
    restored = overspill.restore(tmp_path, generators() | {"others": object()})
    assert draw(restored) == expected
    assert repr({key: restored[key] for key in plain}) == repr(plain)


def test_an_array_of_the_right_shape_is_filled_in_place(tmp_path):
    overspill.checkpoint(tmp_path, {name: np.arange(6.0) for name in "abc"})
    state = {"a": np.zeros(12)[::2], "b": np.zeros(5), "c": np.broadcast_to(0.0, 6)}
    restored = overspill.restore(tmp_path, state)
    assert [restored[name] is state[name] for name in "abc"] == [True, False, False]
    assert all((restored[name] == np.arange(6)).all() for name in "abc")


def test_an_integer_of_any_length_comes_back(tmp_path):
    overspill.checkpoint(tmp_path, state := {"n": 3**20000, "list": [-(3**20000)]})
    assert (overspill.restore(tmp_path) == state) is True


@pytest.mark.parametrize("kind", ["MT19937", "PCG64", "Philox", "SFC64"])
def test_numpy_gets_its_bit_generator_back(tmp_path, kind):
    def state():
        make = getattr(np.random, kind)
        return {"new": np.random.Generator(make()), "old": np.random.RandomState(make())}

    def draw(state):
        return [np.random.standard_normal(), *(each.random() for each in state.values())]

    original = np.random.get_bit_generator()
    try:
        np.random.set_bit_generator(getattr(np.random, kind)())
        draw(first := state())
        overspill.checkpoint(tmp_path, first)
        expected = draw(first)
        np.random.set_bit_generator(np.random.PCG64DXSM())
        assert draw(overspill.restore(tmp_path, state())) == expected
        with pytest.raises(ArgumentError, match=f"PCG64DXSM.*and was .*{kind}"):
            overspill.restore(tmp_path, {"new": np.random.Generator(np.random.PCG64DXSM())})
    finally:
        np.random.set_bit_generator(original)


def test_arrays_that_share_memory_each_get_their_own_contents(tmp_path):
    kept = {name: np.arange(4.0) + 10 * n for n, name in enumerate("abcdefg")}
    overspill.checkpoint(tmp_path, kept)
    line, grid = np.zeros(6), np.zeros((4, 2))
    state = {"a": line[:4], "b": line[:4], "c": line[:1:-1], "d": grid[:, 0], "e": grid[:, 1]}
    repeating = np.lib.stride_tricks.as_strided(np.zeros(1), (4,), (0,))
    state |= {"f": grid[:, 1], "g": repeating}
    restored = overspill.restore(tmp_path, state)
    np.testing.assert_equal(restored, kept)
    assert [name for name in kept if restored[name] is state[name]] == ["a", "d", "e"]


@pytest.mark.parametrize("shape", [(1031, 1021), (1, 2, 513, 1021)])
def test_a_strided_array_is_copied_only_where_a_batch_needs_it(tmp_path, monkeypatch, shape):
    def counting(spec, part):
        index, offset = covering(spec, part)
        copied.append(array[index].nbytes)
        return index, offset

    covering, copied = items.covering_block, []
    monkeypatch.setattr(items, "covering_block", counting)
    monkeypatch.setattr("overspill.state.job.pages.BATCH_BYTES", PAGE)
    array = np.asfortranarray(np.arange(math.prod(shape), dtype=np.int32).reshape(shape))
    overspill.checkpoint(tmp_path, {"a": array})
    overspill.restore(tmp_path, {"a": (mine := np.zeros_like(array))})
    assert (mine == array).all()
    assert sum(copied) < 9 * array.nbytes  # each way hashes twice, and copies once


def test_a_space_in_a_state_keeps_the_arrays_that_fit(rig, tmp_path):
    with rig.space(2) as space, rig.space(2) as other:
        for name in ("same", "reshaped", "new"):
            fill(space.array(9, "int16", name=name))
        overspill.checkpoint(tmp_path, {"space": space, "step": 3})
        same = other.array(9, "int16", name="same")
        other.array(10, "int16", name="reshaped")
        assert overspill.restore(tmp_path, {"space": other}) == {"space": other, "step": 3}
        assert (contents(other), other["same"]) == (contents(space), same)
        assert overspill.restore(tmp_path) == {"step": 3}


def test_an_array_with_data_and_no_name_is_not_left_out(rig, tmp_path):
    with rig.space(2) as space:
        named, nameless = space.array(4, "int8", name="a"), space.array(9 * PAGE, "int8")
        rig.add(nameless[-1:], 1)
        with pytest.raises(ArgumentError, match=r"shape \(2359296,\) with data but no name"):
            space.checkpoint(tmp_path / "new")
        assert not (tmp_path / "new").exists()
        migration = overspill.Migration(tmp_path.parent / "none.sock")
        with pytest.raises(ArgumentError, match="no name"):
            migration.step({"space": space})
        overspill.checkpoint(tmp_path, {"space": space, "own": nameless})
        assert overspill.restore(tmp_path)["own"][-1] == 1
        cycle = [nameless]
        cycle.append(cycle)
        del nameless, cycle
        assert space.checkpoint(tmp_path).total_bytes == named.nbytes


@pytest.mark.parametrize("hold", [lambda a: a, lambda a: a[1:], lambda a: a.numpy()])
def test_an_array_that_the_program_holds_is_not_replaced(tmp_path, hold):
    with Space("4MiB", device="cpu") as space, Space("4MiB", device="cpu") as other:
        fill(space.array(4, "float32", name="a"))
        space.checkpoint(tmp_path)
        held = hold(other.array(4, "float64", name="a"))
        with pytest.raises(ArgumentError, match=r"'a' is float64 \(4,\), and was float32"):
            overspill.restore(tmp_path, {"space": other})
        del held
        with other.use(writes=other["a"]):
            pass
        overspill.restore(tmp_path, {"space": other})
        assert contents(other) == contents(space)


def test_what_was_never_saved_is_refused(tmp_path):
    with Space("4MiB", device="cpu") as space:
        overspill.checkpoint(tmp_path, {"space": space, "step": 7, "a": np.ones(2)})
        with pytest.raises(ArgumentError, match="No 'steps' was saved, but only 'space', 'step'"):
            overspill.restore(tmp_path, {"a": (mine := np.zeros(2)), "steps": 0})
        space.array(4, "int8", name="later")
        with pytest.raises(ArgumentError, match="'later' is only in this one"):
            overspill.restore(tmp_path, {"a": mine, "space": space})
    assert not mine.any()


def test_arrays_keep_their_strides(tmp_path):
    grid = np.arange(24.0).reshape(2, 3, 4)
    arrays = [grid.T, grid[:, ::-1, ::2], np.broadcast_to(grid[0, 0], (5, 4))]
    arrays.append(np.ones((3, 2), RECORD).T)
    overspill.checkpoint(tmp_path, {"a": arrays})
    restored = overspill.restore(tmp_path)["a"]
    np.testing.assert_equal(restored, arrays)
    assert [each.strides for each in restored] == [each.strides for each in arrays]


def _endless():
    (endless := []).append(endless)
    return endless


@pytest.mark.parametrize(
    ("state", "options", "message"),
    [
        ([1], {}, "is a dictionary"),
        ({1: 2}, {}, "is a dictionary"),
        ({"a": {"b": print}}, {}, "'a.b', which is a builtin.*nothing is pickled"),
        ({"a": np.array([None])}, {}, "do not describe it"),
        ({"a": namedtuple("Point", "x")(1)}, {}, "which is a Point"),
        ({"a": defaultdict(lambda: 1)}, {}, "which is a defaultdict"),
        ({"a": random.SystemRandom()}, {}, "which is a SystemRandom"),
        ({"a": np.ones(1, "i1,i1").view(np.recarray)}, {}, "do not describe it"),
        ({"a": _endless()}, {}, "nested without end"),
        ({"a.b": np.ones(1), "a": {"b": np.ones(1)}}, {}, "Two things would be named 'a.b'"),
        ({}, {"keep": 0}, "from 1 up"),
        ({}, {"path": ""}, "no path"),
        ({}, {"path": __file__}, "Cannot write a checkpoint"),
    ],
)
def test_what_cannot_be_saved_is_refused_before_anything_is_written(
    tmp_path, state, options, message
):
    with pytest.raises(ArgumentError, match=message):
        overspill.checkpoint(**{"path": tmp_path / "new", "state": state} | options)
    assert not (tmp_path / "new").exists()


def test_a_wrong_restore_is_refused(tmp_path):
    with pytest.raises(CheckpointError, match=r"no checkpoint in .*: It holds none"):
        overspill.restore(tmp_path)
    with pytest.raises(CheckpointError, match="No such file"):
        Space.restore(tmp_path / "missing", device="cpu")
    overspill.checkpoint(tmp_path, {"rng": random.Random()})
    for attempt, message in [
        (lambda: overspill.restore(tmp_path, number=2), "Its first is 1, and its last 1"),
        (lambda: overspill.restore(tmp_path, number="1"), "number="),
        (lambda: overspill.restore(tmp_path, {"rgn": random.Random()}), "but only 'rng'"),
        (lambda: overspill.restore(tmp_path, {"rng": 4}), "was saved as 'generator'"),
        (
            lambda: overspill.restore(tmp_path, {"rng": np.random.default_rng()}),
            "was random.Random",
        ),
        (lambda: Space.restore(tmp_path, device="cpu"), "holds 0 spaces"),
    ]:
        with pytest.raises(overspill.OverspillError, match=message):
            attempt()


def test_version_1_opens():
    """The folder stays as it is for good. Its second checkpoint takes a page from its first."""
    folder = Path(__file__).with_name("version_1")
    for number in (1, 2):
        with Space("2MiB", device="cpu") as space:
            state = overspill.restore(folder, {"space": space}, number=number)
            assert space["steady"].numpy().tolist() == [[0, 1, 2], [3, 4, 5]]
            assert space["changing"].numpy().tolist() == [number * 1.5] * 5
            assert space["changing"].dtype == ml_dtypes.bfloat16
        assert state["values"] == {"step": number, (1, "é"): [b"\0", -math.inf, None]}
        assert state["tensor"].tolist() == [1.0, 2.0]
        assert random.random() == random.Random(7).random()


def test_a_space_needs_no_pytorch(tmp_path):
    script = f"""if True:
        import sys, overspill
        (space := overspill.Space("2MiB", device="cpu")).array(3, "int8", name="a")
        overspill.checkpoint({str(tmp_path)!r}, {{"space": space}})
        assert list(overspill.Space.restore({str(tmp_path)!r}, device="cpu")) == ["a"]
        assert "torch" not in sys.modules"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_space_writes_every_page_when_told_to(tmp_path):
    with overspill.Space("4MiB", device="cpu") as space:
        space.array(100, "uint8", name="a")
        written = [space.checkpoint(tmp_path, full=full).written_bytes for full in (0, 0, 1)]
    assert written == [100, 0, 100]
