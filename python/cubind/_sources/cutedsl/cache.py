"""Launchers in cubind's cache, by their traced code: a launcher is Python, and may read anything."""

import contextlib
import dataclasses
import functools
import gc
import importlib.metadata
import os
import platform
from collections.abc import Iterator, Sequence
from typing import Any

from cubind import _core
from cubind._base.errors import Unsupported
from cubind._base.fork import fork_safe_lock
from cubind._kernels.disk_cache import find_parts
from cubind._sources.cutedsl.tensors import Convention, View
from cubind._sources.cutedsl.workspaces import workspace_bytes

_ABI = 3
"""Raise it when `compiler` would make other code of the same launcher."""

_VARIABLES = "CUTE_DSL_", "CUTE_EXPERIMENTAL_DSL_"
_PLAIN = Convention()

# The DSL keeps the state of a compilation in globals.
_one_at_a_time = fork_safe_lock()


@dataclasses.dataclass(frozen=True)
class Artifacts:
    """What the DSL made of one launcher, with all of its kernels. `ir` is the MLIR module after lowering."""

    name: str
    arch: str
    ptx: str = dataclasses.field(repr=False)
    cubin: bytes = dataclasses.field(repr=False)
    ir: str = dataclasses.field(repr=False)
    _workspace_bytes: tuple[int, ...] = dataclasses.field(default=(), repr=False)
    """Of each piece of scratch that the DSL's compiler asks for."""


class _Hit(BaseException):
    """Ends a compilation after its trace. The DSL would take an Exception for a failure."""


def compiled(
    name: str,
    launcher: Any,
    views: Sequence[View],
    constants: dict[str, Any],
    arch: str,
    options: str,
    convention: Convention = _PLAIN,
) -> tuple[bytes, Artifacts]:
    """The host library, and the rest."""
    variables = sorted(item for item in os.environ.items() if item[0].startswith(_VARIABLES))
    settings = ("cutedsl", _ABI, _dsl_version(), platform.machine(), variables, list(views), arch, options)
    keys: list[bytes] = []

    def look_up(traced: bytes) -> None:
        if b"link-libraries" in traced or "link-libraries" in options:
            return  # Only the names of those files are in the code.
        keys.append(repr(settings).encode() + traced)
        if (found := find_parts(keys[-1])) is not None:
            raise _Hit(*found)

    with _one_at_a_time, _paused_collector():
        try:
            from cubind._sources.cutedsl.compiler import compile_launcher
        except ImportError as error:
            raise Unsupported(f"CuTe DSL cannot be imported ({error}); install cubind[cutedsl]") from None
        try:
            parts = compile_launcher(name, launcher, views, constants, arch, options, convention, look_up)
            library, ptx, cubin, mlir = _core.cached_parts(keys[-1], lambda: parts) if keys else parts
        except _Hit as hit:
            library, ptx, cubin, mlir = hit.args
    ir = mlir.decode()
    return library, Artifacts(name, arch, ptx.decode(), cubin, ir, tuple(workspace_bytes(name, ir)))


@contextlib.contextmanager
def _paused_collector() -> Iterator[None]:
    """The DSL's objects unload GPU code when they are collected, which breaks a stream capture in any thread."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def is_installed() -> bool:
    try:
        return bool(_dsl_version())
    except Unsupported:
        return False


@functools.cache
def _dsl_version() -> str:
    try:
        importlib.metadata.distribution("apache-tvm-ffi")
        return importlib.metadata.version("nvidia-cutlass-dsl")
    except importlib.metadata.PackageNotFoundError as error:
        raise Unsupported(f"{error.name} is not installed; install cubind[cutedsl]") from None
