"""Notes the footprint of this process."""

from __future__ import annotations

import os
import sys
from typing import Any

from cubind._recording.footprint import OVERRIDES, Footprint, digest_of, is_installed, origin_of, state_of

footprint = Footprint()
_given: dict[str, str] = {}
_imports: set[str] = set()
_written: set[str] = set()
_is_looking = False

_COVERED_MODULES = ("mpmath.", "networkx.", "numpy.", "sympy.", "torch.", "_remote_module_")
"""The first file of a large package stands for its thousands of others, and for those that it generates."""
_COMPILERS = ("cubind", "cutlass", "torch", "triton")
"""They read their own caches, and their settings are part of every key."""
_SETTLED_VARIABLES = frozenset({"HOME", "PATH", "PWD", "TMPDIR", "TMP", "TEMP", "LOGNAME", "USER", "TERM", "COLUMNS"})
"""They differ between shells, and packages read them to find their caches and tools."""


def take_variables(variables: dict[str, str]) -> None:
    """Follows the changes in the environment of the user's process."""
    for name in (_given.keys() | variables.keys()) - OVERRIDES.keys():
        if name not in variables:
            os.environ.pop(name, None)
        elif variables[name] != _given.get(name):
            os.environ[name] = variables[name]
    _given.clear()
    _given.update(variables)


def start() -> None:
    read = type(os.environ).__getitem__

    def read_variable(environ: Any, name: str) -> Any:
        if environ is os.environ and name not in OVERRIDES and _depends_on(name):
            footprint.variables[name] = digest_of(_given.get(name))
        return read(environ, name)

    type(os.environ).__getitem__ = read_variable  # type: ignore[method-assign]
    sys.meta_path.insert(0, _Imports())
    sys.addaudithook(_on_event)


def finished() -> Footprint:
    global _is_looking
    _is_looking = True
    # Python reads a module's bytecode in place of its source, and the loader opens an extension.
    for name, module in list(sys.modules.items()):
        file = getattr(module, "__dict__", {}).get("__file__")
        if isinstance(file, str) and os.path.isabs(file) and not name.startswith(_COVERED_MODULES):
            _note(file)
    for name in _imports - footprint.origins.keys() - sys.stdlib_module_names:
        footprint.origins[name] = origin_of(name)
    _is_looking = False
    return footprint


def _depends_on(variable: str) -> bool:
    """Not if a package only copies the whole environment, as it does to start a compiler."""
    frame: Any = sys._getframe(2)
    is_copied = False
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] in sys.stdlib_module_names:
        is_copied |= frame.f_code.co_name in ("copy", "__iter__")
        frame = frame.f_back
    if frame.f_globals.get("__name__", "").partition(".")[0] in _COMPILERS:
        return False
    return not (is_installed(frame.f_code.co_filename) and (is_copied or variable in _SETTLED_VARIABLES))


class _Imports:
    """Sees the imports that fail too, since a package may take another path once an optional one is installed."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> None:
        if path is None and not _is_looking:
            _imports.add(name)


def _on_event(event: str, args: tuple[Any, ...]) -> None:
    global _is_looking
    if event != "open" or _is_looking or isinstance(args[0], int):
        return
    file = os.path.abspath(os.fsdecode(args[0]))
    _is_looking = True
    try:
        if args[2] & (os.O_WRONLY | os.O_RDWR):
            _written.add(file)
        elif file not in _written and not file.endswith(".pyc") and _is_read_for_the_function(file):
            _note(file)
    finally:
        _is_looking = False


def _is_read_for_the_function(file: str) -> bool:
    frame: Any = sys._getframe(2)
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] in sys.stdlib_module_names:
        frame = frame.f_back
    reader = frame.f_globals.get("__name__", "").partition(".")[0]
    return reader not in _COMPILERS and not file.startswith(("/proc/", "/sys/", "/dev/"))


def _note(file: str) -> None:
    if file not in footprint.files and not os.path.isdir(file):
        footprint.files[file] = state_of(file)
