"""Which of its pointers a CuTe DSL launcher may write through. It follows each through the traced code.

It reads MLIR's generic text, since the DSL adds ops to the code whenever Python looks at one of its values.
"""

from __future__ import annotations

import collections
import dataclasses
import re
from collections.abc import Iterator, Sequence

_OP = re.compile(r'(?:(%\w+)(?::(\d+))? = )?"([\w.]+)"\(([^)]*)\)')
_ON_CHIP = re.compile(r"!cute\.(memref|ptr)<[^,]*, [srt]mem|!llvm\.ptr<[357]>")
_NO_GLOBAL_ADDRESS = re.compile(
    rf"(vector<\w*x)?(i1|i8|i16|b?f\d\w*)\b|!cute\.(\w*layout|shape|stride|coord|tile\b|arith_tuple)|{_ON_CHIP.pattern}"
)
_KEPT = "whatever is stored in registers or shared memory"
_ONLY_READS = re.compile(r"prefetch|print|fence|shared\.(cluster|cta)\.global|cp\.async\.shared\.global|^scf\.")
_STORE = re.compile(r"(cute\.memref|cute\.ptr|llvm)\.store")
_TMA_STORE = re.compile(r"tma_(store|reduce)")
_WRITING_PTX = re.compile(r"(?<![\w.])(st|red|atom|tensormap|multimem)\.(?![\w.:]*shared)|\.global\.shared")


@dataclasses.dataclass
class _Op:
    name: str
    text: str
    results: list[str]
    operands: list[str]
    arguments: list[list[str]] = dataclasses.field(default_factory=list)
    """Of each of its blocks."""
    yields: list[list[str]] = dataclasses.field(default_factory=list)


def written_pointers(module: str) -> list[int]:
    """By their positions among the arguments that follow the stream."""
    types: dict[str, str] = {}
    ops = list(_ops_in(module, types))
    functions = {found[1]: op for op in ops if (found := re.search(r'sym_name = "([^"]*)"', op.text))}
    sources: dict[str, set[str]] = collections.defaultdict(set)
    pending = []
    for op in ops:
        callee = re.search(r'callee = (?:@\w+::)?@"?([^",}]+)', op.text)
        if callee and callee[1] in functions and functions[callee[1]].arguments:
            _join(sources, [op.operands, functions[callee[1]].arguments[0]])
        elif op.name.startswith("scf.") and op.yields:
            _join(sources, [op.operands, op.results, *op.arguments, *op.yields])
        elif _STORE.match(op.name) and any(_ON_CHIP.match(types.get(x, "")) for x in op.operands[:2]):
            sources[_KEPT].update(op.operands)
        elif ("load" in op.name and "tma" not in op.name) or re.search(r'[" ;]ld\.', op.text):
            pending += _written_operands(op, types) if "inline_" in op.name else []
            for result in op.results:
                sources[result].update([_KEPT] if re.search("i64|ptr", types.get(result, "")) else [])
        else:
            pending += _written_operands(op, types)
            for result in () if op.name in ("cute.size", "cute.cosize") else op.results:
                sources[result].update(op.operands)
    seen = set()
    while pending:
        if (value := pending.pop()) not in seen and not _NO_GLOBAL_ADDRESS.match(types.get(value, "")):
            seen.add(value)
            pending += sources[value]
    entry = next(op for name, op in functions.items() if re.match(r"\w*?_entry_function", name))
    pointers = [value for value in entry.arguments[0][1:] if types[value] != "i64"]
    # Any launcher writes somewhere, so one in which no write is found has done it in an unknown way.
    return [at for at, value in enumerate(pointers) if value in seen or seen.isdisjoint(pointers)]


def _written_operands(op: _Op, types: dict[str, str]) -> list[str]:
    """An op with no result is there for its effect, so it counts as a write unless it is known not to be one."""
    if op.name == "cute.copy" and (
        sizes := re.search(r"operandSegmentSizes = array<i32: (\d+), (\d+), (\d+)", op.text)
    ):
        start = int(sizes[1]) + int(sizes[2])
        return op.operands[start : start + int(sizes[3])]
    if op.name.endswith("update_tma_desc"):
        return op.operands if _TMA_STORE.search(types[op.operands[0]]) else op.operands[2:]
    if op.name.endswith("copy_tma_desc"):
        return op.operands[1:]
    if "inline_" in op.name:
        return op.operands if _WRITING_PTX.search(re.sub(r"\\\w\w", " ", op.text)) else []
    if _TMA_STORE.search(op.name) or re.search(r"atomic|cmpxchg|\.call$", op.name):
        return op.operands
    return [] if op.results or _ONLY_READS.search(op.name) else op.operands


def _join(sources: dict[str, set[str]], rows: Sequence[list[str]]) -> None:
    """Values that are passed along line up at the end: a loop's bounds or a launch's config come before them."""
    for back in range(1, max(map(len, rows)) + 1):
        column = [row[-back] for row in rows if len(row) >= back]
        for value in column:
            sources[value].update(column)


def _ops_in(module: str, types: dict[str, str]) -> Iterator[_Op]:
    """Each op has a line, and one with regions also a line that closes them. Its type comes last."""
    open_ops: list[_Op] = []
    for line in map(str.strip, module.splitlines()):
        if line.startswith("^"):
            pairs = [item.split(": ", 1) for item in _items(line[line.find("(") + 1 : line.rfind(")")]) if "%" in item]
            open_ops[-1].arguments.append([name for name, _ in pairs])
            types.update((name, kind) for name, kind in pairs)
            continue
        if found := _OP.match(line):
            name, count = found[1], int(found[2] or 0)
            results = [f"{name}#{at}" for at in range(count)] or [name] * bool(name)
            op = _Op(found[3], line, results, re.findall(r"%[\w#]+", found[4]))
            if line.endswith("({"):
                open_ops.append(op)
                continue
        elif line.startswith("})"):
            op = open_ops.pop()
        else:
            continue
        if op.name in ("scf.yield", "scf.condition"):
            open_ops[-1].yields.append(op.operands)
        if op.results:
            result_types = _items(line, " -> ")[-1]
            types.update(zip(op.results, _items(result_types.removeprefix("(")), strict=False))
        yield op


def _items(text: str, separator: str = ", ") -> list[str]:
    """Split where no bracket is open."""
    text = re.sub(r'"(?:[^"\\]|\\.)*"', "", text).removeprefix("})")
    items, depth, start = [], 0, 0
    for found in re.finditer(r" -> |, |[<(\[{>)\]}]", text):
        depth += (found[0] in "<([{") - (found[0] in ">)]}")
        if depth == 0 and found[0] == separator:
            items.append(text[start : found.start()])
            start = found.end()
    return [*items, text[start:].removesuffix(")")]
