"""Paths as users write them."""

import os
from pathlib import Path


def user_path(path: str | os.PathLike[str]) -> Path:
    """As in a shell, a leading ~ that names no home is part of the name. Path.expanduser raises for that."""
    return Path(os.path.expanduser(path))
