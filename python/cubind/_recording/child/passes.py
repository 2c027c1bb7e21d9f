"""Runs the function and its backward pass, and cuts what they queued into Programs."""

from __future__ import annotations

import contextlib
import dataclasses
import gc
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from cubind._base.errors import InvalidArgument, Unsupported
from cubind._base.spec import Spec
from cubind._op.structure import Structure
from cubind._recording import snapshot
from cubind._recording.child import configs, fusion, modes, tape
from cubind._recording.child.programs import Transposition, program_of
from cubind._recording.child.results import results_in
from cubind._recording.program import Gradient, Place, Recording
from cubind._recording.request import Request
from cubind._sources.triton.tensors import dense_strides


def record(request: Request, function: Callable[..., Any], inputs: Structure, attributes: dict[str, Any]) -> Recording:
    def once() -> Recording:
        return _Run(request).record(lambda tensors: function(*inputs.build(tensors), **attributes))

    configs.chosen.update(request.config)

    def state() -> bytes | None:
        with contextlib.suppress(InvalidArgument):  # A cache may by now hold what has no pickle.
            return snapshot.take(request.name, function, attributes)
        return None

    first, before = len(tape.allocations), state()
    recording = once()
    gc.collect()
    if kept := {each.index for each in tape.allocations[first:] if not each.storage.expired()}:
        _refuse_state(kept, once)
    elif state() != before and _renumbered(once().forward.steps, {}) != _renumbered(recording.forward.steps, {}):
        raise Unsupported(
            "it changes a variable that its launches depend on, and an op is pure; make that an attribute"
        )
    return recording


def _renumbered(value: Any, numbers: dict[int, int]) -> Any:
    """Equal for the steps of two calls that differ only in their allocations."""
    if isinstance(value, Place):
        return dataclasses.replace(value, allocation=numbers.setdefault(value.allocation, len(numbers)))
    if dataclasses.is_dataclass(value):
        value = [getattr(value, field.name) for field in dataclasses.fields(value)]
    return [_renumbered(each, numbers) for each in value] if isinstance(value, tuple | list) else repr(value)


def _refuse_state(kept: set[int], call: Callable[[], Recording]) -> None:
    """A Plan makes anew in each call what the function keeps. That is the same only if no later call changes it."""
    start, born_later = len(tape.entries), len(tape.allocations)
    try:
        call()
    except tape.Refusal:
        tape.refusals.clear()  # For using what is kept.
    gc.collect()
    replaced = {index for index in kept if tape.allocations[index].storage.expired()}
    has_grown = sum(not each.storage.expired() for each in tape.allocations[born_later:]) > len(replaced)
    for entry in tape.entries[start:]:
        if entry.written & kept or entry.used & (kept if has_grown else replaced):
            raise Unsupported(
                f"{entry.name} uses a tensor that is kept between calls and changes, and an op is pure; "
                "allocate it in each call, or make it an argument"
            )


class _NoLeaf(torch.autograd.Function):
    """Autograd lets no function write to a leaf."""

    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor) -> torch.Tensor:
        ctx.set_materialize_grads(False)
        return tensor.detach()

    @staticmethod
    def backward(ctx: Any, cotangent: Any) -> Any:
        return cotangent


def _empty(spec: Spec) -> torch.Tensor:
    dtype = getattr(torch, spec.dtype.name, None)
    if not isinstance(dtype, torch.dtype):
        raise InvalidArgument(f"an input is {spec}, but PyTorch has no such dtype; cast it first")
    return tape.empty([int(size) for size in spec.shape], [int(max(x, 1)) for x in dense_strides(spec.shape)], dtype)


def _index(tensor: torch.Tensor) -> int:
    return tape.place_of(tensor, "its caller").allocation


class _Run:
    def __init__(self, request: Request) -> None:
        self._request = request
        self._first_allocation = len(tape.allocations)
        self._inputs = [_empty(spec) for spec in request.specs]
        self._specs = {_index(tensor): spec for tensor, spec in zip(self._inputs, request.specs, strict=True)}
        """Of the allocations that are operands of a Plan."""
        self._copies: dict[int, Transposition] = {}

    def record(self, call: Callable[[Sequence[torch.Tensor]], Any]) -> Recording:
        request, start, inputs = self._request, len(tape.entries), list(self._specs)
        configs.met.clear()
        with modes.recording(), torch.set_grad_enabled(request.with_gradient):
            leaves = [x.requires_grad_(request.with_gradient and x.is_floating_point()) for x in self._inputs]
            results, structure = results_in(
                call([_NoLeaf.apply(x) if x.requires_grad else x.detach() for x in leaves]), request.results
            )
            outputs = self._operands_for(results, start)
            forward, knobs = range(start, len(tape.entries)), dict(configs.met)
            if not request.with_gradient:
                self._check_writes(forward)
                return Recording(self._program(forward, inputs, outputs, knobs), structure)
            differentiable = [at for at, result in enumerate(results) if result.requires_grad]
            if not differentiable:
                raise Unsupported("it has no gradient in PyTorch; give the op one with defvjp")
            configs.met.clear()
            born_in_backward = len(tape.allocations)
            cotangents = [_empty(self._specs[outputs[at]]) for at in differentiable]
            self._specs |= {_index(cotangent): tape.spec_of(cotangent) for cotangent in cotangents}
            primals = [at for at, leaf in enumerate(leaves) if leaf.requires_grad]
            found = _gradients([results[at] for at in differentiable], [leaves[at] for at in primals], cotangents)
            gradients = {at: gradient for at, gradient in zip(primals, found, strict=True) if gradient is not None}
            gradient_outputs = self._operands_for(list(gradients.values()), forward.stop, born_in_backward)
        backward = range(forward.stop, len(tape.entries))
        used = set().union(*(tape.entries[at].used for at in backward))
        saved = [index for index in range(self._first_allocation, born_in_backward) if index in used]
        # An input that the forward pass has changed is saved as it is then.
        unchanged = [None if index in _written(forward) else index for index in inputs]
        outputs += [index for index in saved if index not in (*unchanged, *outputs)]
        for index in outputs:
            self._specs.setdefault(index, _raw_spec(tape.allocations[index]))
        gradient = Gradient(
            self._program(backward, [*saved, *map(_index, cotangents)], gradient_outputs, dict(configs.met)),
            tuple([*unchanged, *outputs].index(index) for index in saved),
            tuple(differentiable),
            tuple(gradients),
        )
        return Recording(self._program(forward, inputs, outputs, knobs), structure, gradient)

    def _operands_for(self, results: Sequence[torch.Tensor], start: int, first_own: int = 0) -> list[int]:
        """A result's own allocation becomes the output, unless it is a view, or memory that the pass only reads."""
        fusion.flush()
        written = _written(range(start, len(tape.entries)))
        touched = set().union(*(entry.used for entry in tape.entries), self._specs)
        outputs: list[torch.Tensor] = []
        for at, result in enumerate(results):
            index, spec = _index(result), tape.spec_of(result)
            if index not in touched and result.numel():
                raise Unsupported(
                    f"no recorded step writes its result {at}, {spec}; leave out a result that is not computed"
                )
            is_own = index in written or (index >= max(first_own, self._first_allocation) and index not in self._specs)
            fits = tape.is_whole(result) and self._specs.get(index, spec) == spec
            if not (is_own and fits) or index in map(_index, outputs):
                result = self._copy_of(result.detach())
            outputs.append(result)
            self._specs[_index(result)] = spec
        fusion.flush()
        return list(map(_index, outputs))

    def _copy_of(self, result: torch.Tensor) -> torch.Tensor:
        """A copy that only transposes has steps of its own, so that it can be left out."""
        order = tuple(sorted(range(result.ndim), key=lambda axis: -result.stride()[axis]))
        if result.is_contiguous() or not tape.is_whole(result.permute(order)):
            return result.clone(memory_format=torch.contiguous_format)
        fusion.flush()
        start, copy = len(tape.entries), result.clone(memory_format=torch.contiguous_format)
        fusion.flush()
        self._copies[_index(copy)] = Transposition(_index(result), order, range(start, len(tape.entries)))
        return copy

    def _check_writes(self, steps: range) -> None:
        for entry, (at, index) in itertools.product(tape.entries[steps.start :], enumerate(map(_index, self._inputs))):
            if index in entry.written and at not in self._request.mutable:
                raise InvalidArgument(
                    f"{entry.name} may write to the input {self._request.names[at]}; list that in from_torch's "
                    "mutates, and return it if you need the new values"
                )

    def _program(self, steps: range, inputs: Sequence[int], outputs: Sequence[int], knobs: Any) -> Any:
        for entry in tape.entries[steps.start : steps.stop]:
            if min(entry.used, default=self._first_allocation) < self._first_allocation:
                tape.refuse("it uses a tensor that was made before the call; make that an argument", entry.name)
        return program_of(steps, inputs, {index: self._specs[index] for index in outputs}, knobs, self._copies)


def _written(steps: range) -> set[int]:
    return set().union(*(tape.entries[at].written for at in steps))


def _gradients(results: Sequence[Any], primals: Sequence[Any], cotangents: Sequence[Any]) -> Sequence[Any]:
    """`torch.autograd.grad` would run the whole pass inside the function mode's handler, where that mode is off."""
    arguments = tuple(results), tuple(cotangents), False, False, tuple(primals), True
    found: Sequence[Any] = torch.autograd.graph._engine_run_backward(*arguments, accumulate_grad=False)
    return found


def _raw_spec(allocation: tape.Allocation) -> Spec:
    """JAX has no 64-bit types by default."""
    if allocation.dtype in (torch.float16, torch.bfloat16, torch.float32, torch.int32):
        return Spec(allocation.size_bytes // allocation.dtype.itemsize, allocation.dtype)
    return Spec(allocation.size_bytes, "uint8")
