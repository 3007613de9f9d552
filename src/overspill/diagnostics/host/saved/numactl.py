"""`numactl -H`."""

import re

from overspill._base.sizes import MIB
from overspill.machine.facts import Facts, Node

_COUNT = re.compile(r"available:\s+([0-9]{1,5}) nodes")
_CPUS = re.compile(r"node ([0-9]{1,5}) cpus:[ \t]*([0-9]|\n)")
_SIZE = re.compile(r"node ([0-9]{1,5}) size:\s+([0-9]{1,12}) MB")


def parse_numactl(text: str) -> Facts | None:
    has_cpus = {int(number): first != "\n" for number, first in _CPUS.findall(text)}
    sizes = {int(number): int(size) * MIB for number, size in _SIZE.findall(text)}
    count = _COUNT.search(text)
    if not (sizes or count):
        return None
    nodes = [Node(n, has_cpus.get(n), sizes.get(n)) for n in sorted(sizes.keys() | has_cpus.keys())]
    return Facts(nodes=nodes, node_count=int(count[1]) if count else None)
