"""The errors that cubind raises, from Python and from C++ alike."""

import warnings


class Error(Exception):
    """The base of cubind's errors."""


class InvalidArgument(Error, ValueError):
    """The caller's input is wrong. No other backend is tried."""


class CompileError(Error):
    """A source does not compile. No other backend is tried."""


class Unsupported(Error):
    """The input is sound, but this backend, card or installation cannot serve it.

    A plan function raises it to decline.
    """


class FallbackError(Error):
    """The first choice of backend declined, and CUBIND_ON_FALLBACK=error forbids another."""


class KernelFault(Error):
    """The emulator has seen a kernel do what is undefined on a GPU. The message has the line, threads and address."""

    def __init__(self, message: str, kind: str = "", buffer: str | None = None) -> None:
        super().__init__(message)
        self.kind = kind
        """Such as "out of bounds" or "data race"."""
        self.buffer = buffer or None
        """The name of the Plan's buffer that the address is in or near, if there is one."""


class FallbackWarning(UserWarning):
    """The first choice of backend declined, and another one runs."""


def describe(error: BaseException) -> str:
    """One line, for a row of a report."""
    text = " ".join(str(error).split())
    return (text if isinstance(error, Error) else f"{type(error).__name__}: {text}")[:400]


def warn_of_fallback(message: str) -> None:
    warnings.warn(message, FallbackWarning, stacklevel=2)
