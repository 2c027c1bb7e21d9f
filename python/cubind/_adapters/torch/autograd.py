"""Gradients in the convention of `jax.custom_vjp`, as functions of torch.autograd."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from cubind._adapters.torch.private import is_forward_mode, is_transformed, pytree, quick_apply
from cubind._base.arrays import snapshot
from cubind._base.errors import InvalidArgument, Unsupported
from cubind._base.spec import Array


def may_differentiate(leaves: Sequence[Any]) -> bool:
    """False inside a function's own forward pass, where PyTorch switches both modes off."""
    if is_forward_mode():
        return True
    # A transform's wrapper does not show whether the tensor inside it needs a gradient.
    return torch.is_grad_enabled() and (is_transformed() or any(getattr(x, "requires_grad", False) for x in leaves))


def with_gradient(
    function: Callable[..., Any], forward: Callable[..., Any], backward: Callable[..., Any], selective: bool = False
) -> Callable[..., Any]:
    def differentiable(*args: Any) -> Any:
        leaves, structure = _flatten(args)
        if not may_differentiate(leaves):
            return function(*args)
        tape = _Tape(forward, backward, structure, selective)
        node: Any = _Transformable if is_transformed() else _Plain
        return _unflatten(node.apply(tape, *leaves)[: tape.output_count], tape.outputs)

    return differentiable


def repeater(
    launcher: Any, output_count: int, saved: Sequence[int], backward: Callable[..., Any]
) -> Callable[..., tuple[Array, ...]]:
    repeat = (launcher.run, output_count, saved, backward)
    return functools.partial(quick_apply(_Repeated), repeat)


def _flatten(tree: Any) -> tuple[list[Any], Any]:
    """PyTorch's own functions take longer than a launch, so a tuple of tensors does without them."""
    if type(tree) is tuple and all(isinstance(item, torch.Tensor) for item in tree):
        return list(tree), None
    return pytree.tree_flatten(tree)


def _unflatten(leaves: Sequence[Any], structure: Any) -> Any:
    return tuple(leaves) if structure is None else pytree.tree_unflatten(leaves, structure)


@dataclasses.dataclass(eq=False)
class _Tape:
    """What one call's backward pass needs, but for tensors: autograd must hold those, or they would form a cycle."""

    forward: Callable[..., Any]
    backward: Callable[..., Any]
    inputs: Any
    selective: bool
    outputs: Any = None
    output_count: int = 0
    residuals: Any = None
    constants: list[Any] = dataclasses.field(default_factory=list)
    """The leaves of the residuals, with None for each tensor."""
    saved: dict[int, int] = dataclasses.field(default_factory=dict)
    """For each tensor among those leaves, its place among the inputs and results."""

    def run(self, leaves: tuple[Any, ...]) -> tuple[Array, ...]:
        """Gives the outputs, then the residuals that are neither inputs nor outputs."""
        outputs, residuals = self.forward(*_unflatten(leaves, self.inputs))
        results, self.outputs = _flatten(outputs)
        self.output_count = len(results)
        self.constants, self.residuals = _flatten(residuals)
        known = list(map(id, (*leaves, *results)))
        for at, residual in enumerate(self.constants):
            if not isinstance(residual, torch.Tensor):
                self.constants[at] = snapshot(residual)
                continue
            if id(residual) not in known:
                known.append(id(residual))
                results.append(residual)
            self.saved[at], self.constants[at] = known.index(id(residual)), None
        return tuple(results)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Array, ...]) -> None:
    tape, *leaves = inputs
    values = (*leaves, *output)
    ctx.tape = tape
    ctx.layouts = [(x.shape, x.dtype, x.device) for x in output[: tape.output_count]]
    ctx.inexact = [isinstance(x, torch.Tensor) and (x.is_floating_point() or x.is_complex()) for x in leaves]
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*(values[place] for place in tape.saved.values()))


def _backward(ctx: Any, *cotangents: Array) -> tuple[Array, ...]:
    tape: _Tape = ctx.tape
    if any(cotangent is not None for cotangent in cotangents[tape.output_count :]):
        raise Unsupported("a second derivative needs that of a residual; save only the op's inputs and outputs")
    residuals = list(tape.constants)
    for at, tensor in zip(tape.saved, ctx.saved_tensors, strict=True):
        residuals[at] = tensor
    filled = [
        torch.zeros(shape, dtype=dtype, device=device) if cotangent is None else cotangent
        for cotangent, (shape, dtype, device) in zip(cotangents, ctx.layouts, strict=False)
    ]
    needed = (ctx.needs_input_grad[1:],) if tape.selective else ()
    gradients = tape.backward(_unflatten(residuals, tape.residuals), _unflatten(filled, tape.outputs), *needed)
    counts = [1] * len(ctx.inexact) if tape.inputs is None else [child.num_leaves for child in tape.inputs.children()]
    if not isinstance(gradients, tuple | list) or len(gradients) != len(counts):
        raise InvalidArgument(f"backward gave {gradients!r:.80}; give a tuple of {len(counts)}, one for each input")
    leaves = [
        leaf
        for gradient, count in zip(gradients, counts, strict=True)
        for leaf in ([None] * count if gradient is None else pytree.tree_leaves(gradient))
    ]
    return None, *(leaf if inexact else None for leaf, inexact in zip(leaves, ctx.inexact, strict=True))


def _refuse_forward_mode(ctx: Any, *tangents: Array) -> None:
    raise Unsupported("cubind's ops have gradients in reverse mode only; use backward, grad or vjp")


class _Transformable(torch.autograd.Function):
    """The form that torch.func needs."""

    generate_vmap_rule = True
    setup_context = staticmethod(_save)
    backward = staticmethod(_backward)
    jvp = staticmethod(_refuse_forward_mode)

    @staticmethod
    def forward(tape: _Tape, *leaves: Any) -> tuple[Array, ...]:
        return tape.run(leaves)


class _Plain(torch.autograd.Function):
    """Quicker, since PyTorch inspects the signature of the other form on every call."""

    backward = staticmethod(_backward)

    @staticmethod
    def forward(ctx: Any, tape: _Tape, *leaves: Any) -> tuple[Array, ...]:
        results = tape.run(leaves)
        _save(ctx, (tape, *leaves), results)
        return results


class _Repeated(torch.autograd.Function):
    """One launch of a library op, which an earlier call has shown to be all that there is to do."""

    @staticmethod
    def forward(ctx: Any, repeat: tuple[Any, ...], *inputs: Array) -> Any:
        run, output_count, saved, ctx.rule = repeat
        outputs = run(inputs)
        values = inputs + outputs
        ctx.save_for_backward(*[values[place] for place in saved])
        return outputs[:output_count]

    @staticmethod
    def backward(ctx: Any, *cotangents: Array) -> tuple[Array, ...]:
        return None, *ctx.rule(ctx.saved_tensors, cotangents, ctx.needs_input_grad[1:])
