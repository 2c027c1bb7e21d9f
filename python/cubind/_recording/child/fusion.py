"""PyTorch's own ops. Those between two launches are gathered into a graph, of which Inductor makes Triton kernels."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Hashable
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map

from cubind._recording.child import inductor, tape
from cubind._recording.child.torch_cuda import DEVICE

aten = torch.ops.aten
_FOLLOWED_VIEWS = {
    *(aten.view.default, aten._unsafe_view.default, aten.detach.default, aten.alias.default, aten.expand.default),
    *(aten.permute.default, aten.transpose.int, aten.t.default, aten.slice.Tensor, aten.select.int),
    *(aten.unsqueeze.default, aten.squeeze.dim, aten.squeeze.dims, aten.squeeze.default),
}


class _Graph:
    def __init__(self) -> None:
        self.graph = torch.fx.Graph()
        self.inputs: list[torch.Tensor] = []
        self.nodes: dict[Hashable, torch.fx.Node] = {}
        self.results: dict[tape.Allocation, tuple[torch.fx.Node, torch.Tensor]] = {}
        """With a meta tensor of its layout. Only those that are still alive at the end are stored."""
        self.callers: dict[str, str] = {}
        """Where each op was called."""

    def lacks(self, value: Any) -> bool:
        """True for a view of a result that the graph has no node for."""
        return tape.allocation_of(value) in self.results and key_of(value) not in self.nodes

    def node_of(self, value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return DEVICE if isinstance(value, torch.device) else value
        if key_of(value) not in self.nodes:
            layout = int(value.storage_offset()), value.shape, value.stride(), value.dtype
            self.nodes[key_of(value)] = self.input(tape.view(value.untyped_storage(), *layout))
        return self.nodes[key_of(value)]

    def input(self, tensor: torch.Tensor) -> torch.fx.Node:
        steps = [node for node in self.graph.nodes if node.op != "placeholder"]
        with self.graph.inserting_before(steps[0]) if steps else contextlib.nullcontext():
            self.inputs.append(tensor)
            return self.graph.placeholder(f"input{len(self.inputs)}")

    def call(self, op: Any, args: Any, kwargs: dict[str, Any]) -> torch.fx.Node:
        return self.graph.call_function(op, *tree_map(self.node_of, (tuple(args), kwargs)))


_pending = _Graph()


def key_of(tensor: torch.Tensor) -> Hashable:
    return tape.allocation_of(tensor), tensor.storage_offset(), tuple(tensor.shape), tensor.stride(), tensor.dtype


def to_meta(tree: Any) -> Any:
    def convert(x: Any) -> Any:
        if isinstance(x, torch.Tensor):
            return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta")
        return torch.device("meta") if isinstance(x, torch.device) else x

    return tree_map(convert, tree)


def view(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    result = op(*args, **kwargs)
    if op in _FOLLOWED_VIEWS and _pending.lacks(result) and not _pending.lacks(args[0]):
        _pending.nodes[key_of(result)] = _pending.call(op, args, kwargs)
    return result


def add(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Gives the op's results, which will be computed before the next step."""
    if any(argument.name == "device" for argument in op._schema.arguments):
        kwargs = kwargs | {"device": DEVICE}
    try:
        models = op(*to_meta(args), **to_meta(kwargs))
    except NotImplementedError:
        tape.refuse(f"it calls {op}, whose result's size depends on the data or is unknown; use masks of a fixed size")
    if op._schema.is_mutable:
        return _add_in_place(op, args, kwargs)
    if any(map(_pending.lacks, tree_leaves((args, kwargs)))):
        flush()
    node = _pending.call(op, args, kwargs)
    _pending.callers.setdefault(str(op.overloadpacket), tape.caller())
    if isinstance(models, torch.Tensor):
        return _result(node, models)
    items = (_pending.graph.call_function(operator.getitem, (node, at)) for at in range(len(models)))
    return type(models)(
        [None if model is None else _result(item, model) for item, model in zip(items, models, strict=True)]
    )


def _result(node: torch.fx.Node, model: torch.Tensor) -> torch.Tensor:
    tensor = tape.empty(model.shape, model.stride(), model.dtype)
    _pending.nodes[key_of(tensor)] = node
    _pending.results[tape.allocations[-1]] = node, model
    return tensor


def _add_in_place(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """It has a graph of its own, since Inductor is not told which inputs share memory."""
    flush()
    _pending.call(op, args, kwargs)
    _pending.callers[str(op.overloadpacket)] = tape.caller()
    flush(has_effects=True)
    named = dict(zip((argument.name for argument in op._schema.arguments), args, strict=False)) | kwargs
    written = [named[each.name] for each in op._schema.arguments if each.alias_info and each.alias_info.is_write]
    return tuple(written) if len(op._schema.returns) > 1 else written[0] if op._schema.returns else None


def flush(has_effects: bool = False) -> None:
    global _pending
    graph, _pending = _pending, _Graph()
    for allocation, (node, model) in graph.results.items():
        storage = torch.UntypedStorage._new_with_weak_ptr(allocation.storage.cdata)
        if storage is not None and allocation.size_bytes:
            target = graph.input(tape.view(storage, 0, model.shape, model.stride(), model.dtype))
            graph.graph.call_function(aten.copy_.default, (target, node))
            has_effects = True
    if has_effects:
        graph.graph.output(())
        inductor.run(torch.fx.GraphModule({}, graph.graph), graph.inputs, graph.callers)
