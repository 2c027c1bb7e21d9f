"""Runs a user's reference in place of the kernel."""

from collections.abc import Callable, Sequence
from typing import Any

from cubind._errors import InvalidArgument, Unsupported
from cubind._invocation import Invocation
from cubind._spec import Array


def run_reference(
    invocation: Invocation,
    inputs: Sequence[Array],
    outputs: Sequence[tuple[tuple[Any, ...], Any]],
    convert: Callable[[Any, Any], Array],
) -> list[Array]:
    """Checks its results against the outputs' shapes, and converts them to the outputs' dtypes."""
    if invocation.reference is None:
        raise Unsupported(
            f"{invocation.name} has only a GPU kernel, and these arrays are on the CPU; move them to a GPU, "
            "or give cubind.op a reference="
        )
    results = invocation.reference(*inputs)
    shapes = [tuple(getattr(result, "shape", ())) for result in results]
    declared = [tuple(shape) for shape, _ in outputs]
    if shapes != declared:
        raise InvalidArgument(f"{invocation.name}: reference gave the shapes {shapes}, but outputs declares {declared}")
    return [convert(result, dtype) for result, (_, dtype) in zip(results, outputs, strict=True)]
