"""Which of its pointers a Triton kernel may write through. It follows each from its parameter, register by register."""

from __future__ import annotations

import collections
import functools
import re

_ADDRESS = re.compile(r"\[\s*([%\w$]+)")
_REGISTER = re.compile(r"%\w+")
_NO_INSTRUCTION = re.compile(r"//.*|\.reg [^;]*;|^[ \t]*\..*|^[ \t]*[\w$]+:(?!:)", re.MULTILINE)
"""Comments, directives and labels."""
_STATEMENT = re.compile(r"(?:@!?%?\w+\s+)?([a-z][\w.:]*)\s+([^;]*);")


@functools.cache
def written_parameters(ptx: str) -> frozenset[int]:
    """By position. A store whose address comes from no parameter, as one that was loaded does, counts for them all."""
    count = 1 + max(map(int, re.findall(r"_param_(\d+)\b", ptx)), default=-1)
    sources: dict[str, set[str]] = collections.defaultdict(set)
    targets, described = [], []
    for opcode, operands in _STATEMENT.findall(_NO_INSTRUCTION.sub("", ptx)):
        parts = opcode.split(".")
        first, _, rest = operands.partition(",")
        if opcode.startswith("tensormap.replace") and "global_address" in parts:
            described += _REGISTER.findall(rest)
        elif _writes_global_memory(parts):
            targets.append((_ADDRESS.findall(operands)[0], "tensor" in parts))
        elif parts[0] != "ld" or "param" in parts:
            for register in _REGISTER.findall(first) if parts[0] != "setp" and "[" not in first else ():
                sources[register].update(re.findall(r"%\w+|[\w$]+_param_\d+", rest))
    if re.search(r"^\s*(@\S+\s+)?call\b(?![^;]*(__assertfail|vprintf|__internal_))", ptx, re.MULTILINE):
        return frozenset(range(count))  # Its pointers go to a function that is not inlined.
    written: set[int] = set()
    for address, is_tma in targets:
        found = _origins([address, *(described if is_tma else [])], sources)
        written |= found or set(range(count))
    return frozenset(written)


def _writes_global_memory(parts: list[str]) -> bool:
    spaces = [part for part in parts if part.partition("::")[0] in ("global", "shared", "local", "param")]
    if parts[0] == "cp":
        return "prefetch" not in parts and spaces[:1] == ["global"]
    return parts[0] in ("st", "atom", "red") and spaces in ([], ["global"])


def _origins(registers: list[str], sources: dict[str, set[str]]) -> set[int]:
    seen = set(registers)
    while registers:
        new = sources.get(registers.pop(), set()) - seen
        seen |= new
        registers += new
    return {int(name.rpartition("_")[2]) for name in seen if "_param_" in name}
