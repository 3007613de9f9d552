"""These tests run both sides in one process, and so with one random state."""

import contextlib
import os
import socket
import ssl
import struct
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import overspill
from overspill import (
    ArgumentError,
    HandoverError,
    Migration,
    MigrationError,
    OverspillWarning,
    PauseError,
)
from overspill.memory.hashing import PAGE
from overspill.policy.paging import precopy
from overspill.state.job.adapters import ObjectAdapter
from overspill.state.migration import sender, source
from overspill.state.migration.protocol import MessageChannel
from overspill.state.migration.transport import MigrationEndpoint

SECRET = "correct horse battery"


@pytest.fixture
def path(tmp_path_factory):
    return str(tmp_path_factory.mktemp("s") / "job.sock")


@pytest.fixture
def port():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        return taken.getsockname()[1]


@pytest.fixture
def receive():
    with ThreadPoolExecutor(1) as pool:
        yield lambda *arguments, **options: pool.submit(overspill.receive, *arguments, **options)


def run(migration, state, step=lambda: None):
    """Return how many steps the job took meanwhile."""
    with migration:
        for steps in range(100_000):
            if migration.step(state):
                return steps
            step()
            time.sleep(0.002)
    pytest.fail("it never moved")


def noise(pages, seed=0):
    return np.random.default_rng(seed).integers(256, size=(pages, PAGE), dtype=np.uint8)


def test_a_space_moves_while_kernels_write_to_it(rig, path, receive, monkeypatch):
    # There are more batches than buffers.
    monkeypatch.setattr("overspill.state.job.pages.BATCH_BYTES", PAGE)
    monkeypatch.setattr(precopy, "_MARGIN", 0)  # It stops only after three rounds.

    def step():
        rig.add(array[state["step"] % 24, :9], 1, stream)
        expected[state["step"] % 24, :9] += 1
        state["step"] += 1
        if "passing" in here:
            del here["passing"]

    with rig.space(1) as here, overspill.Space("4MiB", device="cpu") as there:
        array, stream = here.array((24, PAGE), "uint8", name="a"), rig.backend.new_stream()
        overspill.copy(array, expected := noise(24))
        here.array(0, "int8", name="passing")
        arrival, state = receive(path, {"space": there}), {"space": here, "step": 0}
        steps = run(migration := Migration(path, max_pause=60), state, step)
        assert arrival.result() == {"space": there, "step": steps}
        assert (there["a"].numpy() == expected).all()
        assert list(there) == ["a"]
    progress = migration.progress
    assert steps >= 3
    assert progress.total_bytes == progress.dirty_bytes[0] == 24 * PAGE
    assert progress.sent_bytes == sum(progress.dirty_bytes)
    assert progress.pause_seconds > 0
    assert migration.step({})
    assert not os.path.lexists(path)


def test_a_space_arrives_on_each_back_end(rig, path):
    def leave():
        with Migration(path) as migration:
            migration.stop_and_copy({"space": here})

    with rig.space(1) as there, overspill.Space("4MiB", device="cpu") as here:
        here.array((20, PAGE), "uint8", name="a").numpy()[:] = noise(20)
        (thread := threading.Thread(target=leave)).start()
        overspill.receive(path, {"space": there})
        thread.join()
        assert (there["a"].numpy() == noise(20)).all()


@pytest.mark.parametrize("seed", range(3))
def test_arrays_may_grow_shrink_come_and_go_meanwhile(path, receive, monkeypatch, seed):
    monkeypatch.setattr("overspill.state.job.pages.BATCH_BYTES", PAGE)
    random = np.random.default_rng(seed)
    state = {name: noise(8, n).ravel() for n, name in enumerate("abc")}

    def step():
        name, size = random.choice(list("abcd")), random.integers(9 * PAGE)
        old = state.pop(name, np.empty(0, np.uint8))
        if random.random() < 0.8:
            state[name] = np.append(old[:size], np.ones(max(0, size - len(old)), np.uint8))
            state[name][random.integers(size + 1) :][:9] += 1

    arrival = receive(path)
    with monkeypatch.context() as rounds:  # It takes several before it may stop.
        rounds.setattr(precopy, "_MARGIN", 0)
        run(Migration(path, max_pause=60), state, step)
    np.testing.assert_equal(arrival.result(), state)


def test_what_the_destination_has_is_not_sent(path, receive):
    mine, theirs = noise(8), noise(8)
    theirs[5, 0] += 1
    arrival = receive(path, {"a": theirs})
    run(migration := Migration(path, max_pause=60), {"a": mine})
    assert arrival.result()["a"] is theirs
    assert (theirs == mine).all()
    assert migration.progress.sent_bytes == PAGE


def test_a_job_that_cannot_converge_is_refused_early_and_may_stop_and_copy(
    path, receive, monkeypatch
):
    monkeypatch.setattr("overspill.state.job.pages.BATCH_BYTES", PAGE)
    monkeypatch.setattr(sender.MigrationSender, "bytes_per_second", property(lambda _: 16.0 * PAGE))
    monkeypatch.setattr(precopy, "_ENOUGH_BYTES", 0)
    arrival, state = receive(path), {"a": noise(64)}
    with Migration(path, max_pause=1) as migration:
        for _ in range(3):
            assert not migration.step(state)
            state["a"] += 1
        for _ in range(2):
            with pytest.raises(
                PauseError, match=r"about 4 s.*each of its steps changes 16"
            ) as error:
                migration.step(state)
        assert error.value.needed_seconds == 4
        assert not arrival.done()
        migration.stop_and_copy(state)
    assert (arrival.result()["a"] == noise(64) + np.uint8(3)).all()


def test_a_tiny_first_round_is_no_reason_to_refuse(path, receive, monkeypatch):
    def rate(sender):
        return 1e9 if sender.sent_bytes > PAGE else 1.0

    monkeypatch.setattr(sender.MigrationSender, "bytes_per_second", property(rate))
    arrival, state = receive(path, {"a": noise(4)}), {"a": noise(4), "tiny": np.ones(1)}
    run(Migration(path, max_pause=60), state, lambda: np.add(state["a"], 1, out=state["a"]))
    np.testing.assert_equal(arrival.result(), state)


@pytest.mark.parametrize("failing", ["connect", "send"])
def test_any_error_in_the_sending_thread_reaches_the_job(path, monkeypatch, failing):
    monkeypatch.setattr(
        {"connect": MigrationEndpoint, "send": MessageChannel}[failing],
        failing,
        lambda *_, **__: 1 / 0,
    )
    listener = socket.create_server(path, family=socket.AF_UNIX)
    with listener, pytest.raises(MigrationError, match=r"ZeroDivisionError.*The job stays here"):
        Migration(path).stop_and_copy({"a": 1})


def test_a_stop_that_takes_too_long_is_given_up_and_the_job_goes_on(path, receive, monkeypatch):
    class Slow:
        state_dict = dict

        def load_state_dict(self, _):
            stops.append(state["step"])
            while len(stops) == 1 and state["step"] < stops[0] + 3:
                time.sleep(0.001)

    stops, state = [], {"slow": Slow(), "step": 0}
    arrival = receive(path, {"slow": Slow()})
    waits = iter([lambda *_: False, source.arrives_by])
    monkeypatch.setattr(source, "arrives_by", lambda *arguments: next(waits)(*arguments))
    run(Migration(path, max_pause=60), state, lambda: state.update(step=state["step"] + 1))
    assert len(stops) == 2
    assert arrival.result()["step"] == state["step"] >= stops[0] + 3


def test_a_break_at_any_message_leaves_at_most_one_side_running(path, receive, monkeypatch):
    send, outcomes = MessageChannel.send, []

    def send_or_break(channel, kind, *arguments, **fields):
        left[0] -= 1
        if left[0] < 0:
            channel._connection.sendall(b"\1")
            channel.interrupt()
        send(channel, kind, *arguments, **fields)

    monkeypatch.setattr(MessageChannel, "send", send_or_break)
    monkeypatch.setattr(sender, "_KEEPALIVE_SECONDS", 60)
    while ("moved", "runs") not in outcomes:
        left, arrival, state = [len(outcomes)], receive(path, {"a": noise(2, 1)}), {"a": noise(2)}
        try:
            with Migration(path) as migration:
                migration.stop_and_copy(state)
            here = "moved"
        except (MigrationError, HandoverError) as error:
            here = "runs" if isinstance(error, MigrationError) else "waits"
        there = {type(None): "runs", HandoverError: "waits"}.get(type(arrival.exception()), "ends")
        if there != "ends":
            arrived = arrival.result() if there == "runs" else arrival.exception().state
            assert (arrived["a"] == noise(2)).all()
        assert (state["a"] == noise(2)).all()
        outcomes.append((here, there))
    assert list(dict.fromkeys(outcomes)) == [
        ("runs", "ends"),
        ("runs", "waits"),
        ("waits", "waits"),
        ("waits", "runs"),
        ("moved", "runs"),
    ]


def test_a_page_that_arrives_wrong_is_caught_before_the_source_lets_go(path, receive, monkeypatch):
    send = MessageChannel.send

    def spoil(channel, kind, *payload, **fields):
        if kind == "pages":
            payload[0][-1] ^= 1
        send(channel, kind, *payload, **fields)

    monkeypatch.setattr(MessageChannel, "send", spoil)
    arrival = receive(path)
    with pytest.raises(MigrationError, match="'a' is not on the destination what it is"):
        run(Migration(path, max_pause=60), {"a": noise(3)})
    assert isinstance(arrival.exception(), MigrationError)


def test_each_side_learns_why_the_other_gave_up(path, receive, monkeypatch):
    stateful = type("S", (), {"state_dict": dict, "load_state_dict": id})()
    arrival = receive(path)
    with pytest.raises(MigrationError, match=f"gave up: 'x' was saved as '{ObjectAdapter.kind}'"):
        run(Migration(path), {"x": stateful})
    assert isinstance(arrival.exception(), ArgumentError)

    arrival = receive(path)
    with Migration(path) as migration:
        while not migration._sender.round_trip:
            time.sleep(0.001)
    assert "The source gave up: The migration was closed" in str(arrival.exception())
    with pytest.raises(MigrationError, match="closed"):
        migration.step({})

    monkeypatch.setattr(sender, "VERSION", 2)
    arrival = receive(path)
    with pytest.raises(MigrationError, match="version 2 of the protocol"):
        run(Migration(path), {})


def test_silence_and_absence_end_it_but_a_long_step_does_not(path, receive, monkeypatch):
    with pytest.raises(MigrationError, match="Nobody answers"):
        run(Migration(path, timeout=0.05), {})
    mute = socket.create_server(path, family=socket.AF_UNIX)
    with mute, pytest.raises(MigrationError, match=r"silent for 0\.05 s"):
        run(Migration(path, timeout=0.05), {})
    pings, send = threading.Semaphore(0), MessageChannel.send
    monkeypatch.setattr(sender, "_KEEPALIVE_SECONDS", 0.001)
    monkeypatch.setattr(MessageChannel, "send", lambda *a, **k: (send(*a, **k), pings.release()))
    arrival = receive(path)  # It replaces the socket that was left behind.
    with Migration(path) as migration:
        assert all(pings.acquire(timeout=60) for _ in range(20))
        migration.stop_and_copy({"a": 1})
    assert arrival.result() == {"a": 1}


def test_over_tcp_only_one_with_the_secret_gets_in(port, receive, monkeypatch):
    pytest.importorskip("cryptography")
    address = f"127.0.0.1:{port}"
    monkeypatch.setenv("OVERSPILL_SECRET", f"\ufeff{SECRET}\r\n")
    with pytest.warns(OverspillWarning, match="did not show that it has the secret") as warned:  # noqa: PT031
        arrival = receive(address)
        with pytest.raises(MigrationError, match="Give both the same secret"):
            run(Migration(address, secret=SECRET.upper()), {"a": 0})
        with socket.create_connection(("127.0.0.1", port)) as plain:
            MessageChannel(plain, "").send("hello", version=1, seed="00" * 32)
            with contextlib.suppress(ConnectionError):
                assert b"done" not in plain.recv(99)
        with _tls_without_a_certificate(port) as anonymous, pytest.raises(OSError, match="cert"):
            anonymous.recv(1)
        run(Migration(f" tcp://{address}\n", secret=SECRET, max_pause=60), {"a": noise(9)})
        assert (arrival.result()["a"] == noise(9)).all()
    assert len(warned) == 3


def _tls_without_a_certificate(port):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    return context.wrap_socket(socket.create_connection(("127.0.0.1", port)))


def test_another_users_socket_is_no_destination(path, monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    theirs = socket.create_server(path, family=socket.AF_UNIX)
    with theirs, pytest.raises(MigrationError, match="Run both as one user"):
        run(Migration(path), {})


@pytest.mark.parametrize(
    "speak",
    [
        lambda channel: channel._connection.sendall(struct.pack("<IQ", 2, 1 << 60) + b"{}"),
        lambda channel: channel._connection.sendall(struct.pack("<IQ", 2, 0) + b"[]"),
        lambda channel: channel.send("commit"),
        lambda channel: channel.send("finish", sums={}),
        lambda channel: channel.send("layout", state={"a": {}}),
        lambda channel: channel.send("pages", runs=[["a", 0, 0]]),
    ],
)
def test_a_message_that_is_wrong_ends_it(path, receive, speak):
    arrival = receive(path)
    with socket.socket(socket.AF_UNIX) as connection:
        while connection.connect_ex(path):
            time.sleep(0.001)
        (channel := MessageChannel(connection, "")).send("hello", version=1, seed="00" * 32)
        speak(channel)
        with pytest.raises(MigrationError, match="does not speak Overspill's protocol"):
            arrival.result()


@pytest.mark.parametrize(
    ("address", "options", "message"),
    [
        ("127.0.0.1:9", {}, "TCP needs a secret"),
        ("127.0.0.1:9", {"secret": "short"}, "at least 16"),
        ("127.0.0.1:99999", {"secret": SECRET}, "no port"),
        ("127.0.0..1:9", {"secret": SECRET}, "no host"),
        ("somewhere", {}, "no address"),
        ("http://127.0.0.1/x", {}, "no address"),
        (None, {}, "no address"),
        ("/" + "x" * 200, {}, "at most 107"),
        ("./a", {"timeout": 0}, "positive number"),
        ("./a", {"timeout": float("nan")}, "positive number"),
    ],
)
def test_a_bad_endpoint_is_refused_on_both_sides(address, options, message, monkeypatch):
    monkeypatch.delenv("OVERSPILL_SECRET", raising=False)
    for side in (Migration, overspill.receive):
        with pytest.raises(ArgumentError, match=message):
            side(address, **options)


def test_a_file_in_the_sockets_place_is_left_alone(path):
    with open(path, "w") as file:  # noqa: PTH123
        file.write("mine")
    with pytest.raises(ArgumentError, match="Cannot listen"):
        overspill.receive(path)
    assert os.path.getsize(path) == 4  # noqa: PTH202
