"""Every way in which the calls of ops are watched. The adapters report here, and `frameworks.watched` sets them up."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any, TypeAlias, TypeVar

from cubind import _core
from cubind._base.spec import Array, Spec
from cubind._calls.invocation import Invocation

Value = TypeVar("Value")
Call: TypeAlias = tuple[Invocation, list[Spec]]
Runner: TypeAlias = Callable[[Invocation, Any], list[Array]]
"""Runs an op on a tuple of the framework's arrays, as the framework would have."""


@dataclasses.dataclass(eq=False)
class Launch:
    launcher: _core.Launcher | _core.LauncherFamily | _core.Framework
    """The framework, if only `differentiate` can repeat it."""
    inputs: tuple[Array, ...]
    outputs: tuple[Array, ...]
    differentiate: Callable[..., tuple[Array, ...]] | None = None
    """Repeats it on other inputs, with its gradient."""


@dataclasses.dataclass(eq=False)
class Lesson:
    """What one eager call came down to, so that it can be repeated without Python."""

    launches: list[Launch] = dataclasses.field(default_factory=list)
    reads_sizes: bool = False


@dataclasses.dataclass(frozen=True, eq=False)
class Watcher:
    """A tool that sees each op of a function, backward ops included, with the values of its inputs."""

    on_call: Callable[[Runner, Invocation, Sequence[Array]], list[Array]]
    """Gives the op's outputs."""
    on_lowering: Callable[[Invocation, Sequence[Spec]], Callable[[Sequence[Array]], None] | None] | None = None
    """Gets JAX's ops instead. What it gives is called with the inputs on each run. Without it, JAX compiles nothing."""


watcher: ContextVar[Watcher | None] = ContextVar("watcher", default=None)

planned: ContextVar[list[Call] | None] = ContextVar("planned", default=None)
"""While there is a list, calls are only added to it, and Specs may stand for arrays."""

lesson: ContextVar[Lesson | None] = ContextVar("lesson", default=None)
"""An eager adapter adds its launches here."""

by_reference: ContextVar[dict[str, bool] | None] = ContextVar("by_reference", default=None)
"""While there is a dict, a user's op is its reference. One with a gradient rule notes here whether it has one."""

cpu_listeners: list[Callable[[Invocation, Sequence[Spec]], None]] = []
"""They hear of the calls that any thread prepares for the CPU, which `cubind cache fill` plans for a GPU too."""


@contextlib.contextmanager
def setting(variable: ContextVar[Value | None], value: Value) -> Iterator[Value]:
    token = variable.set(value)
    try:
        yield value
    finally:
        variable.reset(token)


def is_uncompiled() -> bool:
    """True if JAX's ops go to `on_call`, so that one whose values are hidden has to be refused."""
    return (current := watcher.get()) is not None and current.on_lowering is None


def offer(run: Runner, invocation: Invocation, inputs: Sequence[Array]) -> list[Array]:
    """An adapter calls this where it has an op and the values of its inputs."""
    if (current := watcher.get()) is None:
        return run(invocation, inputs)
    # What the watcher runs is its own, and must not be remembered as the way to repeat the caller's call.
    with setting(watcher, None), setting(lesson, None):
        return current.on_call(run, invocation, inputs)


def note_sizes_read() -> None:
    """Python has acted on the sizes of this call's arrays, so it has to see a call with other sizes too."""
    if (current := lesson.get()) is not None:
        current.reads_sizes = True


def announce_cpu_call(invocation: Invocation, inputs: Sequence[Spec]) -> None:
    for listener in cpu_listeners:
        listener(invocation, inputs)
