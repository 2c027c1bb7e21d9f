"""Runs rigs in a process of their own: a kernel that faults ruins its process's use of the GPU, and one may hang."""

from __future__ import annotations

import os
import pickle
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from typing import Any

from cubind._check.rig import Poison, Rig, Trial, gpu_rig
from cubind._errors import Error
from cubind._plan import Plan
from cubind._spec import Array

_START_SECONDS = 120


class Lost(Exception):
    """The run did not come back. `kind` is "crash" or "hang"."""

    def __init__(self, kind: str, reason: str) -> None:
        super().__init__(reason)
        self.kind = kind


class Worker:
    """Its process starts when it is needed, and anew after `close` or a loss."""

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._process: subprocess.Popen[bytes] | None = None

    def load(self, plan: Plan, device: int, inputs: Sequence[Array]) -> None:
        if self._process is None:
            self._start()
        try:
            self._ask((plan, device, inputs), _START_SECONDS + self._timeout)
        except Lost as loss:
            raise Error(f"check cannot set {plan.name} up in a second process: {loss}") from None

    def run(self, poison: Poison) -> Trial:
        trial: Trial = self._ask(poison, self._timeout)
        return trial

    def close(self, patience: float = 30) -> str:
        """Gives what the process printed."""
        if self._process is None:
            return ""
        process, self._process = self._process, None
        self._socket.close()
        try:
            process.wait(patience)
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()
        with self._log:
            self._log.seek(0)
            return self._log.read().decode(errors="replace").strip()

    def _start(self) -> None:
        self._socket, theirs = socket.socketpair()
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        with theirs:
            self._process = start_python(serve, stdin=theirs.fileno(), stdout=self._log)

    def _ask(self, request: Any, seconds: float) -> Any:
        self._socket.settimeout(seconds)
        try:
            answer = _exchange(self._socket, request)
        except TimeoutError:
            self.close(patience=0)
            raise Lost("hang", f"it did not finish within {seconds:g} s") from None
        except (OSError, EOFError, pickle.UnpicklingError):
            raise Lost("crash", f"its process died: {self.close()[-500:] or 'it printed nothing'}") from None
        except BaseException:
            self.close(patience=0)
            raise
        if isinstance(answer, Error):
            self.close()
            # A plain Error comes from the driver. The others refuse the call, as they would have in the caller.
            raise Lost("crash", str(answer).partition("; an earlier kernel")[0]) if type(answer) is Error else answer
        return answer


def start_python(
    function: Callable[..., None], *arguments: str, under: Sequence[str] = (), **streams: Any
) -> subprocess.Popen[bytes]:
    """Calls one of our functions in a process that finds the same packages as this one."""
    program = f"import sys; from {function.__module__} import {function.__name__} as main; main(*sys.argv[1:])"
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
    command = [*under, sys.executable, "-P", "-c", program, *arguments]
    return subprocess.Popen(command, env=environment, stderr=subprocess.STDOUT, **streams)


def _exchange(channel: socket.socket, message: Any) -> Any:
    """The two sides take turns, so no reader ever takes in a part of the next message."""
    with channel.makefile("wb") as stream:
        pickle.dump(message, stream, protocol=5)
    return _receive(channel)


def _receive(channel: socket.socket) -> Any:
    with channel.makefile("rb") as stream:
        return pickle.load(stream)


def serve() -> None:
    channel = socket.socket(fileno=0)
    rig: Rig | None = None
    try:
        request = _receive(channel)
        while True:
            answer: Trial | Error | None = None
            try:
                if isinstance(request, Poison) and rig:
                    answer = rig.run(request)
                else:
                    plan, device, inputs = request
                    rig = None  # Its memory is then free for the next.
                    rig = gpu_rig(plan._core, device, inputs)
            except Error as error:
                answer = error
            request = _exchange(channel, answer)
    except (EOFError, ConnectionError):
        pass
