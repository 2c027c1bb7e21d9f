"""A function as it is now, for another process.

cloudpickle stores a lambda or a function of `__main__` with the values that it reads, and any other by its name. The
other process imports those afresh, so the variables that they read of the user's own modules are sent along.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import inspect
import io
import linecache
import marshal
import operator
import pickle
import re
import sys
import threading
import types
from collections.abc import Callable, Iterator
from typing import Any

import cloudpickle

from cubind._base.by_name import is_instance
from cubind._base.errors import InvalidArgument
from cubind._base.fork import fork_safe_lock
from cubind._calls.object_state import names_in
from cubind._recording.footprint import is_installed, origin_of

_lock = fork_safe_lock()
_RANDOM_ID = re.compile("[0-9a-f]{32}")
_LOCKS = {type(threading.Lock()): "Lock", type(threading.RLock()): "RLock"}


def take(name: str, function: Callable[..., Any] | str, *values: Any) -> bytes:
    reached = _Reached()
    reached.visit(_loaded(function) if isinstance(function, str) else function)
    reached.visit(values)
    try:
        with _by_value([owner for owner in reached.owners if inspect.ismodule(owner) and not _is_imported(owner)]):
            return _dumps((reached.code, reached.variables(), _dumps((function, *values))))
    except (pickle.PicklingError, TypeError, ValueError, RecursionError) as error:
        raise InvalidArgument(
            f"{name} cannot be sent to the process that records it: {error}; make what it needs inside the function, "
            'or name it as "module:function"'
        ) from None


def import_modules(snapshot: bytes) -> None:
    _contents(pickle.loads(snapshot)[-1])


def restore(snapshot: bytes) -> tuple[Any, ...]:
    """The function and the values."""
    _, variables, contents = pickle.loads(snapshot)
    for owner, name, value in variables:
        current = vars(owner).get(name)
        if not (callable(current) and _dumps_or_none(current) == value):
            setattr(owner, name, pickle.loads(value))
    return _contents(contents)


def _contents(pickled: bytes) -> tuple[Any, ...]:
    function, *values = pickle.loads(pickled)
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

    def visit(self, value: Any) -> None:
        pending = [value]
        while pending:
            if self._is_new(value := pending.pop()):
                self._seen[id(value)] = value
                pending += self._leads(value)
            pending = pending or [each for _, _, each in self._members() if self._is_new(each)]

    def variables(self) -> list[tuple[Any, str, bytes]]:
        """A container that has no pickle, such as a cache of compiled kernels, stays as it is imported."""
        found = []
        for owner, name, value in self._members():
            if _may_be_assigned(owner, name, value) and _is_imported(owner):
                if (pickled := _dumps_or_none(value)) is not None:
                    found.append((owner, name, pickled))
                elif _is_tensor(value) or _is_users(sys.modules.get(type(value).__module__)):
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
        leads = [module, function.__defaults__, function.__kwdefaults__]
        for cell in function.__closure__ or ():
            with contextlib.suppress(ValueError):  # It is not assigned yet.
                leads.append(cell.cell_contents)
        package = function.__globals__.get("__package__")
        leads += [sys.modules.get(f"{package}.{name}") for name in names] if package else []  # Relative imports.
        return leads + [function.__globals__.get(name, sys.modules.get(name)) for name in names]


def _may_be_assigned(owner: Any, name: str, value: Any) -> bool:
    """False for what `def` or `class` has put there, and for a package's wrapper of a function, such as a kernel."""
    value = getattr(value, "__func__", value) if isinstance(value, staticmethod | classmethod) else value
    if isinstance(value, types.FunctionType | type):
        home = (owner.__name__, name) if inspect.ismodule(owner) else (owner.__module__, f"{owner.__qualname__}.{name}")
        return (value.__module__, value.__qualname__) != home
    if not callable(value):
        return not hasattr(value, "__get__")
    is_plain = isinstance(value, types.BuiltinFunctionType | types.MethodType | functools.partial)
    is_data = is_instance(value, "torch.nn", "Module") or type(value).__name__ == "constexpr"
    return is_plain or is_data or _is_users(sys.modules.get(type(value).__module__))


def _is_tensor(value: Any) -> bool:
    return is_instance(value, "torch", "Tensor")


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


def _dumps(value: Any) -> bytes:
    stream = io.BytesIO()
    _Pickler(stream).dump(value)
    return stream.getvalue()


def _dumps_or_none(value: Any) -> bytes | None:
    with contextlib.suppress(Exception):
        return _dumps(value)
    return None


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, types.CodeType):  # With its file, which CuTe DSL reads and messages name.
            return marshal.loads, (marshal.dumps(value, 2),)  # Later versions depend on reference counts.
        if inspect.ismodule(value) and type(value) is not types.ModuleType:  # Such as torch.ops.
            return importlib.import_module, (value.__name__,)
        if type(value) in _LOCKS:
            return _new_lock, (_LOCKS[type(value)],)
        if _is_tensor(value) and not value.is_cpu:
            raise pickle.PicklingError("it holds a tensor on a GPU, which must be one of its arguments")
        if is_instance(value, "triton.runtime.jit", "JITCallable"):
            return _of_triton(value)
        reduced = super().reducer_override(value)
        is_whole_class = isinstance(value, type) and isinstance(reduced, tuple) and len(reduced) > 2
        return _alike_in_each_process(*reduced) if is_whole_class else reduced


def _alike_in_each_process(make: Any, args: tuple[Any, ...], state: Any, *rest: Any) -> Any:
    """cloudpickle gives a class a random id, and PyTorch gives an autograd function a numbered twin."""
    state[0].pop("_backward_cls", None)
    return make, tuple(None if isinstance(x, str) and _RANDOM_ID.fullmatch(x) else x for x in args), state, *rest


def _new_lock(kind: str) -> Any:
    return getattr(threading, kind)()


def _of_triton(kernel: Any) -> Any:
    """Without what it has compiled. It reads its source when it is made, and a notebook's is in no file."""
    settings = ("do_not_specialize", "do_not_specialize_on_alignment", "debug", "noinline")
    keywords = {name: getattr(kernel, name) for name in settings if hasattr(kernel, name)}
    return _triton_function, (type(kernel), kernel.fn, kernel.raw_src, kernel.starting_line_number, keywords)


def _triton_function(cls: type, function: Any, lines: list[str], first_line: int, keywords: dict[str, Any]) -> Any:
    file = function.__code__.co_filename
    linecache.cache[file] = (0, None, ["\n"] * (first_line - 1) + lines, file)
    try:
        return cls(function, **keywords)
    finally:
        del linecache.cache[file]
