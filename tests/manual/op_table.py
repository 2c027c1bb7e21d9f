"""Asks the library what it supports, and compiles nothing. Run as a program, it rewrites the table of ops."""

import collections
import dataclasses
import functools
import os
from unittest import mock

import jax
import jax.numpy as jnp

import cubind as cb
from cubind import _core
from cubind._adapters.jax.watching import calls_of
from tests.emulator import library_cases
from tests.manual import generated, op_calls
from tests.manual.pages import DOCS

PAGE = DOCS / "reference" / "ops.md"
DTYPES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32", "e4m3": "float8_e4m3fn", "e5m2": "float8_e5m2"}
ARCHS = ("sm_80", "sm_89", "sm_90a", "sm_100a", "sm_120")
CARDS_THAT_RAN = {"sm_90a": "H100 and H200"}


@dataclasses.dataclass(frozen=True)
class Support:
    calls: list
    """Of the forward and the backward pass."""
    gradients: list[str]


def _is_float(x):
    return jnp.issubdtype(x.dtype, jnp.floating)


def _pullback(function, arrays, names):
    """Every call that it makes, and which of the named arrays get a gradient that is not a constant zero."""

    def floats(*values):
        result = function(**dict(zip(arrays, values, strict=True)))
        return [x for x in jax.tree.leaves(result) if _is_float(x)]

    @jax.jit
    def backward(cotangent, *values):
        given = dict(zip(arrays, values, strict=True))
        outputs, pull = jax.vjp(lambda chosen: floats(*(given | chosen).values()), {x: given[x] for x in names})
        return pull([jnp.broadcast_to(cotangent, x.shape).astype(x.dtype) for x in outputs])[0]

    arguments = (jax.ShapeDtypeStruct((), jnp.float32), *arrays.values())
    traced = backward.trace(*arguments)
    reached = {id(traced.jaxpr.invars[0])}
    for equation in traced.jaxpr.eqns:
        if not reached.isdisjoint(map(id, equation.invars)):
            reached.update(map(id, equation.outvars))
    gradients = jax.tree.unflatten(traced.out_tree, [id(x) in reached for x in traced.jaxpr.outvars])
    return Support(calls_of(backward, arguments, {})[0], [x for x in names if any(jax.tree.leaves(gradients[x]))])


def _support(function, arrays):
    """None if the op refuses these types."""
    try:
        forward = Support(calls_of(function, (), arrays)[0], [])
    except cb.InvalidArgument:
        return None
    for names in (list(arrays), [name for name, x in arrays.items() if isinstance(x, jax.ShapeDtypeStruct)]):
        try:
            return _pullback(function, arrays, names) if names else forward
        except cb.Unsupported:
            pass
    return forward


@functools.cache
def supports():
    """By the row's title and the dtype."""
    found = collections.defaultdict(dict)
    for short, dtype in DTYPES.items():
        for title, call in op_calls.calls(dtype).items():
            if support := _support(*call):
                found[title][short] = support
    return found


@functools.cache
def settings(arch):
    with mock.patch.dict(os.environ, CUBIND_ARCH=arch):
        return _core.PlanSettings.from_environment()


def backends(call, arch):
    """Those that take it, best first."""
    op, inputs = call
    return op.cpu_call([cb.Spec(x.shape, x.dtype) for x in inputs]).willing_backends(settings(arch).target())


def _cell(support, arch):
    offers = [backends(call, arch) for call in support.calls]
    if not all(offers):
        return "no"
    if any(offer[0] == "portable" for offer in offers):
        return "portable"
    return "tuned" if all("portable" in offer for offer in offers) else "tuned only"


def _evidence(arch):
    if arch in CARDS_THAT_RAN:
        return f"*run on {CARDS_THAT_RAN[arch]}*"
    return "*only emulated*" if arch in library_cases.ARCHS else "*only compiled*"


def text():
    rows = [("*How it was tested*", "", *map(_evidence, ARCHS), "")]
    for title in sorted(supports(), key=lambda title: title.split("`")):
        alike, on_cpu = collections.defaultdict(list), ""
        for dtype, support in supports()[title].items():
            cells = [_cell(support, arch) for arch in ARCHS]
            if set(cells) == {"no"} and alike:
                on_cpu += f"; {dtype} on the CPU"
            else:
                alike[*cells, ", ".join(support.gradients) or "none"].append(dtype)
        rows += [(title, ", ".join(dtypes) + on_cpu, *cells) for cells, dtypes in alike.items()]
    return generated.table(("Op", "dtype", *(arch.removesuffix("a") for arch in ARCHS), "Gradient"), rows)


if __name__ == "__main__":
    generated.write(PAGE, text())
