"""Findings on cubind's package, settings and cache."""

import contextlib
import difflib
import functools
import os
import platform
import shlex
import sys
from pathlib import Path

from cubind import _core
from cubind._base.errors import Error
from cubind._doctor.finding import Finding, Status, split_advice
from cubind._tools.cache import cache_dir, format_bytes, format_entries, is_writable

_VARIABLES = (
    "ARCH",
    "BACKEND",
    "CACHE_DIR",
    "CACHE_LIMIT",
    "CUTLASS_PATH",
    "EMULATE",
    "NVRTC_PATH",
    "ON_FALLBACK",
    "TUNINGS",
    "TUNING_DIR",
)


def package() -> Finding:
    place, python = str(Path(__file__).parents[1]), platform.python_version()
    facts = {"version": _core.version, "path": place, "python": python, "nvtx": _core.has_nvtx()}
    summary = f"{_core.version} at {place}, in Python {python} ({sys.executable})"
    if not _core.has_nvtx():
        fix = "pip install nvidia-nvtx, and build cubind again"
        return Finding("cubind", Status.WARNING, f"{summary}; its launches have no names in a profiler", fix, facts)
    return Finding("cubind", Status.OK, summary, facts=facts)


def settings() -> Finding:
    variables = {name: value for name, value in sorted(os.environ.items()) if name.upper().startswith("CUBIND_")}
    found = functools.partial(Finding, "settings", facts={"variables": variables})
    refused = [split_advice(error, f"unset {name}") for name in variables if (error := _why_refused(name, variables))]
    misspelt = [
        (f"{name} is not a setting", f"set {meant} instead") for name in variables if (meant := _meant_by(name))
    ]
    if faults := refused + misspelt:
        causes, fixes = zip(*faults, strict=True)
        return found(Status.PROBLEM if refused else Status.WARNING, "; ".join(causes), "; ".join(fixes))
    return found(Status.OK, " ".join(f"{name}={value}" for name, value in variables.items()) or "the defaults")


def _why_refused(name: str, variables: dict[str, str]) -> str | None:
    """Reading the settings stops at the first bad one, so this one is read without the rest."""
    for other in variables.keys() - {name}:
        del os.environ[other]
    try:
        _core.PlanSettings.from_environment()
        _core.cache_limit_bytes()
    except Error as error:
        return str(error)
    finally:
        os.environ.update(variables)
    return None


def _meant_by(name: str) -> str | None:
    if name.startswith("CUBIND_TEST_"):  # The test suite reads these.
        return None
    close = difflib.get_close_matches(name.upper().removeprefix("CUBIND_"), _VARIABLES, 1, cutoff=0.8)
    return next((f"CUBIND_{meant}" for meant in close if name != f"CUBIND_{meant}"), None)


def cache() -> Finding:
    another = "set CUBIND_CACHE_DIR to a folder that you can write"
    try:
        folder = cache_dir()
        files = _core.CacheFolder(folder).files()
    except Error as error:
        return Finding(
            "cache", Status.WARNING, f"every process compiles anew: {split_advice(str(error), '')[0]}", another
        )
    writable, summary = is_writable(folder), f"{folder} has {format_entries(files)}"
    facts = {"dir": str(folder), "entries": len(files), "bytes": sum(file.bytes for file in files)}
    found = functools.partial(Finding, "cache", facts=facts | {"writable": writable})
    if ignored := [file for file in files if file.why_ignored]:
        quoted = shlex.quote(str(folder))
        fix = f"if you trust them: chown -R {os.geteuid()} {quoted} && chmod -R u+rX,o-w {quoted}"
        return found(Status.WARNING, f"{summary}; {len(ignored)} ignored, one because {ignored[0].why_ignored}", fix)
    if not writable and not files:
        return found(Status.WARNING, f"{folder} cannot be written, so every process compiles anew", another)
    with contextlib.suppress(Error):  # The settings' finding has it.
        limit = _core.cache_limit_bytes()
        summary += "; no limit" if limit is None else f"; the limit is {format_bytes(limit)}"
    return found(Status.OK, summary + "; it is read-only" * (not writable))
