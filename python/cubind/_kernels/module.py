"""Kernels from CUDA C++, PTX or a cubin."""

from __future__ import annotations

import contextvars
import dataclasses
import os
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, TypeAlias

from cubind import _core
from cubind._base.errors import InvalidArgument
from cubind._base.paths import PathLike, user_path
from cubind._kernels.source_location import locate_text

Defines: TypeAlias = Mapping[str, str | int | float | bool]


@dataclasses.dataclass(frozen=True)
class Origin:
    """What a module was made of: text or a file, and for CUDA C++ the folders of its headers."""

    source: bytes | Path
    include_dirs: tuple[Path, ...] | None = None


origins: contextvars.ContextVar[list[Origin] | None] = contextvars.ContextVar("origins", default=None)
"""Each new module adds its own here, if there is a list. A repro bundle is packed from them."""


def _note(source: bytes | Path, include_dirs: Iterable[Path] | None = None) -> None:
    if (noted := origins.get()) is not None:
        folders = None if include_dirs is None else tuple(folder.absolute() for folder in include_dirs)
        noted.append(Origin(source.absolute() if isinstance(source, Path) else source, folders))


class Module:
    """CUDA C++ source. `module["name"]` is one of its kernels, which is compiled when it is first needed.

    NVRTC compiles it, or else nvcc, if it has host code or headers that NVRTC lacks.

    Args:
        source: the text. A compile error names the file and line where it was written.
        include_dirs: folders to search for headers, before CUDA's own.
        defines: macros and their values.
        options: more options for the compiler, such as "--use_fast_math".
    """

    def __init__(
        self,
        source: str,
        *,
        include_dirs: Iterable[PathLike] | PathLike = (),
        defines: Defines | None = None,
        options: Iterable[str] | str = (),
    ) -> None:
        if not isinstance(source, str):
            raise InvalidArgument(f"Module: source is {type(source).__name__}; pass text, or use Module.from_file")
        if "\n" not in source and source.endswith((".cu", ".cuh")):
            raise InvalidArgument(f"Module: source is {source!r}, which looks like a path; use Module.from_file")
        file, line = locate_text(source, sys._getframe(1))
        text = source.encode(errors="surrogateescape")
        settings = _settings(include_dirs, defines, options)
        self._core = _core.Module.from_source(text, file, line, *settings)
        _note(text, settings[0])

    @classmethod
    def from_file(
        cls,
        path: PathLike,
        *,
        include_dirs: Iterable[PathLike] | PathLike = (),
        defines: Defines | None = None,
        options: Iterable[str] | str = (),
    ) -> Module:
        """Reads CUDA C++ from a file, whose folder is searched for headers first."""
        file, settings = user_path(path), _settings(include_dirs, defines, options)
        core = _core.Module.from_file(file, *settings)
        _note(file, [file.parent, *settings[0]])
        return cls._wrap(core)

    @classmethod
    def from_ptx(cls, ptx: str | bytes | os.PathLike[str]) -> Module:
        """Takes PTX text, or the path of a file. The fields of its kernels' structs are not known."""
        is_text = isinstance(ptx, str) and ("\n" in ptx or ".target" in ptx)
        return cls._wrap(_core.Module.from_ptx(str(ptx).encode(errors="replace") if is_text else _contents(ptx)))

    @classmethod
    def from_cubin(cls, cubin: bytes | PathLike) -> Module:
        """Takes a cubin's bytes, or the path of a file. The fields of its kernels' structs are not known."""
        return cls._wrap(_core.Module.from_cubin(_contents(cubin)))

    @classmethod
    def _wrap(cls, core: _core.Module) -> Module:
        module = cls.__new__(cls)
        module._core = core
        return module

    def __getstate__(self) -> dict[str, Any]:
        """A pickle holds the text or the image. Headers stay in their folders."""
        form, contents, *settings = self._core.made_of()
        if form != "source":
            return {form: contents}
        file, line, folders, defines, options = settings
        return {
            "source": contents,
            "file": str(file),
            "line": line,
            "include_dirs": [str(folder) for folder in folders],
            "defines": defines,
            "options": options,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "ptx" in state:
            self._core = _core.Module.from_ptx(state["ptx"])
        elif "cubin" in state:
            self._core = _core.Module.from_cubin(state["cubin"])
        else:
            # Another machine may lack a folder. If a header in it is needed, the compiler names that.
            folders = [Path(folder) for folder in state["include_dirs"] if Path(folder).is_dir()]
            self._core = _core.Module.from_source(
                state["source"], state["file"], state["line"], folders, state["defines"], state["options"]
            )
            _note(state["source"], folders)

    def __deepcopy__(self, memo: object) -> Module:
        """It never changes, so copies of a model share it."""
        return self

    def __getitem__(self, name: str) -> Kernel:
        if not isinstance(name, str):
            raise InvalidArgument(f"a kernel's name is text, such as 'scale<float>', not {name!r}")
        return Kernel(self, name)


@dataclasses.dataclass(frozen=True)
class Kernel:
    """One `__global__` function of a module, with any template arguments, or a host function for `plan.call`."""

    module: Module
    name: str

    def compile(self, arch: str | None = None) -> _core.Binary:
        """Compiles through the cache for `arch`, such as "sm_90a". By default that is CUBIND_ARCH, or the card's."""
        if arch is None:
            arch = _core.PlanSettings.from_environment().target().arch
        return self.module._core.compile(self.name, str(arch))


def _settings(
    include_dirs: Iterable[PathLike] | PathLike, defines: Defines | None, options: Iterable[str] | str
) -> tuple[list[Path], dict[str, str], list[str]]:
    if defines is not None and not isinstance(defines, Mapping):
        raise InvalidArgument(f"Module: defines is {defines!r}; pass a dict such as {{'TILE': 128}}")
    folders = [include_dirs] if isinstance(include_dirs, str | os.PathLike) else include_dirs
    return (
        [user_path(folder) for folder in folders],
        {str(name): str(int(value) if isinstance(value, bool) else value) for name, value in (defines or {}).items()},
        options.split() if isinstance(options, str) else [str(option).strip() for option in options],
    )


def _contents(source: bytes | PathLike) -> bytes:
    if isinstance(source, bytes | bytearray | memoryview):
        return bytes(source)
    file = user_path(source)
    contents = _core.read_image(file)
    _note(file)
    return contents
