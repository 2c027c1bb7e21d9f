"""Recordings in cubind's cache. A request has a row of footprints, and each leads to what was recorded with it."""

from __future__ import annotations

import itertools
import pickle
import sys

from cubind import _core
from cubind._base.fork import fork_safe_lock
from cubind._kernels.disk_cache import find_parts
from cubind._recording.footprint import Footprint, compiler_settings
from cubind._recording.program import Recording
from cubind._recording.request import Request

_FORMAT = 1
"""Raise it when Footprint changes. One that is current covers cubind's own files, and so the form of a Recording."""

# The cache holds the GIL while it waits for another thread that makes the same entry.
_lock = fork_safe_lock()


def recorded(request: Request) -> tuple[Recording, Footprint]:
    key = repr(("from_torch", _FORMAT, sys.version, compiler_settings())).encode() + request.key()
    for slot in itertools.count():
        if (stored := _find(b"%d" % slot + key)) is None:
            break
        footprint = Footprint(*pickle.loads(stored))
        if footprint.is_current() and (recording := _find(key + stored)) is not None:
            return pickle.loads(recording), footprint

    from cubind._recording import process  # Its imports are of no use to a program that finds all in the cache.

    made, footprint = process.record(request)
    stored = pickle.dumps((footprint.variables, footprint.files, footprint.origins))
    _store(key + stored, pickle.dumps(made))
    _store(b"%d" % slot + key, stored)
    return made, footprint


def _store(key: bytes, data: bytes) -> None:
    with _lock:
        _core.cached_parts(key, lambda: [data])


def _find(key: bytes) -> bytes | None:
    with _lock:
        parts = find_parts(key)
    return None if parts is None else parts[0]
