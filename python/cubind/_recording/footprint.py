"""What a recording's process has read: files, environment variables, and where modules were found."""

from __future__ import annotations

import dataclasses
import functools
import hashlib
import importlib
import os
import sys
import sysconfig
from pathlib import Path
from typing import Any

OVERRIDES = {
    "CUDA_VISIBLE_DEVICES": "",
    "JAX_PLATFORMS": "cpu",
    # A function under torch.compile is recorded as it is written.
    "TORCHDYNAMO_DISABLE": "1",
    "TORCH_COMPILE_DISABLE": "1",
    "TRITON_INTERPRET": "0",
    # A kernel from a vendor's disk cache would be native code.
    "FLASH_ATTENTION_CUTE_DSL_CACHE_ENABLED": "0",
    "QUACK_CACHE_ENABLED": "0",
    # The process forks, and computes nothing.
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "TORCHINDUCTOR_COMPILE_THREADS": "1",
}
"""The variables that a recording's process does not take from the user's."""

_SETTINGS = ("CUTE_DSL_", "DISABLE_", "LLVM_", "PTXAS_", "TORCHINDUCTOR_", "TRITON_")
_PACKAGE_FOLDERS = {"site-packages", "dist-packages"}
_FIXED_FOLDERS = (sysconfig.get_path("stdlib") + os.sep, str(Path(__file__).parent.parent) + os.sep)


def compiler_settings() -> list[tuple[str, str]]:
    """Some are read by native code, where that cannot be seen."""
    names = (name for name in os.environ if name.startswith(_SETTINGS) and not name.endswith("CACHE_DIR"))
    return [(name, os.environ[name]) for name in sorted(names) if name not in OVERRIDES]


@functools.cache
def is_installed(file: str) -> bool:
    return file.startswith(_FIXED_FOLDERS) or not _PACKAGE_FOLDERS.isdisjoint(file.split(os.sep))


def state_of(file: str) -> Any:
    """A user's file may change twice within one tick of the clock, so its contents count."""
    try:
        if not is_installed(file) and os.path.getsize(file) < 1 << 20:
            return hashlib.sha256(Path(file).read_bytes()).digest()
        status = os.stat(file)
    except OSError:
        return None
    return status.st_size, status.st_mtime_ns


def digest_of(value: str | None) -> bytes | None:
    """A variable may hold a secret, which must not go into the cache."""
    return None if value is None else hashlib.sha256(os.fsencode(value)).digest()


def origin_of(module: str) -> str | None:
    """The file that a new process would import for a top-level module."""
    for finder in sys.meta_path:
        if hasattr(finder, "find_spec") and (spec := finder.find_spec(module, None)) is not None:
            return os.path.abspath(spec.origin) if spec.has_location and spec.origin else ""
    return None


@dataclasses.dataclass
class Footprint:
    variables: dict[str, bytes | None] = dataclasses.field(default_factory=dict)
    files: dict[str, Any] = dataclasses.field(default_factory=dict)
    origins: dict[str, str | None] = dataclasses.field(default_factory=dict)

    def has_same_variables(self) -> bool:
        return all(digest_of(os.environ.get(name)) == digest for name, digest in self.variables.items())

    def is_current(self) -> bool:
        importlib.invalidate_caches()
        return (
            self.has_same_variables()
            and all(state_of(file) == state for file, state in self.files.items())
            and all(origin_of(module) == origin for module, origin in self.origins.items())
        )
