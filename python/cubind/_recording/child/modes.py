"""Takes every PyTorch op that concerns the device: it is a view, an allocation, a step, or a refusal."""

from __future__ import annotations

import contextlib
import functools
import random
import sys
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

from cubind._recording.child import fusion, native, tape
from cubind._recording.program import MAX_CONSTANT_BYTES, Constant, Zero

aten = torch.ops.aten
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_ALLOCATING = {aten.empty, aten.empty_strided, aten.empty_like, aten.new_empty, aten.new_empty_strided}
_ZEROED = {aten.zeros, aten.zeros_like, aten.new_zeros}
_TO_HOST = {"cpu", "item", "numpy", "tolist", "__array__", "__repr__", "__format__", "__reduce_ex__"}
_FROM_HOST = {torch.tensor, torch.as_tensor, torch.asarray, torch.Tensor.new_tensor}
_READS_DATA = "it reads a tensor's values on the host ({}), which no graph can do; pass them as attributes"
_DRAWS = "it draws random numbers ({}), and an op is pure; pass them in"
_MAKE_RANDOM_NAMES = sys.stdlib_module_names | {"cutlass", "filelock", "mpmath", "networkx", "sympy", "torch", "triton"}

_python_kernels: dict[tuple[str, str], Callable[..., Any]] = {}
"""Of custom ops, by name and dispatch key."""


def note_custom_ops() -> None:
    """Every kernel in Python is registered through this method. Any other is native code."""
    register = torch.library.Library.impl

    def impl(library: Any, op: Any, function: Any, dispatch_key: str = "", **options: Any) -> Any:
        name = op if isinstance(op, str) else op.name()
        if not options.get("with_keyset"):
            _python_kernels[name if "::" in name else f"{library.ns}::{name}", dispatch_key or library.dispatch_key] = (
                function
            )
        return register(library, op, function, dispatch_key, **options)

    torch.library.Library.impl = impl  # type: ignore[method-assign,assignment]


def refuse_random_numbers() -> None:
    """Of Python's and NumPy's shared generators. A seed that is drawn once would serve every launch."""

    def guarded(name: str, draw: Any) -> Any:
        @functools.wraps(draw)
        def guard(*args: Any, **kwargs: Any) -> Any:
            package = sys._getframe(1).f_globals.get("__name__", "").partition(".")[0]
            if not (_Ops.is_importing or package in _MAKE_RANDOM_NAMES):
                tape.refuse(_DRAWS.format(name))
            return draw(*args, **kwargs)

        return guard

    for module, generator in ((random, random.Random), (np.random, np.random.RandomState)):
        for name in set(module.__all__).intersection(dir(generator)):
            if not name.endswith(("seed", "state")):
                setattr(module, name, guarded(f"{module.__name__}.{name}", getattr(module, name)))


@contextlib.contextmanager
def recording(is_importing: bool = False) -> Iterator[None]:
    """A module may draw random numbers on the host while it is imported."""
    _Ops.is_importing = is_importing
    with _Functions(), _Ops():
        yield


def _names_the_gpu(device: Any) -> bool:
    return type(device) is int or (isinstance(device, str | torch.device) and torch.device(device).type == "cuda")


class _Functions(TorchFunctionMode):
    """Tells the ops on the host from the others, since the temporaries of both are made "on the CPU"."""

    is_on_host = False
    is_autocast = False
    """An op's handler cannot tell, and PyTorch casts nothing for what it takes to be on the CPU."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = dict(kwargs or {}), getattr(func, "__name__", "")
        _Functions.is_autocast = torch.is_autocast_enabled("cuda")
        has_device_data = any(map(tape.allocation_of, tree_leaves((args, kwargs))))
        if func is torch.Tensor.cuda:
            return _moved(args[0], "cuda")
        if func is torch.Tensor.data_ptr and has_device_data:
            return tape.Address(func(*args))
        if func is torch.Tensor.to:
            return _moved(*args, **kwargs)
        if name in _TO_HOST and has_device_data:
            tape.refuse(_READS_DATA.format(name))
        device = kwargs.get("device")
        if device is not None and has_device_data and torch.device(device).type == "cpu":
            if func in _FROM_HOST and func is not torch.Tensor.new_tensor:
                tape.refuse(_READS_DATA.format(name))
            has_device_data = False
            args = tree_map(
                lambda x: torch.empty_like(fusion.to_meta(x), device="cpu") if tape.allocation_of(x) else x, args
            )
        is_on_host = not (has_device_data or _names_the_gpu(device))
        if func in _FROM_HOST and not is_on_host:
            return _made_on_host(func, args, kwargs)
        with _on_host(is_on_host):
            try:
                return func(*args, **kwargs)
            finally:
                _Functions.is_autocast = False


@contextlib.contextmanager
def _on_host(is_on_host: bool) -> Iterator[None]:
    before, _Functions.is_on_host = _Functions.is_on_host, is_on_host
    try:
        yield
    finally:
        _Functions.is_on_host = before


def _made_on_host(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if func is torch.Tensor.new_tensor:
        func, args, kwargs = torch.tensor, args[1:], {"dtype": args[0].dtype} | kwargs
    if args and tape.allocation_of(args[0]):
        return _moved(args[0], dtype=kwargs.get("dtype"), copy=func is torch.tensor or bool(kwargs.get("copy")))
    if any(map(tape.allocation_of, tree_leaves((args, kwargs)))):
        tape.refuse(_READS_DATA.format("torch.tensor of a list"))
    with _on_host(True):
        return _uploaded(func(*args, **kwargs | {"device": "cpu"}))


def _moved(tensor: Any, *args: Any, copy: bool = False, **kwargs: Any) -> Any:
    """`Tensor.to`."""
    if args and isinstance(args[0], torch.Tensor):
        args = (args[0].device, args[0].dtype, *args[1:])
    device, dtype, _, memory_format = torch._C._nn._parse_to(*args, **kwargs)
    is_on_device = tape.allocation_of(tensor) is not None
    if is_on_device and device is not None and device.type == "cpu":
        tape.refuse(_READS_DATA.format("to"))
    elsewhere = None if _names_the_gpu(device) else device
    with _on_host(not is_on_device):
        converted = tensor.to(device=elsewhere, dtype=dtype, copy=copy, memory_format=memory_format)
        return _uploaded(converted) if _names_the_gpu(device) and not is_on_device else converted


def _uploaded(host: torch.Tensor) -> torch.Tensor:
    if host.nbytes > MAX_CONSTANT_BYTES:
        tape.refuse(
            f"it copies {host.nbytes} bytes from the host, over the limit of {MAX_CONSTANT_BYTES}; pass them in"
        )
    with torch._C._DisableTorchDispatch():
        dense = host.detach().clone(memory_format=torch.contiguous_format)
        data = bytes(dense.untyped_storage())
    if native.holds_an_address(data):
        tape.refuse("it copies tensors' addresses to the GPU, and those change with each call")
    tensor = tape.empty(dense.shape, dense.stride(), dense.dtype)
    if data:
        place = tape.place_of(tensor.view(-1).view(torch.uint8), "a copy")
        tape.append("a copy from the host", Constant(place, data), [place], [place])
    return tensor


class _Ops(TorchDispatchMode):
    is_importing = True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """That would import it, which takes seconds."""
        return False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunction():
            is_own = func.namespace in ("aten", "prims")
            kwargs = kwargs or {}
            tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
            is_factory = not tensors and is_own and not _Functions.is_on_host
            is_on_host = not (
                is_factory or any(map(tape.allocation_of, tensors)) or _names_the_gpu(kwargs.get("device"))
            )
            is_composite = is_own and func.has_kernel_for_dispatch_key(_COMPOSITE)
            if torch.Tag.nondeterministic_seeded in func.tags and not (
                is_composite or (is_on_host and self.is_importing)
            ):
                tape.refuse(_DRAWS.format(func))
            if is_on_host:
                body = None if is_own else _body_of(func)
                if body is None:
                    return func(*args, **kwargs)
            elif not is_own:
                body = _body_of(func) or tape.refuse(f"it calls {func}, whose kernel is native code")
            elif is_composite:
                with self:
                    return func._op_dk(_COMPOSITE, *args, **kwargs)
            else:
                return _on_device(func, args, kwargs)
        with _Functions(), self:
            return body(*args, **kwargs)


def _body_of(op: Any) -> Callable[..., Any] | None:
    keys = ("CUDA", "CompositeExplicitAutograd", "CompositeImplicitAutograd", "")
    return next((_python_kernels[op.name(), key] for key in keys if (op.name(), key) in _python_kernels), None)


def _on_device(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    kind = op.overloadpacket
    if kind is aten.record_stream:
        return None
    if kind in (aten.resize_, aten.resize_as_):
        tape.refuse(f"it calls {op}; allocate the tensor at its full size")
    if kind in (aten._conj, aten._neg_view):
        tape.refuse(f"it calls {op}, whose result is not what its memory holds; work on torch.view_as_real of it")
    if op.is_view or torch.Tag.inplace_view in op.tags or kind in (aten._unsafe_view, aten.is_same_size):
        return fusion.view(op, args, kwargs)
    if kind in _ALLOCATING | _ZEROED and "out" not in kwargs:
        model = op(*fusion.to_meta(args), **kwargs | {"device": "meta", "pin_memory": False})
        tensor = tape.empty(model.shape, model.stride(), model.dtype)
        return _zeroed(tensor) if kind in _ZEROED else tensor
    if kind is aten.zero_ and tape.is_whole(args[0]):
        fusion.flush()
        return _zeroed(args[0])
    if kind is aten.equal and not args[0].is_floating_point() and fusion.key_of(args[0]) == fusion.key_of(args[1]):
        return True
    if torch.Tag.data_dependent_output in op.tags or (kind is aten.copy_ and not tape.allocation_of(args[0])):
        tape.refuse(_READS_DATA.format(op))
    if _Functions.is_autocast:
        tape.refuse(f"it calls {op} under autocast; cast the tensors yourself")
    tape.refuse_addresses(str(op), (args, kwargs))
    args, kwargs = tree_map(_from_host, (args, kwargs))
    return fusion.add(op, args, kwargs)


def _from_host(value: Any) -> Any:
    """Such as a list of indices, or a number that PyTorch has wrapped."""
    return _uploaded(value) if isinstance(value, torch.Tensor) and not tape.allocation_of(value) else value


def _zeroed(tensor: torch.Tensor) -> torch.Tensor:
    place = tape.place_of(tensor, "a fill")
    if tensor.numel():
        tape.append("a fill", Zero(place), [place], [place])
    return tensor
