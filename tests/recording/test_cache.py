"""A recording is served again only while all that went into it is unchanged."""

import enum
import functools
import importlib
import os
import sys
import textwrap

import jax
import pytest
import torch

import cubind as cb
from cubind._recording import process
from tests.recording import functions
from tests.support.lowering import lower
from tests.support.stand_in_driver import run_python
from tests.support.transform_ops import plans_in

pytestmark = pytest.mark.usefixtures("for_hopper")
X, ARRAY = cb.Spec(8, "float32"), jax.ShapeDtypeStruct((8,), "float32")
FACTOR = 2.0


class Settings:
    factor = 2.0


def factor_in(plan):
    return float(str(plan).partition("scale_kernel(")[2].split(", ")[3])


def by_variables(x):
    return functions.scale(x, factor=FACTOR * Settings.factor)


@pytest.fixture
def recordings(monkeypatch):
    made, record = [], process.record
    monkeypatch.setattr(process, "record", lambda request: made.append(request) or record(request))
    return made


def test_variables_count_as_they_are_at_the_call(monkeypatch):
    op = cb.from_torch(by_variables)

    def thrice(x):
        x = op(x)
        monkeypatch.setattr(sys.modules[__name__], "FACTOR", 3.0)
        x = op(x)
        monkeypatch.setattr(Settings, "factor", 5.0)
        return op(x)

    assert list(map(factor_in, plans_in(lower(thrice, ARRAY)))) == [4, 6, 15]


class Layer:
    @property
    def factor(self):
        return getattr(Settings, "factor")  # noqa: B009


LAYER, launch = Layer(), functions.scale


def by_callables(x):
    return launch(x, factor=LAYER.factor)


def test_a_function_may_be_replaced(monkeypatch):
    op, module = cb.from_torch(by_callables), sys.modules[__name__]
    monkeypatch.setattr(Settings, "factor", 3.0)
    assert factor_in(op.plan(X)) == 3
    monkeypatch.setattr(module, "launch", lambda x, *, factor: functions.scale(x, factor=5 * factor))
    assert factor_in(op.plan(X)) == 15
    monkeypatch.setattr(LAYER, "rows", (row for row in ()), raising=False)
    with pytest.raises(cb.InvalidArgument, match=r"test_cache\.LAYER .* has no pickle"):
        op.plan(X)


class Mode(enum.Enum):
    HALF = 0.5
    NAMED = frozenset("abcdefgh")


class Frozen(type):
    def __setattr__(cls, name, value):
        raise AttributeError(name)


class Constants(metaclass=Frozen):
    factor = 3.0


MODE, UNSET = Mode.HALF, object()
OPTIONS = {"factor": 2.0}


def by_constants(x):
    return functions.scale(x, factor=Constants.factor * (len(MODE.value) if MODE is Mode.NAMED else Mode.HALF.value))


def by_identity(x, factor=UNSET):
    return functions.scale(x, factor=(7 if factor is UNSET else 1) * (11 if OPTIONS["factor"] is UNSET else 1.0))


def test_enums_and_classes_that_cannot_be_assigned_to(monkeypatch):
    op = cb.from_torch(by_constants)
    assert factor_in(op.plan(X)) == 1.5
    monkeypatch.setattr(sys.modules[__name__], "MODE", Mode.NAMED)
    assert factor_in(op.plan(X)) == 24


@pytest.mark.parametrize(
    "function", [by_identity, functools.partial(by_identity, factor=UNSET)], ids=["default", "given"]
)
def test_a_sentinel_stays_itself(monkeypatch, function):
    op = cb.from_torch(function)
    assert factor_in(op.plan(X)) == 7
    monkeypatch.setitem(OPTIONS, "factor", UNSET)
    assert factor_in(op.plan(X)) == 77


def by_defaults(x, options=OPTIONS, *, more=OPTIONS):
    return functions.scale(x, factor=options["factor"] * more["factor"])


def with_more(more):
    def decorate(function):
        @functools.wraps(function)
        def wrapper(x, *_):
            return function(x, more)

        return wrapper

    return decorate


@torch.no_grad()
@with_more(None)
@with_more(OPTIONS)
def under_decorators(x, more, options=OPTIONS):
    return functions.scale(x, factor=options["factor"] * more["factor"])


class Namespace:
    @classmethod
    def method(cls, x, options=OPTIONS):
        return functions.scale(x, factor=options["factor"] ** 2)


@pytest.mark.parametrize("function", [by_defaults, under_decorators, Namespace.method])
def test_what_a_function_keeps_counts_as_it_is_at_the_call(monkeypatch, function):
    op = cb.from_torch(function)
    assert factor_in(op.plan(X)) == 4
    monkeypatch.setitem(OPTIONS, "factor", 3.0)
    assert factor_in(op.plan(X)) == 9


def test_files_that_pytorch_loads_or_that_are_missing_count(tmp_path, monkeypatch):
    def layer(x):
        return functions.scale(x, factor=torch.load("factor.pt") if os.path.exists("factor.pt") else 2.0)

    def factor():
        return factor_in(cb.from_torch(layer).plan(X))

    monkeypatch.chdir(tmp_path)
    assert factor() == 2
    for value in (3.0, 5.0):
        torch.save(value, "factor.pt")
        assert factor() == value
    (tmp_path / "other").mkdir()
    monkeypatch.chdir("other")
    assert factor() == 2


def test_files_and_the_environment_count(tmp_path, monkeypatch, recordings):
    def write(name, text):
        (tmp_path / name).write_text(textwrap.dedent(text))
        importlib.invalidate_caches()

    def factor():
        return factor_in(cb.from_torch("my_layer:layer").plan(X))

    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("MY_FACTOR", "2")
    write("factor.txt", "1")
    write(
        "my_layer.py",
        f"""
        import importlib.util, os
        from tests.recording.functions import scale

        def layer(x):
            extra = 7 if importlib.util.find_spec("my_extra") else 1
            with open({str(tmp_path / "factor.txt")!r}) as file:
                return scale(x, factor=float(os.environ["MY_FACTOR"]) * int(file.read()) * extra)
        """,
    )
    assert [factor(), factor(), len(recordings)] == [2, 2, 1]
    monkeypatch.setenv("MY_FACTOR", "3")
    assert factor() == 3
    monkeypatch.setenv("MY_FACTOR", "2")
    monkeypatch.setenv("UNRELATED", "1")
    assert [factor(), len(recordings)] == [2, 2]
    write("factor.txt", "5")
    assert factor() == 10
    write("my_extra.py", "")
    assert factor() == 70
    write("my_layer.py", "from tests.recording.functions import scale\nlayer = lambda x: scale(x, factor=9.0)")
    assert factor() == 9


def test_a_second_process_needs_no_pytorch_and_no_recording():
    plan = cb.from_torch("torch:zeros_like").plan(X)
    program = """
    import sys, cubind as cb
    print(cb.from_torch("torch:zeros_like").plan(cb.Spec(8, "float32")))
    print(sorted({"torch", "triton", "cubind._recording.process"} & sys.modules.keys()))
    """
    assert run_python(program) == f"{plan}\n[]\n"


def test_another_installation_of_cubind_counts():
    (op := cb.from_torch(functions.scale)).plan(X)
    (passes,) = op._passes.values()
    assert [footprint.origins["cubind"] for footprint in passes._footprints] == [cb.__file__]


def test_a_script_with_its_own_kernels(tmp_path, recordings):
    """Its functions have no name in the other process, so they go there whole."""
    (script := tmp_path / "script.py").write_text(
        textwrap.dedent("""
        import argparse, torch, triton, triton.language as tl
        ARGS = argparse.Namespace(factor=factor)

        @triton.jit
        def times(x, factor):
            return x * factor

        @triton.autotune([triton.Config({}, num_warps=1), triton.Config({}, num_warps=2)], key=[])
        @triton.jit
        def scale_kernel(x, out, n, factor):
            tl.store(out + tl.arange(0, 8), times(tl.load(x + tl.arange(0, 8)), factor))

        class Scale(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x):
                scale_kernel[(1,)](x, out := torch.empty_like(x), 8, ARGS.factor)
                return out

            backward = forward
        """)
    )
    for factor in (3.0, 5.0, 3.0):
        names = {"__name__": "script", "factor": factor}
        exec(compile(script.read_text(), script, "exec"), names)
        text = lower(jax.grad(lambda x, op=cb.from_torch(names["Scale"].apply): op(x).sum()), ARRAY)  # noqa: B008
        assert factor_in(plans_in(text)[-1]) == factor
    assert len(recordings) == 4  # With and without the gradient.
