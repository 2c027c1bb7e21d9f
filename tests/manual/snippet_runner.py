"""Runs the Python of a page from top to bottom, as a reader would, in the working folder."""

import contextlib
import importlib.util
import io
import re
import sys
import types
from pathlib import Path

import cubind as cb
from cubind import _core
from cubind._calls import watching
from cubind._op.user_invocation import UserInvocation
from tests.manual.pages import blocks

OPTIONAL = (
    "cupy",
    "cutlass",
    "diffusers",
    "flash_attn",
    "flax",
    "safetensors",
    "torch",
    "torchao",
    "transformers",
    "triton",
)
NEEDS_GPU = "needs a GPU"
NOT_EMULATED = ("cutedsl.md", "other-kernels.md", "From `cutlass.jax`", "Export", "6. Train")
"""Pages and sections. A launcher is host code, an emulated program cannot be exported, and training takes too long."""


class Reader:
    """With no GPU, the page's own ops run in the emulator, and what it cannot run is still planned for CUBIND_ARCH."""

    def __init__(self, has_gpu, monkeypatch):
        self._has_gpu, self._monkeypatch = has_gpu, monkeypatch
        self._plans_library_ops = self._emulates = False
        self.results = {}
        """By a section's title, the page's names as they were at its end."""
        self.missing = {}
        """By a section's title, the package for want of which it was left."""
        if not has_gpu:
            monkeypatch.setattr(watching, "cpu_listeners", [self._plan])
            monkeypatch.setattr(UserInvocation, "__init__", self._emulating(UserInvocation.__init__))
            # The suite for the CPU also runs on machines that have a card.
            monkeypatch.setitem(sys.modules, "cupy", None)
            if importlib.util.find_spec("torch"):
                monkeypatch.setattr("torch.cuda.is_available", lambda: False)

    def read(self, page):
        names = self._module_of(page, blocks(page, "python"))
        for block in blocks(page, "python"):
            if block.section in self.missing:
                continue
            try:
                self._run(page, block, names)
                self.results[block.section] = dict(names)
            except ModuleNotFoundError as error:
                if str(error.name).partition(".")[0] not in OPTIONAL:
                    raise
                if self._has_gpu or NEEDS_GPU not in block.marks:
                    self.missing[block.section] = error.name
                    if not block.section:  # The rest of a page builds on its opening.
                        break
        return names

    def _module_of(self, page, snippets):
        """CuTe DSL reads a kernel's source, so the snippets get a file. Its line numbers are the page's."""
        lines = [""] * len(page.read_text().splitlines())
        for block in snippets:
            code = block.code.splitlines()
            lines[block.line - 1 : block.line - 1 + len(code)] = code
        module = types.ModuleType("page_" + page.stem.replace("-", "_"))
        module.__file__ = str(Path(f"{module.__name__}.py").absolute())
        Path(module.__file__).write_text("\n".join(lines))
        self._monkeypatch.setitem(sys.modules, module.__name__, module)
        return vars(module)

    def _run(self, page, block, names):
        for mark in set(block.marks) - {NEEDS_GPU}:
            other = page.parent / re.fullmatch(r"after (\S+\.md)", mark)[1]
            first = blocks(other, "python")[0]
            earlier = self._module_of(other, [first])
            self._run(other, first, earlier)
            names.update({name: value for name, value in earlier.items() if not name.startswith("__")})
        code = compile("\n" * (block.line - 1) + block.code, names["__file__"], "exec")
        self._plans_library_ops = cannot_finish = NEEDS_GPU in block.marks and not self._has_gpu
        self._emulates = page.name not in NOT_EMULATED and block.section not in NOT_EMULATED
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            try:
                exec(code, names)
            except (cb.Unsupported, NotImplementedError) as error:
                if missing := re.search(r"No module named '(\w+)", str(error)):  # In the process that records.
                    raise ModuleNotFoundError(name=missing[1]) from error
                if not (cannot_finish and re.search("GPU|driver|does not run on|for platform cpu", str(error))):
                    raise
                return
        _compare(printed.getvalue(), block.shown)

    def _emulating(self, init):
        def init_under_emulation(*args, **kwargs):
            with cb.emulate("sm_90a") if self._emulates and not _core.Emulation.current() else contextlib.nullcontext():
                init(*args, **kwargs)

        return init_under_emulation

    def _plan(self, invocation, inputs):
        # The library's kernels take seconds each, and their own tests compile them.
        if self._plans_library_ops or invocation.cpu_call(inputs) is None:
            invocation.choose(inputs)


def _compare(printed, shown):
    for line in filter(None, shown.splitlines()):
        pattern = ".*".join(map(re.escape, line.split("...")))
        assert re.search(f"^{pattern}$", printed, re.MULTILINE), f"no line is {line!r} in:\n{printed}"
