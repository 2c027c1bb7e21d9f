"""A function as it is now, for another process.

cloudpickle stores a lambda or a function of `__main__` with the values that it reads, and any other by its name. The
other process imports those afresh, so the variables that they read of the user's own modules are sent along. One that
is unchanged is left as it is imported, and later pickles refer to a variable by its number, so that `is` still holds.
"""

from __future__ import annotations

import contextlib
import enum
import functools
import importlib
import inspect
import operator
import pickle
import sys
import types
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import cloudpickle

from cubind._base.by_name import is_instance
from cubind._base.errors import InvalidArgument
from cubind._base.fork import fork_safe_lock
from cubind._calls.object_state import names_in
from cubind._recording.footprint import is_installed, origin_of
from cubind._recording.pickling import dumps, dumps_or_none, give_number, is_tensor, loads

_lock = fork_safe_lock()


def take(name: str, function: Callable[..., Any] | str, *values: Any) -> bytes:
    reached = _Reached()
    reached.visit(_loaded(function) if isinstance(function, str) else function)
    reached.visit(values)
    try:
        with _by_value([owner for owner in reached.owners if inspect.ismodule(owner) and not _is_imported(owner)]):
            numbers: dict[int, int] = {}
            variables = reached.variables(numbers)
            return dumps((reached.code, variables, dumps((function, *values), numbers)))
    except (pickle.PicklingError, TypeError, ValueError, RecursionError) as error:
        raise InvalidArgument(
            f"{name} cannot be sent to the process that records it: {error}; make what it needs inside the function, "
            'or name it as "module:function"'
        ) from None


def import_modules(snapshot: bytes) -> None:
    _, variables, contents = pickle.loads(snapshot)

    @functools.cache
    def copy_of(number: int) -> Any:
        return loads(variables[number][-1], copy_of)

    _contents(loads(contents, copy_of))


def restore(snapshot: bytes) -> tuple[Any, ...]:
    """The function and the values."""
    _, variables, contents = pickle.loads(snapshot)
    values: list[Any] = []
    numbers: dict[int, int] = {}
    for owner, name, pickled in variables:
        holder = _variables_of(owner)
        if name in holder and dumps_or_none(holder[name], numbers) == pickled:
            value = holder[name]
        else:
            setattr(owner, name, value := loads(pickled, values.__getitem__))
        give_number(value, len(values), numbers)
        values.append(value)
    return _contents(loads(contents, values.__getitem__))


def _contents(loaded: tuple[Any, ...]) -> tuple[Any, ...]:
    function, *values = loaded
    if isinstance(function, str):
        module, _, path = function.partition(":")
        function = operator.attrgetter(path)(importlib.import_module(module))
    return function, *values


@contextlib.contextmanager
def _by_value(modules: list[types.ModuleType]) -> Iterator[None]:
    with _lock, contextlib.ExitStack() as stack:
        for module in modules:
            if (
                sys.modules.get(module.__name__) is module
                and module.__name__ not in cloudpickle.list_registry_pickle_by_value()
            ):
                cloudpickle.register_pickle_by_value(module)
                stack.callback(cloudpickle.unregister_pickle_by_value, module)
        yield


def _loaded(path: str) -> Any:
    module, _, attribute = path.partition(":")
    return getattr(sys.modules.get(module), "__dict__", {}).get(attribute.partition(".")[0])


def _is_users(module: Any) -> bool:
    """Its code and variables may change without any installed package changing."""
    file = getattr(module, "__dict__", {}).get("__file__")
    return module is sys.modules["__main__"] or (isinstance(file, str) and not is_installed(file))


class _Reached:
    """The user's code that a value leads to, by the names in it."""

    def __init__(self) -> None:
        self.code: list[Any] = []
        """It tells a reloaded module from what it was."""
        self._seen: dict[int, Any] = {}
        self.owners: list[Any] = []
        self._names: set[str] = set()
        self._kept: list[tuple[Any, str, Any]] = []

    def visit(self, value: Any) -> None:
        pending = [value]
        while pending:
            if self._is_new(value := pending.pop()):
                self._seen[id(value)] = value
                pending += self._leads(value)
            pending = pending or [each for _, _, each in self._members() if self._is_new(each)]

    def variables(self, numbers: dict[int, int]) -> list[tuple[Any, str, bytes]]:
        """Fills `numbers`. A container with no pickle, such as a cache of compiled kernels, stays as it is imported."""
        members = [each for each in self._members() if _may_be_assigned(*each) and _is_imported(each[0])]
        found: list[tuple[Any, str, bytes]] = []
        for owner, name, value in [*sorted(members, key=lambda each: _may_hold_others(each[-1])), *self._kept]:
            if (pickled := dumps_or_none(value, numbers)) is not None:
                give_number(value, len(found), numbers)
                found.append((owner, name, pickled))
            elif is_tensor(value) or _is_users(sys.modules.get(type(value).__module__)):
                raise pickle.PicklingError(f"{owner.__name__}.{name} holds a tensor on a GPU, or has no pickle")
        return found

    def _is_new(self, value: Any) -> bool:
        return id(value) not in self._seen and not isinstance(value, int | float | str | bytes)

    def _members(self) -> Iterator[tuple[Any, str, Any]]:
        for owner in self.owners:
            names = self._names.intersection(vars(owner))
            yield from ((owner, name, vars(owner)[name]) for name in sorted(names) if not name.startswith("__"))

    def _leads(self, value: Any) -> list[Any]:
        if isinstance(value, tuple | list | dict):
            return list(value.values() if isinstance(value, dict) else value)
        if isinstance(value, types.ModuleType):
            self.owners += [value] if _is_users(value) and value.__name__ != "__main__" else []
            return []
        if isinstance(value, type):
            if not _is_users(sys.modules.get(value.__module__)):
                return []
            self.owners.append(value)
            return [*value.__bases__, vars(value).get("__call__"), vars(value).get("__init__"), *_hooks_of(value)]
        if isinstance(value, types.FunctionType):
            return self._leads_of_function(value)
        if isinstance(value, functools.partial):
            return [value.func, value.args, value.keywords]
        if isinstance(value, types.MethodType | types.BuiltinMethodType | staticmethod | classmethod):
            return [getattr(value, name, None) for name in ("__func__", "__self__")]
        if isinstance(value, property | functools.cached_property):
            return [value.fget if isinstance(value, property) else value.func]
        fields = getattr(value, "__dict__", {})
        if _is_users(sys.modules.get(type(value).__module__)):
            return [type(value), *fields.values()]
        return [fields.get(name) for name in ("__wrapped__", "fn", "_init_fn")]  # What decorators keep.

    def _leads_of_function(self, function: types.FunctionType) -> list[Any]:
        if is_installed(function.__code__.co_filename):
            return [vars(function).get("__wrapped__")]
        module = sys.modules.get(function.__globals__.get("__name__", ""))
        names = sorted(names_in(function.__code__))
        self._names.update(names, (each for each in function.__code__.co_consts if isinstance(each, str)))  # getattr
        self.code.append((function.__qualname__, function.__code__.co_code, repr(_constants_in(function.__code__))))
        self._kept += _kept_by(function)
        leads: list[Any] = [module]
        for owner in (function, *(function.__closure__ or ())):
            leads += _variables_of(owner).values()
        package = function.__globals__.get("__package__")
        leads += [sys.modules.get(f"{package}.{name}") for name in names] if package else []  # Relative imports.
        return leads + [function.__globals__.get(name, sys.modules.get(name)) for name in names]


def _variables_of(owner: Any) -> Mapping[str, Any]:
    """A function has its default arguments, and a cell of a closure its contents."""
    if isinstance(owner, types.FunctionType):
        return {name: getattr(owner, name) for name in ("__defaults__", "__kwdefaults__")}
    if isinstance(owner, types.CellType):
        with contextlib.suppress(ValueError):  # It is not assigned yet.
            return {"cell_contents": owner.cell_contents}
        return {}
    variables: Mapping[str, Any] = vars(owner)
    return variables


class _Part:
    """Stands for a function that an importable name leads to, through any decorators, or for a cell of its closure."""

    def __init__(self, place: tuple[str, str, str], number: int, cell: int | None) -> None:
        self.__name__ = place[1]
        self._arguments = place, number, cell

    def __reduce__(self) -> tuple[Any, ...]:
        return _find_part, self._arguments


def _functions_at(module: str, name: str, code_name: str) -> list[Any]:
    """There are several if one decorator is applied again."""
    named = operator.attrgetter(name)(importlib.import_module(module))
    layers: list[Any] = []
    layers.append(inspect.unwrap(getattr(named, "__func__", named), stop=layers.append))
    return [each for each in layers if inspect.isfunction(each) and each.__code__.co_qualname == code_name]


def _find_part(place: tuple[str, str, str], number: int, cell: int | None) -> Any:
    if number >= len(functions := _functions_at(*place)):
        raise AttributeError("{}.{} has no {} when it is imported; decorate it where it is defined".format(*place))
    return functions[number] if cell is None else functions[number].__closure__[cell]


def _kept_by(function: types.FunctionType) -> list[tuple[_Part, str, Any]]:
    """The defaults and the closure's data, which travel with a function only if no name leads to it."""
    if function.__module__ not in sys.modules or not _is_imported(function):
        return []
    place = function.__module__, function.__qualname__, function.__code__.co_qualname
    try:
        number = _functions_at(*place).index(function)
    except (AttributeError, ValueError):
        return []
    return [
        (_Part(place, number, cell), name, value)
        for cell, owner in [(None, function), *enumerate(function.__closure__ or ())]
        for name, value in _variables_of(owner).items()
        if not callable(value)
    ]


def _may_hold_others(value: Any) -> bool:
    return isinstance(value, Collection) or bool(getattr(value, "__dict__", None))


def _may_be_assigned(owner: Any, name: str, value: Any) -> bool:
    """False for what `def` or `class` has put there, and for a package's wrapper of a function, such as a kernel."""
    if isinstance(value, enum.Enum) and type(value) is owner:
        return False
    value = getattr(value, "__func__", value) if isinstance(value, staticmethod | classmethod) else value
    if isinstance(value, types.FunctionType | type):
        home = (owner.__name__, name) if inspect.ismodule(owner) else (owner.__module__, f"{owner.__qualname__}.{name}")
        return (value.__module__, value.__qualname__) != home
    if not callable(value):
        return not hasattr(value, "__get__")
    is_plain = isinstance(value, types.BuiltinFunctionType | types.MethodType | functools.partial)
    is_data = is_instance(value, "torch.nn", "Module") or type(value).__name__ == "constexpr"
    return is_plain or is_data or _is_users(sys.modules.get(type(value).__module__))


def _hooks_of(cls: type) -> list[Any]:
    """The methods that PyTorch calls, which the user's code need not name."""
    return [vars(cls).get(name) for name in ("forward", "backward", "setup_context")]


def _constants_in(code: types.CodeType) -> list[Any]:
    def plain(value: Any) -> Any:
        if isinstance(value, types.CodeType):
            return value.co_code, _constants_in(value)
        return sorted(map(repr, value)) if isinstance(value, frozenset) else value

    return [code.co_names, *map(plain, code.co_consts)]


def _is_imported(owner: Any) -> bool:
    """False for a module or a class that the other process cannot find by its name, and so gets whole."""
    module = owner.__name__ if inspect.ismodule(owner) else owner.__module__
    is_local = "<" in getattr(owner, "__qualname__", "")
    return not is_local and module != "__main__" and origin_of(module.partition(".")[0]) is not None
