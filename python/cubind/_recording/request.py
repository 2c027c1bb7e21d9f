"""All that a recording depends on, apart from what the function reads while it runs."""

from __future__ import annotations

import dataclasses
from typing import Any

from cubind import _core
from cubind._base.spec import Spec
from cubind._op.structure import Structure

_USUAL_SM_COUNTS = {"sm_75": 40, "sm_80": 108, "sm_86": 72, "sm_89": 58, "sm_90": 132, "sm_100": 148, "sm_103": 148}
"""Of the T4, A100, A10, L4, H100 SXM, B200 and B300."""


@dataclasses.dataclass(frozen=True)
class Card:
    arch: str
    sm_count: int
    smem_bytes: int

    @classmethod
    def of(cls, gpu: _core.DeviceInfo, sm_count: int | None) -> Card:
        """With no card, `gpu` has the most SMs that one could have, and a recording needs as many as it was told."""
        if sm_count is None and (gpu.is_emulated or gpu.name == gpu.arch):
            sm_count = _USUAL_SM_COUNTS.get(gpu.arch.rstrip("af"), 16)
        return cls(gpu.arch, sm_count or gpu.sm_count, gpu.smem_bytes)

    @property
    def capability(self) -> tuple[int, int]:
        return divmod(int(self.arch.removeprefix("sm_").rstrip("af")), 10)


@dataclasses.dataclass(frozen=True)
class Request:
    name: str
    snapshot: bytes = dataclasses.field(repr=False)
    """The function, the tree of its arguments, and its attributes."""
    names: tuple[str, ...]
    """Of the input arrays."""
    mutable: tuple[int, ...]
    """The input arrays that it may write to."""
    card: Card
    specs: tuple[Spec, ...] = ()
    with_gradient: bool = False
    results: Structure | None = None
    """Those that it gives with no gradient. With one, it may give a tensor where that has None."""
    config: tuple[tuple[str, Any], ...] = ()

    def key(self) -> bytes:
        return repr(self).encode() + self.snapshot
