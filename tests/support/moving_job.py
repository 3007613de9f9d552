"""This program is one side of a migration. It prints how it ended, and what it holds."""

import json
import sys
import time

import numpy as np

import overspill

PAGE = 256 << 10


def start(pages):
    return np.random.default_rng(0).integers(256, size=(pages, PAGE), dtype=np.uint8)


def step(array, number, rewrites):
    array[slice(None) if rewrites else number % 2, :8] += 1


def report(outcome, array, steps, rewrites, **more):
    expected = start(len(array))
    for number in range(steps):
        step(expected, number, rewrites)
    is_whole = np.array_equal(array, expected)
    print(json.dumps({"outcome": outcome, "steps": steps, "is_whole": is_whole, **more}))


def leave(address, timeout, pages, max_pause, rewrites):
    state = {"a": start(int(pages)), "steps": 0}
    with overspill.Migration(address, max_pause=max_pause, timeout=timeout) as migration:
        try:
            is_told = False
            while not migration.step(state):
                step(state["a"], state["steps"], rewrites)
                state["steps"] += 1
                if migration.progress.sent_bytes and not is_told:
                    print("sending", flush=(is_told := True))
                time.sleep(0.01)
            outcome, needed = "moved", None
        except overspill.MigrationError as error:
            outcome, needed = str(error), getattr(error, "needed_seconds", None)
    progress = {"sent": migration.progress.sent_bytes, "needed": needed}
    report(outcome, state["a"], state["steps"], rewrites, **progress)


def arrive(address, timeout):
    try:
        state = overspill.receive(address, timeout=timeout)
    except overspill.MigrationError as error:
        print(json.dumps({"outcome": str(error)}))
    else:
        report("runs", state["a"], state["steps"], rewrites=False)


if __name__ == "__main__":
    {"leave": leave, "arrive": arrive}[sys.argv[1]](sys.argv[2], *map(float, sys.argv[3:]))
