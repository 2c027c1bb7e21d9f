"""All that can be read through a Python object, as a pickle: to compare it, to bring it back, and to name it."""

from __future__ import annotations

import contextlib
import dataclasses
import enum
import functools
import hashlib
import io
import marshal
import pickle
import sys
import types
from collections.abc import Iterator
from typing import Any

from cubind._base.by_name import is_instance
from cubind._base.like_a_function import LikeAFunction
from cubind._kernels.module import Module

_FIXED_PACKAGES = sys.stdlib_module_names | {"cubind", "cutlass", "jax", "jaxlib", "ml_dtypes", "numpy", "torch"}
"""Their code is taken not to change, and is not looked into."""
_HOLDERS = (tuple, frozenset, types.MethodType, types.MappingProxyType)


def is_constant(value: Any) -> bool:
    """True if nothing that can be read through it can change."""
    cls: Any = type(value)
    if value is None or cls in (int, float, str, bool, object) or isinstance(value, enum.Enum | enum.EnumType):
        return True
    if isinstance(value, tuple | frozenset):
        return not getattr(value, "__dict__", None) and all(map(is_constant, value))
    if isinstance(value, type | types.ModuleType | types.FunctionType):
        return _is_fixed(value)
    if dataclasses.is_dataclass(value):
        return bool(cls.__dataclass_params__.frozen) and all(map(is_constant, fields_of(value)))
    if not _is_fixed(cls) or isinstance(value, _HOLDERS):
        return False
    if isinstance(value, types.BuiltinFunctionType):
        return is_constant(value.__self__)
    if isinstance(value, Module | LikeAFunction) or cls.__name__ == "dtype" or hasattr(value, "__wrapped__"):
        return True
    return cls.__hash__ not in (None, object.__hash__) and not hasattr(value, "data_ptr")


def fields_of(instance: Any) -> list[Any]:
    return [getattr(instance, field.name, None) for field in dataclasses.fields(instance)]


def _is_fixed(code: type | types.ModuleType | types.FunctionType) -> bool:
    if isinstance(code, types.FunctionType):
        module = code.__globals__.get("__name__")  # A decorator's wrapper has the __module__ of what it wraps.
    else:
        module = code.__module__ if isinstance(code, type) else code.__name__
    return str(module).partition(".")[0] in _FIXED_PACKAGES


class State:
    """An object as it is now. A function counts with its closure, its defaults and the globals that it reads."""

    def __init__(self, value: Any) -> None:
        stream = io.BytesIO()
        writer = _Writer(stream)
        writer.dump(value)
        self._own, own_count = stream.getvalue(), len(writer.kept)
        writer.clear_memo()
        writer.dump_variables()
        self._kept = writer.kept
        self.variables = stream.getvalue()[len(self._own) :], tuple(map(id, writer.kept[own_count:]))
        """Those of the classes and modules that it refers to, which `copy` cannot bring back."""
        self._key = self._own, tuple(map(id, writer.kept[:own_count])), self.variables

    def copy(self) -> Any:
        return _Reader(self._own, self._kept).load()

    def digest(self) -> str | None:
        """The same in another process only for the same values and code. None if a part has no name there."""
        names = list(map(_name_of, self._kept))
        return (
            None if None in names else hashlib.sha256(repr((self._own, self.variables[0], names)).encode()).hexdigest()
        )

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, State) and self._key == other._key


@dataclasses.dataclass
class _Kept:
    """Stands for an object that goes into the pickle by its identity."""

    value: Any


def _kept_at(index: int) -> Any:
    """A pickle names this function, and `_Reader` puts the list's own look-up in its place."""
    raise pickle.UnpicklingError(f"only its State has object {index}")


class _Reader(pickle.Unpickler):
    def __init__(self, pickled: bytes, kept: list[Any]) -> None:
        super().__init__(io.BytesIO(pickled))
        self._kept = kept

    def find_class(self, module: str, name: str) -> Any:
        return self._kept.__getitem__ if name == _kept_at.__name__ else super().find_class(module, name)


class _Writer(pickle.Pickler):
    def __init__(self, stream: io.BytesIO) -> None:
        super().__init__(stream, protocol=4)
        self.kept: list[Any] = []
        self._names_read: set[str] = set()

    def reducer_override(self, value: Any) -> Any:
        if value is _kept_at:
            return NotImplemented
        if isinstance(value, _Kept):
            return self._keep(value.value)
        if isinstance(value, type | types.ModuleType | types.CodeType) or _has_identity_only(value):
            return self._keep(value)
        if isinstance(value, types.FunctionType):
            return self._of_function(value)
        if is_instance(value, "torch", "Tensor"):
            raise pickle.PicklingError("it holds a PyTorch tensor, whose changes cannot be seen")
        try:
            reduced = value.__reduce_ex__(4)
        except Exception:  # Such as a lock or an open file.
            return self._keep(value)
        if isinstance(reduced, str):
            return self._keep(value)
        if len(reduced) > 2 and type(reduced[2]) is dict:
            # Reading a cached property changes nothing.
            cls, fields = type(value), reduced[2].items()
            state = {name: item for name, item in fields if not _is_cached_property(cls, name)}
            return *reduced[:2], state or None, *reduced[3:]
        return reduced

    def dump_variables(self) -> None:
        """Of the user's classes and modules that have been met. A variable may lead to more of them."""
        done: set[tuple[int, str]] = set()
        while pending := [(owner, name) for owner, name in self._variables() if (id(owner), name) not in done]:
            done.update((id(owner), name) for owner, name in pending)
            self.dump([(name, _functions_of(vars(owner)[name])) for owner, name in pending])

    def _variables(self) -> Iterator[tuple[Any, str]]:
        for kept in self.kept:
            owners = kept.__mro__ if isinstance(kept, type) else [kept] if isinstance(kept, types.ModuleType) else []
            for owner in owners:
                for name in () if is_constant(owner) else vars(owner):
                    is_read = isinstance(owner, type) or not self._names_read or name in self._names_read
                    if is_read and (name == "__call__" or not name.startswith(("__", "_abc_"))):
                        yield owner, name

    def _keep(self, value: Any) -> Any:
        self.kept.append(value)
        return _kept_at, (len(self.kept) - 1,)

    def _of_function(self, function: types.FunctionType) -> Any:
        names = sorted(names_in(function.__code__))
        self._names_read.update(names)
        cells = {}
        for at, cell in enumerate(function.__closure__ or ()):
            with contextlib.suppress(ValueError):  # It is not assigned yet.
                cells[at] = cell.cell_contents
        read = {name: function.__globals__[name] for name in names if name in function.__globals__}
        state = cells, read, function.__defaults__, function.__kwdefaults__, vars(function)
        return _blank_function, (_Kept(function),), state, None, None, _fill_function


def _has_identity_only(value: Any) -> bool:
    """A copy of it would not do, or cannot be made."""
    if isinstance(value, types.FunctionType | types.BuiltinFunctionType | enum.Enum) or type(value) is object:
        return is_constant(value)
    return (type(value).__module__.startswith("jax") or isinstance(value, LikeAFunction)) and is_constant(value)


def _is_cached_property(cls: type, name: Any) -> bool:
    return isinstance(name, str) and isinstance(getattr(cls, name, None), functools.cached_property)


def _functions_of(member: Any) -> Any:
    """What a member of a class calls, if it is a descriptor, which has no pickle."""
    if isinstance(member, property):
        return member.fget
    if isinstance(member, functools.cached_property):
        return member.func
    return member.__func__ if isinstance(member, staticmethod | classmethod) else member


def names_in(code: types.CodeType) -> set[str]:
    return set(code.co_names).union(*(names_in(item) for item in code.co_consts if isinstance(item, types.CodeType)))


def _blank_function(model: types.FunctionType) -> types.FunctionType:
    cells = tuple(types.CellType() for _ in model.__closure__ or ())
    return types.FunctionType(model.__code__, dict(model.__globals__), model.__name__, closure=cells)


def _fill_function(function: Any, state: tuple[Any, ...]) -> None:
    cells, read, function.__defaults__, function.__kwdefaults__, fields = state
    for at, value in cells.items():
        function.__closure__[at].cell_contents = value
    function.__globals__.update(read)
    vars(function).update(fields)


def _name_of(kept: Any) -> Any:
    if isinstance(kept, types.FunctionType) and not _is_fixed(kept):
        return marshal.dumps(kept.__code__, 2)  # Later versions of the format depend on reference counts.
    if isinstance(kept, types.FunctionType):
        return None if kept.__closure__ or "<" in kept.__qualname__ else (kept.__module__, kept.__qualname__)
    if isinstance(kept, type | types.BuiltinFunctionType):
        return kept.__module__, kept.__qualname__
    if isinstance(kept, types.ModuleType):
        return kept.__name__
    return repr(kept) if isinstance(kept, enum.Enum) or type(kept).__name__ == "dtype" else None
