"""Describes a launcher for the cache key without tracing it, which would cost much of what compiling does."""

import ast
import dataclasses
import enum
import functools
import hashlib
import importlib.machinery
import importlib.util
import inspect
import os
import sys
import time
import types
from pathlib import Path
from typing import Any

import numpy as np

_NOT_FOLLOWED = sys.stdlib_module_names | {"cubind", "cuda", "cutlass", "jax", "numpy", "torch"}
_PLAIN = (type(None), bool, int, float, complex, str, bytes, range, enum.Enum, np.dtype, np.generic)
_IMPORTED_AT = time.time_ns()


class Indescribable(Exception):
    """Nothing would tell a later process whether this is still the same."""


@dataclasses.dataclass(frozen=True)
class _Source:
    digest: str
    imports: frozenset[str]
    names_read: frozenset[str]
    """Inside its functions."""


def describe(launcher: Any, constants: dict[str, Any]) -> str:
    """Text that changes with the launcher's state, its constants, and the source of all that it imports."""
    description = _Description(with_globals=not isinstance(launcher, str))
    if isinstance(launcher, str):
        description.add_module(launcher.partition(":")[0])
    return repr((description.of((launcher, sorted(constants.items()))), sorted(description.modules.items())))


class _Description:
    def __init__(self, with_globals: bool) -> None:
        self.modules: dict[str, Any] = {}
        self._with_globals = with_globals
        self._open: set[int] = set()

    def of(self, value: Any) -> Any:
        if isinstance(value, _PLAIN):
            return repr(value)
        if id(value) in self._open:
            return "cycle"
        self._open.add(id(value))
        try:
            return self._of_compound(value)
        finally:
            self._open.remove(id(value))

    def _of_compound(self, value: Any) -> Any:
        if isinstance(value, tuple | list | dict):
            items = value.items() if isinstance(value, dict) else value
            return self.of(type(value)), [self.of(item) for item in items]
        if isinstance(value, set | frozenset):
            return sorted(repr(self.of(item)) for item in value)
        if isinstance(value, functools.partial):
            return self.of((value.func, value.args, value.keywords))
        if isinstance(value, types.MethodType):
            return self.of((value.__func__, value.__self__))
        if isinstance(value, types.ModuleType):
            self._follow(value.__name__)
            return value.__name__
        if isinstance(value, type) or inspect.isroutine(value) or hasattr(value, "__wrapped__"):
            return self._of_definition(value if isinstance(value, type) else inspect.unwrap(value))
        if hasattr(value, "__dict__") and not hasattr(value, "__slots__") and not hasattr(value, "__array__"):
            return self.of((type(value), vars(value)))
        raise Indescribable

    def _of_definition(self, value: Any) -> Any:
        module, name = value.__module__ or "builtins", value.__qualname__
        if module.partition(".")[0] in _NOT_FOLLOWED and not module.startswith("cubind."):
            return module, name
        self.add_module(module)
        if module not in self.modules:
            raise Indescribable
        if isinstance(value, type):
            members = {key: item for key, item in vars(value).items() if key == "__call__" or key[:2] != "__"}
            return module, name, self._of_variables(members), self.of(value.__bases__)
        if not inspect.isfunction(value):
            return module, name
        try:
            cells = [cell.cell_contents for cell in value.__closure__ or ()]
        except ValueError:  # One is not assigned yet.
            raise Indescribable from None
        line = value.__code__.co_firstlineno if "<" in name else None
        return module, name, line, self.of((cells, value.__defaults__, value.__kwdefaults__))

    def _of_variables(self, variables: dict[str, Any]) -> Any:
        """What cannot be described, such as a lock or an array, is taken not to shape a kernel."""
        described = []
        for name in sorted(variables):
            try:
                described.append((name, self.of(variables[name])))
            except Indescribable:
                continue
        return described

    def _follow(self, name: str) -> None:
        if name.partition(".")[0] not in _NOT_FOLLOWED:
            self.add_module(name)

    def add_module(self, name: str) -> None:
        if name in self.modules:
            return
        path = _file_of(name)
        if path is None:
            return
        depth = name.count(".") + (path.stem == "__init__")
        is_own = name == "__main__" or name.startswith("cubind.")
        if not is_own and (releases := _releases(path.parents[depth], name.partition(".")[0])):
            self.modules[name] = releases
            return
        status = path.stat()
        if name in sys.modules and status.st_mtime_ns > _IMPORTED_AT:
            raise Indescribable  # The code that runs may be older than the file.
        source = _read(path, ".".join(name.split(".")[:depth]), status.st_mtime_ns)
        self.modules[name] = source.digest
        for imported in sorted(source.imports):
            self._follow(imported)
        if self._with_globals and name in sys.modules:
            variables = vars(sys.modules[name])
            read = {key: variables[key] for key in source.names_read if key in variables}
            # The source has the rest of a function, and the DSL rewrites one when it first traces it.
            data = {key: _name_of(item) if _is_code(item) else item for key, item in read.items()}
            self.modules[name] = source.digest, self._of_variables(data)


def _is_code(value: Any) -> bool:
    return inspect.isroutine(value) or inspect.ismodule(value) or type(value).__module__.startswith("cubind.")


def _name_of(code: Any) -> list[Any]:
    return [getattr(code, field, None) for field in ("__module__", "__qualname__", "__name__")]


def _file_of(name: str) -> Path | None:
    """Imports nothing."""
    file = getattr(sys.modules.get(name), "__file__", None)
    if name not in sys.modules:
        top, *parts = name.split(".")
        spec = importlib.util.find_spec(top) if top not in sys.modules else getattr(sys.modules[top], "__spec__", None)
        for part in parts:
            folders = spec and spec.submodule_search_locations
            spec = importlib.machinery.PathFinder.find_spec(part, list(folders)) if folders else None
        file = spec and spec.origin
    return Path(file).absolute() if file and os.path.isfile(file) else None


@functools.cache
def _releases(folder: Path, package: str) -> list[str]:
    """The installed distributions, with their versions, that have files in the package."""
    records = sorted(folder.glob("*.dist-info/RECORD"))
    starts = (f"\n{package}/".encode(), f"\n{package}.".encode())
    return [record.parent.name for record in records if any(start in _record(record) for start in starts)]


@functools.cache
def _record(path: Path) -> bytes:
    return b"\n" + path.read_bytes()


@functools.cache
def _read(path: Path, package: str, _modified: int) -> _Source:
    text = path.read_bytes()
    imports: set[str] = set()
    names: set[str] = set()
    for node in ast.walk(ast.parse(text if path.suffix == ".py" else "")):
        if isinstance(node, ast.Import):
            imports.update(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and (package or not node.level):
            base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            imports.update([base, *(f"{base}.{alias.name}" for alias in node.names)])
        elif isinstance(node, ast.FunctionDef):
            names.update(inner.id for inner in ast.walk(node) if isinstance(inner, ast.Name))
    return _Source(hashlib.blake2b(text).hexdigest(), frozenset(imports), frozenset(names))
