"""The suites. To add one, write a module with a function `cases`, and list its name."""

import fnmatch
import importlib
from collections.abc import Iterable, Sequence

from cubind._base.errors import InvalidArgument
from cubind._bench.case import Case, Options

NAMES = (
    "mxfp8",
    "matmul",
    "blockwise",
    "experts",
    "fused",
    "attention",
    "everyday",
    "functions",
    "portable",
    "workloads",
    "scaling",
    "decode",
    "serving",
    "gather",
    "indexer",
    "vmap",
    "models",
    "masks",
    "launch",
    "eager",
    "compile",
    "cpu",
    "emulator",
)
"""In the order they run. Those that time the host come last, when the compilers are done."""
NEED_NO_GPU = ("compile", "cpu", "emulator")


def cases_of(name: str, options: Options) -> Iterable[Case]:
    """Makes no data and compiles nothing."""
    if name not in NAMES:
        raise InvalidArgument(f"there is no suite {name!r}; the choices are {', '.join(NAMES)}")
    cases: Iterable[Case] = importlib.import_module(f"{__name__}.{name}").cases(options)
    return cases


def matches(name: str, patterns: Sequence[str]) -> bool:
    return any(fnmatch.fnmatchcase(name, f"*{pattern.lower()}*") for pattern in patterns or [""])


def select(names: Sequence[str], patterns: Sequence[str], options: Options) -> list[tuple[str, Case]]:
    """The cases of the named suites, or of all, whose "suite/case" contains a match of any pattern."""
    cases = [
        (name, case)
        for name in dict.fromkeys(names or NAMES)
        for case in cases_of(name, options)
        if matches(f"{name}/{case.name}", patterns)
    ]
    if not cases:
        raise InvalidArgument(f"no case matches {' or '.join(map(repr, patterns))}; --list prints their names")
    return cases
