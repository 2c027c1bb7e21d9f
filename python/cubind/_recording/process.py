"""Has a request recorded by another process, so that this one is never patched, and needs no PyTorch."""

from __future__ import annotations

import contextlib
import os
import pickle
import re
import signal
import sys
import tempfile
import threading
import time
from pathlib import Path
from typing import Any

from cubind._base.errors import Error, Unsupported
from cubind._base.fork import fork_safe_lock
from cubind._recording.child.host import Host
from cubind._recording.footprint import OVERRIDES, Footprint, compiler_settings
from cubind._recording.program import Recording
from cubind._recording.request import Card, Request
from cubind._tools.worker import Failure, Worker

_IDLE_SECONDS = 60
_POLL_SECONDS = 0.02
_lock = fork_safe_lock()


class _Server:
    """A Host, for as long as it is used and what it has read stays the same."""

    current: _Server | None = None

    def __init__(self, card: Card) -> None:
        self._surroundings = _surroundings(card)
        self._worker = Worker({**os.environ, **OVERRIDES})
        self._worker.hold(Host, card, dict(os.environ))
        self._footprint = Footprint()
        self._timer: threading.Timer | None = None
        self.modules: list[str] = []
        self.jobs = 0

    @classmethod
    def for_card(cls, card: Card) -> _Server:
        server = cls.current
        if server is None or not server._serves(card):
            cls.current = cls(card)
            if server is not None and server._surroundings[0] == os.getpid():
                server.close_if_idle()
        assert cls.current is not None
        return cls.current

    def _serves(self, card: Card) -> bool:
        return self._worker.is_alive and self._surroundings == _surroundings(card) and self._footprint.is_current()

    def start(self, request: Request, folder: Path) -> int:
        modules, self.modules = self.modules, []
        pid = self._worker.ask(None, Host.start, request, dict(os.environ), modules, folder)
        self._footprint = self._worker.ask(None, Host.footprint)
        self.jobs += 1
        return pid

    def wait(self, pid: int) -> int:
        try:
            while True:
                with _lock:
                    if (status := self._worker.ask(None, Host.status, pid)) is not None:
                        return status
                time.sleep(_POLL_SECONDS)
        except KeyboardInterrupt:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
            raise
        finally:
            with _lock:
                self.jobs -= 1
                if self._timer:
                    self._timer.cancel()
                self._timer = threading.Timer(_IDLE_SECONDS, self.close_if_idle)
                self._timer.daemon = True
                self._timer.start()

    def close_if_idle(self) -> None:
        with _lock:
            if not self.jobs:
                self._worker.close()


def _surroundings(card: Card) -> tuple[Any, ...]:
    return os.getpid(), card, list(sys.path), os.getcwd(), compiler_settings()


def record(request: Request) -> tuple[Recording, Footprint]:
    """Several threads may call it at once."""
    with tempfile.TemporaryDirectory(prefix="cubind-") as name:
        folder = Path(name)
        try:
            with _lock:
                server = _Server.for_card(request.card)
                pid = server.start(request, folder)
            status = server.wait(pid)
        except Failure as failure:
            raise failure.refusal or Unsupported(f"{request.name} cannot be recorded: {failure}") from None
        if status != 0 or not (folder / "outcome").exists():
            raise Unsupported(f"{request.name} cannot be recorded: {_why_it_ended(status, folder / 'log')}")
        outcome, footprint, server.modules = pickle.loads((folder / "outcome").read_bytes())
    if isinstance(outcome, Error):
        raise outcome
    return outcome, footprint


def _why_it_ended(status: int, log: Path) -> str:
    output = log.read_text(errors="replace").strip() if log.exists() else ""
    if status == -signal.SIGSEGV:
        frames = re.findall(r'File "(.*)", line (\d+)', output.rpartition("Fatal Python error")[2])
        own = (f"{file}:{line}" for file, line in frames if not re.search("/(cubind/_recording|torch)/", file))
        return f"at {next(own, 'its start')}, native code crashed, as it does if it reads a tensor on the host"
    return f"its process ended with status {status}: {output[-400:]}"
