"""Runs the function itself on the card, in another process, for `check` to compare the op with."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any

from cubind._adapters import frameworks
from cubind._adapters.adapter import Adapter
from cubind._base.arrays import is_differentiable, leading
from cubind._base.errors import Unsupported
from cubind._base.spec import Array
from cubind._op.structure import Structure
from cubind._recording import snapshot
from cubind._recording.request import Request
from cubind._tools.worker import Failure, Worker


def run(request: Request, arrays: Sequence[Array], cotangents: Sequence[Array | None] | None = None) -> list[Any]:
    """The results, or with cotangents the gradients. All are NumPy's."""
    with contextlib.closing(Worker()) as worker:
        worker.hold(snapshot.restore, request.snapshot)
        try:
            return worker.ask(None, _run_in_pytorch, request.results, arrays, cotangents)
        except Failure as failure:
            raise Unsupported(f"{request.name} does not run in PyTorch: {failure}") from None


def differentiable(request: Request, compute: Any, adapter: Adapter, arrays: Sequence[Array]) -> Sequence[Array]:
    """What `compute` gives for the arrays, with the gradient that PyTorch finds."""

    def backward(saved: Sequence[Array], cotangents: Sequence[Array]) -> tuple[Array | None, ...]:
        hosts = [adapter.to_host(each) if is_differentiable(each) else None for each in cotangents]
        gradients = run(request, [adapter.to_host(array) for array in saved], hosts)
        return tuple(None if each is None else frameworks.like(each, leading(saved)) for each in gradients)

    results: Sequence[Array] = adapter.with_gradient(compute, lambda *saved: (compute(*saved), saved), backward)(
        *arrays
    )
    return results


def _run_in_pytorch(
    contents: Any, expected: Structure | None, arrays: Sequence[Array], cotangents: Sequence[Array | None] | None
) -> list[Any]:
    import torch

    from cubind._recording.child.results import results_in

    (function, inputs, attributes), adapter = contents, frameworks.load("torch")
    leaves = [adapter.from_host(array, torch.device("cuda")) for array in arrays]
    primals = [leaf.requires_grad_() for leaf in leaves if cotangents is not None and leaf.is_floating_point()]
    results, _ = results_in(function(*inputs.build(leaf.clone() for leaf in leaves), **attributes), expected)
    if cotangents is None:
        return [adapter.to_host(result) for result in results]
    pairs = [(y, adapter.from_host(dy, y.device)) for y, dy in zip(results, cotangents, strict=True) if y.requires_grad]
    torch.autograd.backward([y for y, _ in pairs], [dy for _, dy in pairs], inputs=primals)
    return [None if leaf.grad is None else adapter.to_host(leaf.grad) for leaf in leaves]
