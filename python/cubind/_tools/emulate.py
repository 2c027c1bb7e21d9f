"""`emulate`: runs kernels on CPU arrays."""

import contextlib
from collections.abc import Iterator

import numpy as np

from cubind import _core
from cubind._adapters import frameworks
from cubind._base.errors import InvalidArgument


def emulate(
    arch: str | None = "sm_90a",
    *,
    seed: int = 0,
    check_races: bool = True,
    max_instructions: int = 2**27,
    sm_count: int | None = None,
) -> contextlib.AbstractContextManager[None]:
    """In this `with` block, the thread's ops on CPU arrays run their GPU kernels in the emulator.

    A kernel that does what is undefined on a GPU raises KernelFault. Arrays on a GPU are not affected.

    Args:
        arch: the architecture to plan for, within whose limits the kernels run. None switches emulation off.
        seed: decides the order of warps, and when asynchronous operations finish.
        check_races: whether to look for races, missing fences and reads of unwritten shared memory, which takes time.
        max_instructions: a launch is stopped when the warps of one block, or of one cluster, have run this many.
        sm_count: the value of `plan.sm_count`. With a small one, a persistent kernel loops even at small shapes.
    """
    if arch is not None and (not isinstance(arch, str) or "," in arch):
        raise InvalidArgument(f'emulate: arch is {arch!r:.80}; pass a name such as "sm_90a"')
    if not isinstance(check_races, bool | np.bool_):
        raise InvalidArgument(f"emulate: check_races is {check_races!r:.80}; pass True or False")
    fields = [arch, f"check_races={'on' if check_races else 'off'}"]
    counts = {"seed": seed, "max_instructions": max_instructions} | ({} if sm_count is None else {"sm_count": sm_count})
    for name, value in counts.items():
        if not isinstance(value, int | np.integer):
            raise InvalidArgument(f"emulate: {name} is {value!r:.80}; pass an integer")
        fields.append(f"{name}={value}")
    try:
        return _emulating(None if arch is None else _core.Emulation.parse(",".join(map(str, fields))))
    except InvalidArgument as error:
        raise InvalidArgument(f"emulate: {error}") from None


@contextlib.contextmanager
def _emulating(emulation: _core.Emulation | None) -> Iterator[None]:
    with (
        contextlib.closing(_core.EmulationScope.open(emulation)),
        frameworks.in_each(lambda adapter: adapter.emulating(str(emulation))),
    ):
        yield
