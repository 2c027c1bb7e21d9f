"""Gives the linear layers of an existing Flax model their fp8 product."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import functools
import inspect
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar, cast

from cubind._base.by_name import is_instance
from cubind._base.errors import InvalidArgument, Unsupported
from cubind._base.spec import Array
from cubind._models.flax.product import DimensionNumbers, dot_general
from cubind._models.fp8_rules import SENSITIVE, gains_from_fp8, matches, named, patterns_in

_OP = "flax.to_fp8"

Model = TypeVar("Model")


def to_fp8(model: Model, *, include: str | Iterable[str] = (), exclude: str | Iterable[str] = ()) -> Model:
    """The model with `dot_general` in its Dense, DenseGeneral, Linear and LinearGeneral layers. Variables stay as is.

    A linen model is copied, and an nnx model is changed in place. A layer that has batch dimensions or a product of its
    own raises `cubind.Unsupported`, in linen once it is called.

    Args:
        include: layers to convert although they are left by default: "lm_head", "gate", "*router*", "lora_*", and those
            with a side below 128 or no multiple of 16. A pattern matches any run of the names in a layer's path, joined
            by dots, as "query" and "blocks_*.mlp" do. In nnx, one that matches nothing is an error.
        exclude: layers to leave, even if they are included.
    """
    choice = _Choice(patterns_in(_OP, "include", include), patterns_in(_OP, "exclude", exclude))
    # A model's own half of Flax is imported already, and the other half may not work with this JAX.
    if is_instance(model, "flax.linen", "Module"):
        converted, own = copy.copy(model), cast(Any, type(model))
        object.__setattr__(converted, "__class__", _converted_class(own, choice))
        return converted
    if is_instance(model, "flax.nnx", "Module"):
        _convert_nnx(model, choice)
        return model
    raise InvalidArgument(f"{_OP}: model is a {type(model).__name__}; pass a module of flax.linen or flax.nnx")


@dataclasses.dataclass(frozen=True)
class _Choice:
    include: tuple[str, ...]
    exclude: tuple[str, ...]

    def fields(self, path: str, layer: Any, promotions: tuple[Any, Any]) -> dict[str, Any]:
        """What to set on the layer. `promotions` are Flax's `promote_dtype`, and what takes its place."""
        import jax

        is_included = matches(path, self.include)
        if matches(path, self.exclude) or (matches(path, SENSITIVE) and not is_included):
            return {}
        known = (None, jax.lax.dot_general, dot_general, _dot_general_if_large)
        refusals = {
            "batch dimensions": getattr(layer, "batch_dims", None) or getattr(layer, "batch_axis", None),
            "a dot_general of its own": layer.dot_general not in known or getattr(layer, "dot_general_cls", None),
        }
        for what, has_it in refusals.items():
            if has_it:
                raise Unsupported(f"{_OP}: the layer {path!r} has {what}; name it in exclude")
        is_forced = is_included or layer.dot_general is dot_general
        fields = {"dot_general": dot_general if is_forced else _dot_general_if_large}
        return fields | ({"promote_dtype": promotions[1]} if layer.promote_dtype is promotions[0] else {})


def _dot_general_if_large(lhs: Array, rhs: Array, dimension_numbers: DimensionNumbers, **options: Any) -> Array:
    import jax

    count = len(dimension_numbers[0][1])
    if gains_from_fp8(map(math.prod, (rhs.shape[:count], rhs.shape[count:]))):
        return dot_general(lhs, rhs, dimension_numbers, **options)
    return jax.lax.dot_general(lhs, rhs.astype(lhs.dtype), dimension_numbers, **options)


def _promoted(promote: Callable[..., Any], x: Array, kernel: Array, bias: Array | None, dtype: Any) -> tuple[Any, ...]:
    """The cast to fp8 reads a float32 kernel as it is. But between devices, a rounded one is half as much to send."""
    import jax

    is_alone = all(jax.typeof(array).sharding.mesh.size <= 1 for array in (x, kernel))
    if not (is_alone and kernel.dtype == "float32" and dtype is not None):
        return tuple(promote(x, kernel, bias, dtype=dtype))
    x, _, bias = promote(x, None, bias, dtype=dtype)
    return x, kernel, bias


def _promote_in_linen(*arrays: Any, dtype: Any = None) -> tuple[Any, ...]:
    from flax.linen.dtypes import promote_dtype

    x, kernel, bias = arrays
    return _promoted(promote_dtype, x, kernel, bias, dtype)


def _promote_in_nnx(arrays: Any, dtype: Any = None) -> tuple[Any, ...]:
    from flax.nnx.nn.dtypes import promote_dtype

    x, kernel, bias = arrays
    return _promoted(lambda *arrays, dtype: promote_dtype(arrays, dtype=dtype), x, kernel, bias, dtype)


def _convert_nnx(model: Any, choice: _Choice) -> None:
    from flax import nnx
    from flax.nnx.nn.dtypes import promote_dtype

    kinds = (nnx.Linear, nnx.LinearGeneral)
    layers = {".".join(map(str, path)): node for path, node in nnx.iter_graph(model) if isinstance(node, kinds)}
    for argument, patterns in vars(choice).items():
        named(_OP, argument, patterns, layers)
    promotions = promote_dtype, _promote_in_nnx
    # A refusal leaves the model as it was.
    for layer, fields in [(layer, choice.fields(path, layer, promotions)) for path, layer in layers.items()]:
        for name, value in fields.items():
            setattr(layer, name, value)


@functools.cache
def _converted_class(cls: Any, choice: _Choice) -> type:
    """Linen makes a model's layers only while it runs, so its methods intercept them. Paths hold the class's name."""
    from flax import linen

    def intercepting(method: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method)
        def run(*args: Any, **kwargs: Any) -> Any:
            with _tracing_context()(choice), linen.intercept_methods(functools.partial(_intercept, choice)):
                return method(*args, **kwargs)

        return linen.nowrap(run)

    own = {*dir(cls)} - {*dir(linen.Module), *(field.name for field in dataclasses.fields(cls))}
    names = [name for name in own if not name.startswith("_") or name == "__call__"]
    methods = [name for name in (*names, "apply") if inspect.isfunction(inspect.getattr_static(cls, name))]
    members = {name: intercepting(getattr(cls, name)) for name in methods}
    members["__reduce__"] = linen.nowrap(lambda self: (_blank, (cls, choice), vars(self)))
    return type(cls.__name__, (cls,), members)


def _blank(cls: Any, choice: _Choice) -> Any:
    """For pickle, which cannot find a converted class by its name."""
    return object.__new__(_converted_class(cls, choice))


@functools.cache
def _tracing_context() -> Any:
    """Without it, a layer under `nn.jit` would share its trace with the same layer of the original model."""
    import jax

    return jax.make_user_context(None)


def _intercept(choice: _Choice, method: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
    from flax import linen

    layer = context.module
    if context.method_name != "__call__" or not isinstance(layer, linen.Dense | linen.DenseGeneral):
        return method(*args, **kwargs)
    with _set(layer, choice.fields(".".join(layer.path), layer, (linen.dtypes.promote_dtype, _promote_in_linen))):
        return method(*args, **kwargs)


@contextlib.contextmanager
def _set(layer: Any, fields: dict[str, Any]) -> Iterator[None]:
    before = {name: getattr(layer, name) for name in fields}
    vars(layer).update(fields)
    try:
        yield
    finally:
        vars(layer).update(before)
