"""The operator of torch.library that all ops share, in three forms, for tracing, compiling and torch.vmap."""

from __future__ import annotations

import functools
import hashlib
import itertools
import secrets
from collections.abc import Sequence
from typing import Any

import torch

from cubind import _core
from cubind._adapters.torch import eager, private
from cubind._adapters.torch.tensors import specs_of, to_torch_dim, to_torch_dtype
from cubind._base.errors import InvalidArgument, Unsupported
from cubind._base.fork import fork_safe_lock
from cubind._base.spec import Array, Spec
from cubind._calls import watching
from cubind._calls.invocation import Invocation

# A graph holds only the key, and may run at any later time, so these keep every invocation that has been given one.
_invocations: dict[str, Invocation] = {}
_keys: dict[tuple[Invocation, bool], str] = {}
_lock = fork_safe_lock()


def call(invocation: Invocation, inputs: Sequence[Array]) -> list[Array]:
    # PyTorch's caches on disk know an operator by its arguments alone, so these must tell what it gives.
    outputs = str(_output_specs(invocation, inputs))
    if invocation.in_place:
        torch.ops.cubind.call_in_place.default(inputs[0], list(inputs[1:]), _key_of(invocation), outputs)
        return [inputs[0]]
    on_views = private.is_making_a_graph() and _reads_a_view(invocation, inputs)
    operator = torch.ops.cubind.call_on_views if on_views else torch.ops.cubind.call
    return list(operator.default(list(inputs), _key_of(invocation), outputs))


def _reads_a_view(invocation: Invocation, inputs: Sequence[Array]) -> bool:
    call = invocation.cpu_call([Spec((1,) * tensor.ndim, tensor.dtype) for tensor in inputs])
    strided = [] if call is None else itertools.compress(inputs, call.inputs_taking_strides())
    return any(not tensor.is_contiguous() and tensor.stride(-1) == 1 for tensor in strided)


def _key_of(invocation: Invocation) -> str:
    """Graphs outlive a process. Another one has the key only for the same op, and then shares the compiled graphs."""
    exporting = torch.compiler.is_exporting()
    if (invocation, exporting) in _keys:
        return _keys[invocation, exporting]
    identity = invocation.lasting_name(exporting) or secrets.token_hex()
    key = f"{invocation.name}:{hashlib.sha256(identity.encode()).hexdigest()[:16]}"
    with _lock:
        while _invocations.setdefault(key, invocation) != invocation:
            key += "+"
        return _keys.setdefault((invocation, exporting), key)


def _find(key: str) -> Invocation:
    if key not in _invocations:
        raise Unsupported(f"the graph calls {key}, which this process has not traced; compile or export it here")
    return _invocations[key]


def _output_specs(invocation: Invocation, inputs: Sequence[Array]) -> list[Spec]:
    try:
        return invocation.output_specs(specs_of(inputs))
    except InvalidArgument:
        if not any(isinstance(size, torch.SymInt) for tensor in inputs for size in tensor.shape):
            raise
    # The op may need a size's value. Taking it makes torch.compile compile again for another.
    return invocation.output_specs([Spec(map(int, tensor.shape), tensor.dtype) for tensor in inputs])


def _run(inputs: list[Array], key: str, outputs: str) -> list[Array]:
    op = _find(key)
    # PyTorch keeps a graph whatever the emulator's setting was when it was traced.
    if inputs[0].is_cpu and str(emulation := _core.Emulation.current()) != str(op.settings.emulation):
        op = op.under(emulation)
    return watching.offer(functools.partial(eager.run, dense_outputs=True), op, tuple(inputs))


def _run_in_place(target: Array, others: list[Array], key: str, outputs: str) -> None:
    _run([target, *others], key, outputs)


def _fake(inputs: list[Array], key: str, outputs: str) -> list[Array]:
    shapes = [tensor.shape for tensor in inputs]
    return [
        inputs[0].new_empty([to_torch_dim(size, shapes) for size in spec.shape], dtype=to_torch_dtype(spec.dtype))
        for spec in _output_specs(_find(key), inputs)
    ]


def _batch(info: Any, axes: Any, inputs: list[Array], key: str, outputs: str) -> tuple[list[Array], list[int]]:
    op, size = _find(key), info.batch_size
    pairs = [
        (x, False) if axis is None else (x.movedim(axis, 0), True) for x, axis in zip(inputs, axes[0], strict=True)
    ]
    mapped_op = op.mapped()
    if mapped_op is not None and not any(pairs[at][1] for at in op.shared):
        size = 1 if op.broadcasts else size
        operands = [
            x if is_mapped or at in op.shared else x.expand(size, *x.shape) for at, (x, is_mapped) in enumerate(pairs)
        ]
        results = call(mapped_op, operands)
    elif size == 0:
        entry = [x.new_empty(x.shape[1:]) if is_mapped else x for x, is_mapped in pairs]
        results = [x.new_empty((0, *x.shape)) for x in _fake(entry, key, outputs)]
    else:
        entries = [call(op, [x[at] if is_mapped else x for x, is_mapped in pairs]) for at in range(size)]
        results = [torch.stack(parts) for parts in zip(*entries, strict=True)]
    return results, [0] * len(results)


def _note_key(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    ctx.key = inputs[1]


def _refuse_gradient(ctx: Any, cotangents: Any) -> None:
    raise Unsupported(_find(ctx.key).why_no_gradient())


_library = torch.library.Library("cubind", "DEF")
# For the first, the compiler writes each input densely, at no cost where it computes the input anyway.
for _name, _tag in (("call", torch.Tag.needs_contiguous_strides), ("call_on_views", torch.Tag.needs_exact_strides)):
    _full_name, _tags = f"cubind::{_name}", (torch.Tag.pt2_compliant_tag, _tag)
    torch.library.define(_full_name, "(Tensor[] inputs, str key, str outputs) -> Tensor[]", lib=_library, tags=_tags)
    torch.library.impl(_full_name, "default", _run, lib=_library)
    torch.library.register_fake(_full_name, _fake, lib=_library)
    torch.library.register_vmap(_full_name, _batch, lib=_library)
    torch.library.register_autograd(_full_name, _refuse_gradient, setup_context=_note_key, lib=_library)

_schema = "(Tensor(a!) target, Tensor[] others, str key, str outputs) -> ()"
_tags = torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides
torch.library.define("cubind::call_in_place", _schema, lib=_library, tags=_tags)
torch.library.impl("cubind::call_in_place", "default", _run_in_place, lib=_library)
torch.library.register_fake("cubind::call_in_place", lambda *arguments: None, lib=_library)
