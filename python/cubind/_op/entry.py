"""What every public function on arrays has around it: quick repeats, a form for torch.compile, and `.plan`."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar, cast

from cubind import _core
from cubind._adapters.frameworks import PLANNER
from cubind._base.containers import CONTAINERS
from cubind._base.errors import Unsupported
from cubind._base.spec import Array
from cubind._calls import handles, watching
from cubind._kernels.plan import Plan

Function = TypeVar("Function", bound=Callable[..., Any])


def entry(function: Function) -> Function:
    """Decorates a public function whose work depends only on its arrays' specs and its other arguments.

    A library op's call is repeated for any sizes, unless the function calls `watching.note_sizes_read`.
    """
    return _entry(function, dict, (), ())


def entry_with(
    prepare: Callable[..., dict[str, Any]] = dict, *keywords: str, autocast: tuple[str, ...] = ()
) -> Callable[[Function], Function]:
    """The same, but if a call has any of `keywords`, `prepare(args, kwargs)` first replaces its keyword arguments.

    `autocast` names the arguments that `torch.autocast` casts.
    """
    return lambda function: _entry(function, prepare, keywords, autocast)


def _entry(
    function: Function, prepare: Callable[..., dict[str, Any]], keywords: tuple[str, ...], autocast: tuple[str, ...]
) -> Function:
    repeats = _core.Repeats()
    places = {name: list(inspect.signature(function).parameters).index(name) for name in autocast}

    def compiled(*args: Any, **kwargs: Any) -> Any:
        if places and handles.is_autocasting():
            args, kwargs = handles.autocast(places, args, kwargs)
        return function(*args, **kwargs)

    handle = handles.register(compiled)

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        has_keyword = False  # After a graph break inside a loop, torch.compile would give up on this function.
        for keyword in keywords:
            has_keyword = has_keyword or keyword in kwargs
        if has_keyword:
            kwargs = prepare(args, kwargs)
        if handles.is_compiling():
            return handles.call_opaquely(handle, args, kwargs)
        if places and handles.is_autocasting():  # First, so that a repeat is known by the dtypes that it runs in.
            args, kwargs = handles.autocast(places, args, kwargs)
        result = repeats.run(args, kwargs)
        # torch.compile may have given up on `prepare`, and left this call to Python.
        if result is None and has_keyword:
            return handles.call_unread(call_and_remember, repeats, function, args, kwargs)
        return call_and_remember(repeats, function, args, kwargs) if result is None else result

    # The handle lasts only as long as its function.
    vars(call).update(plan=functools.partial(plan_of, function), _compiled=compiled)
    return cast(Function, call)


def plan_of(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Plan:
    """The Plan for these arguments, in which a Spec may stand for any array. It compiles, but runs nothing."""
    calls, _ = PLANNER.calls_of(function, args, kwargs)
    if len(calls) != 1:
        raise Unsupported(f"{function.__name__} is {len(calls)} ops, and a Plan is one; plan each of them")
    invocation, specs = calls[0]
    choice = invocation.for_emulator().choose(specs)
    if choice.plan is None:
        reasons = "".join(f"\n  {reason}" for reason in choice.declined)
        raise Unsupported(f"{invocation.name} has no Plan for {specs}, since only its reference serves them:{reasons}")
    return Plan(choice.plan)


def call_and_remember(
    repeats: _core.Repeats, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """If the call is one eager launch on its own arguments, `repeats` learns to do the same without `function`."""
    lesson = watching.Lesson()
    token = watching.lesson.set(lesson)
    try:
        result = function(*args, **kwargs)
    finally:
        watching.lesson.reset(token)
    if len(lesson.launches) == 1:
        (launch,) = lesson.launches
        outputs = launch.outputs
        try:
            pack = None if result is outputs[0] else _packer(result, [id(output) for output in outputs])
        except ValueError:
            return result
        repeats.remember(
            args, kwargs, launch.launcher, launch.inputs, pack, launch.differentiate, not lesson.reads_sizes
        )
    return result


def _packer(result: Any, output_ids: list[int]) -> Callable[[tuple[Array, ...]], Any]:
    """Puts another call's outputs where `result` has this one's. Raises ValueError if it holds anything else."""
    cls = type(result)
    if result is None:
        return lambda outputs: None
    if cls in (tuple, list):
        if [id(item) for item in result] == output_ids:
            return cast(Callable[..., Any], cls)
        parts = [_packer(item, output_ids) for item in result]
        return lambda outputs: cls([part(outputs) for part in parts])
    if cls is dict:
        entries = [(key, _packer(item, output_ids)) for key, item in result.items()]
        return lambda outputs: {key: part(outputs) for key, part in entries}
    if cls not in CONTAINERS:
        index = output_ids.index(id(result))
        return lambda outputs: outputs[index]
    arrays = [field for field in CONTAINERS[cls].arrays if getattr(result, field) is not None]
    places = [(field, output_ids.index(id(getattr(result, field)))) for field in arrays]
    fixed = vars(result) | dict.fromkeys(arrays)

    def pack(outputs: tuple[Array, ...]) -> Any:
        instance = object.__new__(cls)
        fields = instance.__dict__
        fields.update(fixed)
        for field, index in places:
            fields[field] = outputs[index]
        return instance

    return pack
