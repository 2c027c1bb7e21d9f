"""The process that has imported PyTorch and the vendors' packages. Each recording runs in a fork of it.

So no recording sees what another has left in a vendor's caches, and only the first waits for the imports.
"""

from __future__ import annotations

import contextlib
import faulthandler
import gc
import importlib
import os
import pickle
import sys
import threading
import traceback
import warnings
from pathlib import Path
from typing import Any

from cubind._base.errors import Error, InvalidArgument, Unsupported, describe
from cubind._base.import_hook import when_imported
from cubind._recording import snapshot
from cubind._recording.child import watching
from cubind._recording.footprint import Footprint
from cubind._recording.request import Card, Request
from cubind._tools.worker import end_with_parent

_WORTH_IMPORTING = ("cutlass.", "sympy.", "torch.", "triton.")


class Host:
    def __init__(self, card: Card, variables: dict[str, str]) -> None:
        watching.take_variables(variables)
        watching.start()
        os.environ["CUTE_DSL_ARCH"] = card.arch
        try:
            from cubind._recording.child import configs, modes, native, torch_cuda, triton_launches
        except ImportError as error:
            raise Unsupported(f"recording needs PyTorch and Triton ({error}); install cubind[from-torch]") from None
        properties = torch_cuda.Properties(card)
        torch_cuda.install(properties)
        triton_launches.install(properties)
        modes.note_custom_ops()
        native.install()
        when_imported("cutlass", lambda: _patch_cutedsl(properties))
        when_imported("tvm_ffi", native.guard_tvm_ffi)
        when_imported("quack.autotuner", configs.pin_quack)

    def start(self, request: Request, variables: dict[str, str], modules: list[str], folder: Path) -> int:
        """Gives the id of the fork. `modules` are those that an earlier one had to import."""
        from cubind._recording.child import fusion, modes, tape

        watching.take_variables(variables)
        for name in modules:
            with contextlib.suppress(Exception):
                importlib.import_module(name)
        try:
            with modes.recording(is_importing=True):
                snapshot.import_modules(request.snapshot)
                fusion.flush()
        except (Exception, SystemExit, tape.Refusal) as error:  # It ends this process, whose imports are half done.
            raise _explained(request.name, [*tape.refusals, error][0]) from None
        gc.freeze()  # A fork's collections then pass over all that is imported.
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            if pid := os.fork():
                return pid
        try:
            _record(request, folder)
        finally:
            os._exit(0)

    def status(self, pid: int) -> int | None:
        """None while it runs."""
        ended, status = os.waitpid(pid, os.WNOHANG)
        return os.waitstatus_to_exitcode(status) if ended else None

    def footprint(self) -> Footprint:
        return watching.finished()


def _patch_cutedsl(properties: Any) -> None:
    from cubind._recording.child import dsl_launches

    dsl_launches.install(properties)


def _record(request: Request, folder: Path) -> None:
    from cubind._recording.child import modes, passes, tape

    threading.Thread(target=end_with_parent, daemon=True).start()
    log = os.open(folder / "log", os.O_WRONLY | os.O_CREAT)
    for stream in (1, 2):
        os.dup2(log, stream)
    faulthandler.enable(log, all_threads=False)
    known = set(sys.modules)
    outcome: Any = None
    try:
        with modes.recording(is_importing=True):
            contents = snapshot.restore(request.snapshot)
        outcome = passes.record(request, *contents)
    except tape.Refusal:
        pass
    except BaseException as error:
        tape.refusals.append(error)
    if tape.refusals:
        outcome = _explained(request.name, tape.refusals[0])
    modules = [name for name in sys.modules if name not in known and name.startswith(_WORTH_IMPORTING)]
    (folder / "outcome").write_bytes(pickle.dumps((outcome, watching.finished(), modules)))


def _explained(name: str, error: BaseException) -> Error:
    if isinstance(error, Error):
        return type(error)(f"{name} cannot be recorded: {error}")
    kind = Unsupported if isinstance(error, ImportError | NotImplementedError) else InvalidArgument
    explained = kind(f"{name} raised {describe(error)}")
    explained.add_note("While it was recorded:\n" + "".join(traceback.format_tb(error.__traceback__)).rstrip())
    return explained
