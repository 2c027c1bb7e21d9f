"""Subprocesses, for code that may crash or hang, and for what needs a cold start."""

from __future__ import annotations

import contextlib
import multiprocessing.connection
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from cubind._base.errors import Error, InvalidArgument, KernelFault, Unsupported, describe

_T = TypeVar("_T")

SETUP_SECONDS = 300
"""For what runs no kernel but may take long."""
_EXIT_SECONDS = 5


class Failure(Error):
    """The process is gone, and `status` says why: "fault" or "hang"."""

    def __init__(self, status: str, detail: str, refusal: Error | None = None) -> None:
        super().__init__(detail)
        self.status = status
        self.refusal = refusal
        """The error, if it is one that any process would have raised: before a launch, or in the emulator."""


class Worker:
    """A process that holds one object, and calls functions on it. Each failure ends it: a fault spoils its context."""

    def __init__(self, environment: Mapping[str, str] | None = None) -> None:
        self._environment = environment
        self._pending = 0
        self._failure: Failure | None = None
        self.is_alive = False
        self.output = ""
        """The last lines that it printed, once it has ended."""

    def hold(self, make: Callable[..., object], *args: Any, then_exit: bool = False) -> None:
        """Has it replace its object by `make(*args)`, in a new process if need be. This does not wait."""
        if not self.is_alive:
            self._start()
        self._send("exit" if then_exit else "hold", make, args)

    def ask(self, timeout: float | None, function: Callable[..., _T], *args: Any) -> _T:
        """Gives `function(object, *args)`."""
        self._send("call", function, args)
        result: _T = self.wait(timeout)
        return result

    def wait(self, timeout: float | None = None) -> Any:
        """Until it has done all that it was given. After a failure, this raises the same again."""
        result = None
        try:
            while self._pending and self._failure is None:
                if self._connection.poll(timeout):
                    error, result = self._connection.recv()
                    self._pending -= 1
                    self._failure = None if error is None else Failure("fault", error, result)
                else:
                    self._failure = Failure("hang", f"it was still running after {timeout:.1f} s")
        except (EOFError, OSError):
            self._failure = Failure("fault", self._last_words())
        except BaseException:
            self.close()
            raise
        if self._failure is not None:
            self.close()
            raise self._failure
        return result

    def close(self) -> None:
        if not self.is_alive:
            return
        self.is_alive = False
        assert self._process.stdin is not None
        with self._log, self._connection, self._process.stdin:
            self._process.kill()
            self._await_exit()
            self._log.seek(0)
            self.output = "\n".join(self._log.read().decode(errors="replace").strip().splitlines()[-5:])

    def _start(self) -> None:
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        ours, theirs = socket.socketpair()
        with theirs:
            theirs.setblocking(True)
            streams: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": self._log, "pass_fds": [theirs.fileno()]}
            self._process = start_python(serve, str(theirs.fileno()), environment=self._environment, **streams)
        ours.setblocking(True)
        self._connection = multiprocessing.connection.Connection(ours.detach())
        self.is_alive, self._pending, self._failure = True, 0, None

    def _send(self, *request: object) -> None:
        with contextlib.suppress(OSError):  # `wait` then finds that the process is gone.
            self._connection.send(request)
        self._pending += 1

    def _await_exit(self) -> None:
        with contextlib.suppress(subprocess.TimeoutExpired):  # A process that is stuck in the driver does not die.
            self._process.wait(_EXIT_SECONDS)

    def _last_words(self) -> str:
        self._await_exit()
        status = self._process.returncode
        self.close()
        cause = f" ({signal.strsignal(-status)})" if status and status < 0 else ""
        last_line = self.output.rpartition("\n")[2]
        return f"its process ended with status {status}{cause}{last_line and ': '}{last_line}"


def start_python(
    function: Callable[..., None],
    *arguments: str,
    under: Sequence[str] = (),
    environment: Mapping[str, str] | None = None,
    **streams: Any,
) -> subprocess.Popen[bytes]:
    """Calls one of our functions in a process that finds the same packages as this one."""
    program = f"import sys; from {function.__module__} import {function.__name__} as main; main(*sys.argv[1:])"
    variables = {**(environment or os.environ), "PYTHONPATH": os.pathsep.join(filter(None, map(str, sys.path)))}
    command = [*under, sys.executable, "-P", "-u", "-c", program, *arguments]
    return subprocess.Popen(command, env=variables, stderr=subprocess.STDOUT, **streams)


def end_with_parent() -> None:
    """Even while a kernel hangs."""
    os.read(0, 1)
    os._exit(0)


def serve(channel: str) -> None:
    threading.Thread(target=end_with_parent, daemon=True).start()
    connection, held, action = multiprocessing.connection.Connection(int(channel)), None, "hold"
    while action != "exit":
        action, function, args = connection.recv()
        try:
            if action == "call":
                connection.send((None, function(held, *args)))
                continue
            held = None  # Its memory is then free for the next.
            held = function(*args)
            connection.send((None, None))
        except Exception as error:
            refusal = error if isinstance(error, InvalidArgument | Unsupported | KernelFault) else None
            text = str(error) if isinstance(error, Error) else describe(error)
            connection.send((text.partition("; an earlier kernel")[0], refusal))
