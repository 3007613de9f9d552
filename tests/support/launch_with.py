"""`overspill run` with another policy, or another build of the C code.

Usage: launch_with.py POLICY LIBRARIES [run's own arguments]
"""

import functools
import random
import sys
from pathlib import Path

from overspill import cli
from overspill.launcher import run
from overspill.policy.paging.heat import HeatPolicy, Orders


class Shuffle:
    """Moves random pages as fast as it can."""

    def __init__(self):
        self._random = random.Random(0)

    def decide(self, survey, now):
        tiers = ([p.address for p in survey.pages if p.spilled == tier] for tier in (True, False))
        up, down = (self._random.sample(pages, min(4, (len(pages) + 1) // 2)) for pages in tiers)
        return Orders(up, down, drain_seconds=0.2, pause_seconds=0.002, eager=True)


class Greedy:
    """Takes any room at once."""

    def decide(self, survey, now):
        spilled = [page.address for page in survey.pages if page.spilled]
        return Orders(spilled, [], drain_seconds=0.2, pause_seconds=1e-4, eager=True)


class Still:
    def decide(self, survey, now):
        return Orders()


if __name__ == "__main__":
    _, policy, libraries, *sys.argv[1:] = sys.argv
    policies = {"heat": HeatPolicy, "shuffle": Shuffle, "greedy": Greedy, "still": Still}
    run.launch = functools.partial(
        run.launch,
        make_policy=policies[policy],
        libraries=Path(libraries) if libraries else None,
    )
    sys.argv.insert(1, "run")
    cli.main()
