"""Makes Triton compile for an architecture, whatever GPU there is."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

from triton.backends.compiler import GPUTarget
from triton.runtime import driver

from cubind._base.fork import fork_safe_lock

_one_at_a_time = fork_safe_lock()


class _Driver:
    """Triton has one driver for all threads, so the others must still reach the real one."""

    def __init__(self, arch: str, real: Any) -> None:
        target = GPUTarget("cuda", int(arch.removeprefix("sm_").rstrip("af")), 32)
        self._thread, self._real = threading.get_ident(), real
        # A kernel keeps what it has compiled by device, so no launch of the user's own meets what is compiled here.
        self._answers = {"get_current_target": target, "get_current_device": target, "get_current_stream": None}

    def __getattr__(self, name: str) -> Any:
        if threading.get_ident() == self._thread and name in self._answers:
            return lambda *_: self._answers[name]
        return getattr(self._real or driver.default, name)


@contextlib.contextmanager
def compiling_for(arch: str) -> Iterator[None]:
    """Kernels ask the driver too, through `tl.target_info`, so a target for `triton.compile` is not enough."""
    with _one_at_a_time:
        real = driver._active  # Reading `active` would make a driver, which needs PyTorch and a GPU.
        driver.set_active(_Driver(arch, real))
        try:
            yield
        finally:
            driver.set_active(real)
