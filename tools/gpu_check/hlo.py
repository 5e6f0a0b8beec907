"""What the text of a compiled chunk says of its steps."""

import math
import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

_COMPUTATION = re.compile(r"^(ENTRY )?%([\w.-]+) \([^\n]*\{\n(.*?)^\}", re.M | re.S)
_INSTRUCTION = re.compile(r"^ +(?:ROOT )?%[\w.-]+ = (.*?) ([a-z][\w-]*)\((.*)$", re.M)
_CALLED = re.compile(r"(?:calls|body|to_apply|\w+_computations?)=(\{[^}]*\}|%[\w.-]+)")
_FREE = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast", "opt-barrier"}
_COLLECTIVE = re.compile("all-|collective-|reduce-scatter|send|recv")


class Instruction(NamedTuple):
    shape: str
    operation: str
    rest: str

    @property
    def called(self) -> list[str]:
        return re.findall(r"%([\w.-]+)", " ".join(_CALLED.findall(self.rest)))


class Chunk:
    def __init__(self, text: str):
        found = _COMPUTATION.findall(text)
        self._computations = {
            name: [Instruction(*each) for each in _INSTRUCTION.findall(body)]
            for _, name, body in found
        }
        (self._entry,) = (name for entry, name, _ in found if entry)

    def kernels(self) -> int:
        """Count the kernels: those of a loop once, and a branch by its longer side."""
        return self._kernels(self._entry)

    def waits(self) -> int:
        """Count the branches, and the loops of unknown length. The host decides on each."""
        return sum(
            each.operation == "conditional"
            or (each.operation == "while" and "known_trip_count" not in each.rest)
            for each in self._within(self._entry)
        )

    def faults(self, tables: Mapping[str, tuple[str, int]]) -> list[str]:
        """Find a step's faults. `tables` has the XLA type and size of what it must not copy."""
        found = ["a wait for the host"] if self.waits() else []
        for each in self._within(self._entry):
            if _COLLECTIVE.match(each.operation):
                found.append(f"a collective ({each.operation})")
            if re.search('custom_call_target="[^"]*callback', each.rest):
                found.append("a host callback")
            array = re.match(r"\(*(\w+)\[([\d,]+)\]", each.shape)
            if array and each.operation in ("copy", "copy-start", "transpose"):
                moved = array[1], math.prod(map(int, array[2].split(",")))
                found += [f"a copy of the {name}" for name in tables if tables[name] == moved]
        return list(dict.fromkeys(found))

    def _within(self, name: str) -> Iterator[Instruction]:
        for instruction in self._computations[name]:
            yield instruction
            for called in instruction.called:
                yield from self._within(called)

    def _kernels(self, name: str) -> int:
        total = 0
        for each in self._computations[name]:
            if each.operation in ("conditional", "call", "while"):
                total += max(map(self._kernels, each.called))
            elif each.operation not in _FREE and not each.operation.endswith("-done"):
                total += 1
        return total
