"""Gives the emulator's faults their own type again, after XLA has carried them as text."""

import contextlib
import re
from collections.abc import Iterator

import jax

from cubind._base.errors import KernelFault

_FAULT = re.compile(r"cubind\.KernelFault\((?P<kind>[^,]*), (?P<buffer>.*?)\): (?P<message>.*)", re.DOTALL)


@contextlib.contextmanager
def as_kernel_faults() -> Iterator[None]:
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError) as error:  # A repeated call of a jitted function raises the second.
        if (found := _FAULT.search(str(error))) is None:
            raise
        raise KernelFault(**found.groupdict()).with_traceback(error.__traceback__) from None
