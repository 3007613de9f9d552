"""This module reads from a kernel's Triton IR which of its pointer arguments it only loads from.

Whatever is not understood counts as a write to every argument.
"""

import re
from collections import defaultdict

_VALUE = re.compile(r"%[\w.$-]+")
_OPERATION = re.compile(r'\s*(?:(%[^=]*) = )?"?([a-z_]+\.[\w.]+)"?(.*)')
_ARGUMENT = re.compile(r"%([\w.$-]+): !tt\.ptr")
_BOUND = re.compile(r"(%[\w.$-]+)(?: = |: )")

_DERIVING = {
    *("tt.addptr", "tt.advance", "tt.bitcast", "tt.broadcast", "tt.expand_dims", "tt.reshape"),
    *("tt.make_tensor_descriptor", "tt.make_tensor_ptr", "tt.splat", "tt.trans"),
}
"""The result of each of these points into the same memory as its first operand."""
_WRITING = {
    *("tt.atomic_cas", "tt.atomic_rmw", "tt.store"),
    *("tt.descriptor_reduce", "tt.descriptor_scatter", "tt.descriptor_store"),
}
_UNDERSTOOD = {
    *(*_DERIVING, *_WRITING, "arith.select", "tt.descriptor_gather", "tt.descriptor_load"),
    *("cf.br", "cf.cond_br", "scf.condition", "scf.for", "scf.if", "scf.while", "scf.yield"),
    "tt.load",
}
_DANGERS = ("!tt.ptr", "!tt.tensordesc", "pure = false")  # the last is on inline assembly


def read_only_arguments(text: str) -> set[str] | None:
    """Return their names, or None if the kernel could write through an address from elsewhere."""
    arguments: list[str] | None = None
    sources: dict[str, list[str | None]] = defaultdict(list)  # None is an unknown one
    written: list[str | None] = []
    for line in text.splitlines():
        if not (found := _OPERATION.match(line)):
            for value in _BOUND.findall(line):  # these are the arguments of a block
                sources[value].append(None)
            continue
        results, operation, rest = _VALUE.findall(found[1] or ""), found[2], found[3]
        operands = _VALUE.findall(rest)
        if operation == "tt.func" and arguments is None:
            arguments = _ARGUMENT.findall(rest)
            continue
        if operation in _WRITING:
            written.append(operands[0])
        elif operation not in _UNDERSTOOD and any(danger in rest for danger in _DANGERS):
            return None
        for value in _BOUND.findall(rest) if operation.startswith("scf.") else ():
            sources[value].append(None)
        bases = {"arith.select": operands[1:3]}.get(operation, operands[:1])
        for result in results:
            sources[result] += bases if operation in {*_DERIVING, "arith.select"} else [None]

    reached: set[str] = set()
    while written:
        if (pointer := written.pop()) is None:
            return None
        if pointer not in reached:
            reached.add(pointer)
            is_argument = pointer[1:] in (arguments or ())
            written += sources.get(pointer, [] if is_argument else [None])
    return {name for name in arguments or () if f"%{name}" not in reached}
