"""Runs a user's reference in place of the kernel."""

from collections.abc import Callable, Sequence
from typing import Any

from cubind._base.errors import InvalidArgument, Unsupported
from cubind._base.spec import Array, to_dtype
from cubind._calls.invocation import Invocation


def run_reference(
    invocation: Invocation,
    inputs: Sequence[Array],
    outputs: Sequence[Any],
    convert: Callable[[Any, Any], Array],
) -> list[Array]:
    """Checks its results against the shapes of `outputs`, which are Specs or avals, and converts them to their dtypes.

    Where arrays can change, `convert` must copy.
    """
    if invocation.reference is None:
        raise Unsupported(
            f"{invocation.name} has only a GPU kernel, and these arrays are on the CPU; move them to a GPU, "
            "call it under cubind.emulate(), or give cubind.op a reference="
        )
    # `total += x` is pure in JAX, and must be so in the other frameworks too.
    results = invocation.reference(
        *(
            convert(array, to_dtype(array.dtype)) if at in invocation.aliased else array
            for at, array in enumerate(inputs)
        )
    )
    shapes = [None if result is None else tuple(getattr(result, "shape", ())) for result in results]
    declared = [tuple(output.shape) for output in outputs]
    if shapes != declared:
        raise InvalidArgument(f"{invocation.name}: reference gave the shapes {shapes}, but outputs declares {declared}")
    return [convert(result, output.dtype) for result, output in zip(results, outputs, strict=True)]
