"""Finds NVRTC, CUDA's headers and its programs for the C++ core, which calls `locate` when it first needs one."""

import functools


@functools.cache
def _include_dirs() -> list[str]:
    from cuda import pathfinder

    found = (pathfinder.find_nvidia_header_directory(name) for name in ("cudart", "cccl"))
    return list(dict.fromkeys(folder for folder in found if folder))


def locate(part: str) -> list[str]:
    """The paths of "nvrtc", "include" or a program. With none, the core goes on to look for a toolkit."""
    try:
        from cuda import pathfinder

        if part == "include":
            return _include_dirs()
        if part == "nvrtc":
            path = pathfinder.load_nvidia_dynamic_lib("nvrtc").abs_path
        else:
            path = pathfinder.find_nvidia_binary_utility(part)
    except (ImportError, AttributeError, OSError, RuntimeError):
        return []
    return [path] if path else []
