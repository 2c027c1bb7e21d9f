"""What the commands share for printing."""

from collections.abc import Iterable

from rich import box
from rich.console import Console
from rich.table import Table

from cubind import Binary


def console() -> Console:
    """Brackets and colons in names and messages are text, never markup. Only a terminal limits the width."""
    width = None if Console().is_terminal else 10_000
    return Console(markup=False, emoji=False, highlight=False, width=width)


def table(*headers: str, numeric: Iterable[str] = ()) -> Table:
    result = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    right = set(numeric)
    for header in headers:
        result.add_column(header, justify="right" if header in right else "left", overflow="fold")
    return result


def resources_table(binaries: Iterable[tuple[str, Binary]]) -> Table:
    numbers = ("registers", "static smem", "stack", "spill stores", "spill loads")
    result = table("kernel", "arch", *numbers, numeric=numbers)
    for name, binary in binaries:
        used = binary.resources
        sizes = (used.smem_bytes, used.stack_bytes, used.spill_store_bytes, used.spill_load_bytes)
        result.add_row(name, binary.arch, str(used.registers), *(f"{size} B" for size in sizes))
    return result
