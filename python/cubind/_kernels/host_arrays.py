"""CPU arrays as the core takes them, for a Plan that runs in the emulator."""

from typing import Any, TypeAlias

import numpy as np

from cubind import _core
from cubind._base.errors import InvalidArgument
from cubind._base.spec import Array, dtype_name

Addressed: TypeAlias = tuple[int, Any, str]

_CPU = 1
"""DLPack's number for the kind of device."""


def is_on_host(array: Array) -> bool:
    return hasattr(array, "__dlpack_device__") and array.__dlpack_device__()[0] == _CPU


def borrow(what: str, array: Array, loans: list[Any], to_write: bool) -> Addressed:
    """The address is valid as long as the array and `loans` are kept."""
    found: Addressed | None = None
    if isinstance(array, np.ndarray):  # Its DLPack has no bfloat16, no fp8 and no array that is read-only.
        if to_write and not array.flags.writeable:
            raise InvalidArgument(f"{what} is read-only; pass a copy of it")
        if array.flags.c_contiguous and array.flags.aligned and array.dtype.isnative:
            found = array.ctypes.data, array.shape, dtype_name(array.dtype)
    else:
        try:
            loans.append(array.__dlpack__())
        except BufferError as error:
            raise InvalidArgument(f"{what} cannot be borrowed: {error}") from None
        found = _core.addressed(loans[-1])
    if found is None:
        raise InvalidArgument(f"{what} is not a dense, row-major array of a known dtype; pass a contiguous copy")
    return found
