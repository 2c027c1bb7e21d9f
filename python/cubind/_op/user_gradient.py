"""The functions of `defvjp`, as a framework takes them: on arrays alone, and with their results checked."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from cubind._adapters.adapter import Adapter
from cubind._base.errors import InvalidArgument
from cubind._base.spec import Array
from cubind._op.structure import Structure
from cubind._op.user_invocation import UserInvocation


def gradient_rule(
    call: UserInvocation,
    adapter: Adapter,
    forward: Callable[..., Any],
    backward: Callable[..., Any],
    shapes: Mapping[str, tuple[Any, ...]],
) -> tuple[Callable[..., Any], Callable[..., Any]]:
    """`shapes` are those of the input arrays, by name."""
    name, inputs = call.name, call.inputs
    result: list[Structure] = []

    def checked_forward(*arrays: Array) -> tuple[Any, ...]:
        pair = call.apply(forward, "forward", *inputs.build(arrays), config=call.config)
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise InvalidArgument(
                f"{name}: forward must give a pair, but gave {pair!r:.80}; return the op's result and the residuals"
            )
        result[:] = result or [call.result_structure(adapter.specs_of(arrays))]
        return tuple(result[0].leaves_of(pair[0], f"{name}: forward's result")), pair[1]

    def checked_backward(residuals: Any, given: tuple[Array, ...]) -> tuple[Any, ...]:
        trees = call.apply(backward, "backward", residuals, result[0].build(given), config=call.config)
        if not isinstance(trees, tuple | list) or len(trees) != len(inputs.children):
            raise InvalidArgument(
                f"{name}: backward must give a tuple with a cotangent, or None, for each of the "
                f"{len(inputs.children)} inputs; write one of them as (dx,)"
            )
        cotangents = inputs.leaves_of(trees, f"{name}: backward's result", covers=lambda part: part is None)
        for (operand, shape), each in zip(shapes.items(), cotangents, strict=True):
            # PyTorch would sum one that the input can be broadcast to.
            if each is not None and (found := tuple(getattr(each, "shape", ()))) != shape:
                raise InvalidArgument(
                    f"{name}: backward gave {operand} a cotangent of shape {list(found)}; give it {list(shape)}"
                )
        return tuple(cotangents)

    return checked_forward, checked_backward
