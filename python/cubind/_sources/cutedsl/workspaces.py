"""The memory that the DSL's compiler wants for a kernel, as for tensor maps that change on the device."""

import re

from cubind._base.errors import Unsupported

_QUERY = re.compile(r"llvm\.func @\w+_queryDeviceWorkspace\(.*?\n(.*?)llvm\.return", re.DOTALL)


def workspace_count(ir: str) -> int:
    """The compiler adds a parameter for each to the host function, after those that were traced."""
    found = re.search(r"total_added_arguments = (\d+)", ir)
    return int(found[1]) if found else 0


def workspace_bytes(name: str, ir: str) -> list[int]:
    """Each gets the largest that any kernel asks for, by a function that stores a size and an alignment."""
    count, queries = workspace_count(ir), _QUERY.findall(ir)
    if count == 0:
        return []
    if not queries or any("%arg0" in query or "llvm.call" in query for query in queries):
        raise Unsupported(f"{name} needs a workspace whose size is not a constant; pass it memory of your own")
    return [max(int(size) for query in queries for size in re.findall(r"constant\((\d+) : i64\)", query))] * count
