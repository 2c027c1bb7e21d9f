"""What a function returns."""

from typing import Any

import torch

from cubind._base.errors import InvalidArgument
from cubind._op.structure import Structure, flatten


def results_in(value: Any, expected: Structure | None = None) -> tuple[list[torch.Tensor], Structure]:
    """The user's process may not have the vendor's classes of results."""

    def plain(node: Any) -> Any:
        if isinstance(node, dict):
            return {key: plain(each) for key, each in node.items()}
        return tuple(map(plain, node)) if isinstance(node, tuple | list) else node

    leaves, structure = flatten(plain(value), "its result")
    if expected is not None:
        leaves, structure = expected.leaves_of(plain(value), "its result", covers=lambda node: False), expected
    for leaf in leaves or [None]:
        if not isinstance(leaf, torch.Tensor):
            raise InvalidArgument(f"it returns {leaf!r:.60}; return tensors, or tuples and dicts of them")
    return leaves, structure
