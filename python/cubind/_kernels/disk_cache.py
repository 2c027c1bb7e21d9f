"""Looks into cubind's cache without making an entry."""

from cubind import _core


class _Miss(Exception):
    pass


def find_parts(key: bytes) -> list[bytes] | None:
    """What `_core.cached_parts` has stored under the key."""
    try:
        return _core.cached_parts(key, _miss)
    except _Miss:
        return None


def _miss() -> list[bytes]:
    raise _Miss
