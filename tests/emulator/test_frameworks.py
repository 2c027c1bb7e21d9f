"""Under `cb.emulate`, ops on CPU arrays run their kernels, in each framework and under its transforms."""

import concurrent.futures
import pickle
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal

import cubind as cb
from tests.support.stand_in_driver import run_python
from tests.support.user_kernels import module

X = np.arange(300, dtype=np.float32)
ARRAYS = {"numpy": np.array, "jax": jnp.asarray, "torch": torch.tensor}
in_each_framework = pytest.mark.parametrize("array", ARRAYS.values(), ids=ARRAYS)


@cb.op(outputs=lambda x, extra=0: x, reference=lambda x, extra=0: 3 * x)
def telling(plan, x, out, *, extra=0):
    """Its kernel doubles and its reference triples, so a result tells which of them ran."""
    plan.launch(module["scale<float>"], grid=cb.ceil_div(x.size, 256), block=256, args=(x, out, x.size + extra, 2.0))


telling.defvjp(lambda x, **extra: (telling(x, **extra), None), lambda _, g, **extra: (telling(g),))


def assert_runs_the_kernel_only_inside(function, x):
    """Each call is made twice, since frameworks and cubind treat a repeat differently."""
    for _ in range(2):
        assert_array_equal([function(x), function(x)], [3 * np.asarray(x)] * 2)
        with cb.emulate("sm_90a"):
            assert_array_equal([function(x), function(x)], [2 * np.asarray(x)] * 2)


@in_each_framework
def test_an_eager_call(array):
    assert_runs_the_kernel_only_inside(telling, array(X))


@pytest.mark.parametrize(
    "function",
    [jax.jit(telling), jax.jit(jax.vmap(telling)), jax.jit(lambda x: jax.grad(lambda y: (telling(y) * x).sum())(x))],
    ids=["jit", "vmap", "grad"],
)
def test_the_transforms_of_jax(function):
    assert_runs_the_kernel_only_inside(function, jnp.asarray(X.reshape(3, 100)))


def gradient_by_torch(x):
    y = x.clone().requires_grad_()
    telling(y).backward(x)
    return y.grad


@pytest.mark.parametrize(
    "function",
    [gradient_by_torch, torch.vmap(telling), torch.compile(lambda x: telling(x), backend="aot_eager", fullgraph=True)],
    ids=["autograd", "vmap", "compile"],
)
def test_the_transforms_of_pytorch(function):
    assert_runs_the_kernel_only_inside(function, torch.tensor(X.reshape(3, 100)))


@in_each_framework
def test_a_library_op_runs_its_kernel_unless_it_names_the_cpu(array):
    x = array(X.reshape(3, 100))
    with cb.emulate("sm_90a", max_instructions=1):
        with pytest.raises(cb.KernelFault, match=r"mxfp8\.quantize: "):
            cb.mxfp8.quantize(x)
        expected = cb.mxfp8.dequantize(cb.mxfp8.quantize(x, backend="cpu"), backend="cpu")
    with cb.emulate("sm_90a"):
        assert cb.explain(cb.mxfp8.quantize, x).backend == "tuned"
        assert_array_equal(cb.mxfp8.dequantize(cb.mxfp8.quantize(x)), expected)


def test_a_sharded_call_runs_on_each_shard():
    rows = jax.NamedSharding(jax.sharding.Mesh(jax.devices()[:4], "rows"), jax.P("rows"))
    x = jax.device_put(np.resize(X, (128, 64)), rows)
    round_trip = jax.jit(lambda x: cb.mxfp8.dequantize(cb.mxfp8.quantize(x)))
    with cb.emulate("sm_90a"):
        assert "cubind_emulated" in round_trip.lower(x).compile().as_text()
        result = round_trip(x)
    assert result.sharding.is_equivalent_to(rows, 2)
    assert_array_equal(result, round_trip(x))


@in_each_framework
def test_a_fault_has_its_own_type_and_spoils_nothing(array):
    with cb.emulate("sm_90a"):
        for _ in range(2):
            with pytest.raises(cb.KernelFault, match=r"(?s)^telling: .*user_kernels\.py:10\b") as caught:
                telling(array(X), extra=1)
            fault = pickle.loads(pickle.dumps(caught.value))
            assert (fault.kind, fault.buffer, str(fault)) == ("out of bounds", "x", str(caught.value))
        assert_array_equal(telling(array(X)), 2 * X)


def test_a_fault_under_jit_leaves_the_block_with_its_own_type():
    faulty = jax.jit(lambda x: telling(x, extra=1))
    for _ in range(2):
        with pytest.raises(cb.KernelFault, match=r"^telling: ") as caught, cb.emulate("sm_90a"):
            faulty(X).block_until_ready()
        assert (caught.value.kind, caught.value.buffer) == ("out of bounds", "x")


@in_each_framework
def test_the_variable_serves_all_threads_and_a_block_only_its_own(array, monkeypatch):
    x = array(X)
    with concurrent.futures.ThreadPoolExecutor(1) as elsewhere:
        with cb.emulate("sm_90a"):
            assert (telling(x)[1], elsewhere.submit(telling, x).result()[1]) == (2, 3)
        monkeypatch.setenv("CUBIND_EMULATE", " SM90, seed=3 ")
        with cb.emulate(None):
            assert (telling(x)[1], elsewhere.submit(telling, x).result()[1]) == (3, 2)
    assert telling(x)[1] == 2


def test_a_framework_that_is_imported_inside_the_block():
    program = """
        import cubind as cb
        from tests.support.user_kernels import scaled

        with cb.emulate("sm_90a"):
            import jax

            function = jax.jit(lambda x: scaled(x, factor=2.0))
            print("cubind_emulated" in function.lower(1.0).as_text())
        print("cubind_emulated" in function.lower(1.0).as_text())
    """
    assert run_python(program).split() == ["True", "False"]


@pytest.mark.gpu
def test_arrays_on_a_gpu_stay_on_it():
    with cb.emulate("sm_80", max_instructions=1):
        assert_array_equal(jax.jit(telling)(jnp.asarray(X)), 2 * X)
        assert_array_equal(telling(torch.tensor(X, device="cuda")).cpu(), 2 * X)


@pytest.mark.parametrize(
    ("keywords", "words"),
    [
        ({"arch": "hopper"}, '"hopper" is not a GPU architecture'),
        ({"arch": 90}, "arch is 90"),
        ({"arch": "sm_90a,seed=1"}, "arch is"),
        ({"seed": -1}, 'seed is "-1"; pass an integer from 0'),
        ({"seed": 2**63}, "seed is"),
        ({"seed": "1"}, "seed is '1'"),
        ({"check_races": "no"}, "check_races is 'no'"),
        ({"max_instructions": 0}, 'max_instructions is "0"'),
        ({"sm_count": 145}, "pass an integer from 1 to 144"),
    ],
)
def test_bad_arguments_are_refused(keywords, words):
    with pytest.raises(cb.InvalidArgument, match=f"^emulate: .*{re.escape(words)}"):
        cb.emulate(**keywords)


@pytest.mark.parametrize("value", ["1", "sm_90a,speed=3", "sm_90a,seed", "sm_90a,check_races=maybe"])
def test_a_bad_variable_is_refused(value, monkeypatch):
    monkeypatch.setenv("CUBIND_EMULATE", value)
    with pytest.raises(cb.InvalidArgument, match=r"^CUBIND_EMULATE: "):
        telling(X)
