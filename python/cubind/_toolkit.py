"""Finds NVRTC, CUDA's headers and its programs for the C++ core, which calls `locate` when it first needs one."""

import functools
import importlib.util
import os


@functools.cache
def _include_dirs() -> list[str]:
    from cuda import pathfinder

    found = (pathfinder.find_nvidia_header_directory(name) for name in ("cudart", "cccl"))
    return list(dict.fromkeys(folder for folder in found if folder))


def _cutlass_dirs() -> list[str]:
    # Importing the package is slow, and its headers need none of its dependencies.
    spec = importlib.util.find_spec("cutlass_library")
    return [os.path.join(folder, "source", "include") for folder in (spec and spec.submodule_search_locations) or ()]


def locate(part: str) -> list[str]:
    """The paths of a library, "include", "cutlass" or a program. With none, the core goes on to look for a toolkit."""
    if part == "cutlass":
        return _cutlass_dirs()
    try:
        from cuda import pathfinder

        if part == "include":
            return _include_dirs()
        if part in ("nvrtc", "nvJitLink"):
            path = pathfinder.load_nvidia_dynamic_lib(part).abs_path
        else:
            path = pathfinder.find_nvidia_binary_utility(part)
    except (ImportError, AttributeError, OSError, RuntimeError):
        return []
    return [path] if path else []
