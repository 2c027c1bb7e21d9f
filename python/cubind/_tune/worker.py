"""The process that runs the candidates. One that faults spoils its context, and one that hangs can only be killed."""

from __future__ import annotations

import contextlib
import dataclasses
import multiprocessing.connection
import os
import socket
import subprocess
import tempfile
import threading
from typing import Any

from cubind import _core
from cubind._check.worker import start_python
from cubind._spec import Array
from cubind._tune.array_files import ArrayFile


class Failure(Exception):
    """The process is gone, and `status` says why: "fault" or "hang"."""

    def __init__(self, status: str, detail: str) -> None:
        super().__init__(detail)
        self.status = status


@dataclasses.dataclass(frozen=True)
class Setup:
    device: int
    baseline: bytes
    inputs: list[ArrayFile]
    expected: list[ArrayFile]
    tolerance: float | None
    sets: int


class Worker:
    """Starts at once. It imports no framework."""

    def __init__(self) -> None:
        self.is_alive = True
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        ours, theirs = socket.socketpair()
        with theirs:
            theirs.setblocking(True)
            channel = theirs.fileno()
            self._process = start_python(
                serve, str(channel), stdin=subprocess.PIPE, stdout=self._log, pass_fds=[channel]
            )
        ours.setblocking(True)
        self._connection = multiprocessing.connection.Connection(ours.detach())

    def ask(self, timeout: float, method: str, *args: Any) -> Any:
        """Calls a method of `_Server`."""
        try:
            self._connection.send((method, args))
            if not self._connection.poll(timeout):
                raise Failure("hang", f"it was still running after {timeout:.1f} s")
            error, result = self._connection.recv()
            if error is not None:
                raise Failure("fault", error)
        except (EOFError, OSError):
            failure = Failure("fault", self._last_words())
            self.close()
            raise failure from None
        except BaseException:
            self.close()
            raise
        return result

    def close(self) -> None:
        self.is_alive = False
        with self._process, self._log, self._connection:
            self._process.kill()

    def _last_words(self) -> str:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(5)
        self._log.seek(0)
        last_line = self._log.read().decode(errors="replace").strip().rpartition("\n")[2]
        return f"its process ended with status {self._process.returncode}{last_line and ': '}{last_line}"


class _Server:
    def __init__(self) -> None:
        self._trials: _core.Trials | None = None
        self._arrays: list[list[Array]] = []

    def load(self, setup: Setup) -> None:
        self._trials = None
        self._arrays = [[file.read() for file in files] for files in (setup.inputs, setup.expected)]
        inputs, expected = ([(x.ctypes.data, x.shape, x.dtype.name) for x in arrays] for arrays in self._arrays)
        baseline = _core.Plan.deserialize(setup.baseline)
        self._trials = _core.Trials(setup.device, baseline, inputs, expected, setup.tolerance, setup.sets)

    def add(self, plan: bytes) -> int:
        assert self._trials is not None
        return self._trials.add(_core.Plan.deserialize(plan))

    def check(self, number: int, thorough: bool) -> str | None:
        assert self._trials is not None
        return self._trials.check(number, thorough)

    def time(self, number: int, calls: int) -> float:
        assert self._trials is not None
        return self._trials.time(number, calls)


def _end_with_parent() -> None:
    """Even while a kernel hangs."""
    os.read(0, 1)
    os._exit(0)


def serve(channel: str) -> None:
    threading.Thread(target=_end_with_parent, daemon=True).start()
    connection, server = multiprocessing.connection.Connection(int(channel)), _Server()
    _core.why_no_gpu()  # Starts the driver while the parent is still busy.
    while True:
        method, args = connection.recv()
        try:
            connection.send((None, getattr(server, method)(*args)))
        except Exception as error:
            connection.send((str(error).partition("; an earlier kernel")[0] or type(error).__name__, None))
