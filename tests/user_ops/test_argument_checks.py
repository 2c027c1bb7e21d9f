"""A call that does not fit the kernel or the op is an error while tracing, with no GPU."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import cubind as cb
from tests.support.user_kernels import add_one_from, lower_for_gpu, module, scaled

pytestmark = pytest.mark.usefixtures("for_hopper")


def lower_launch(args, kernel=module["add_one"], dtype=jnp.float32, **launch):
    @cb.op(outputs=lambda x: x)
    def mine(plan, x, out):
        plan.launch(kernel, args=args(x, out), **{"grid": 1, "block": 32} | launch)

    return lower_for_gpu(mine, jax.ShapeDtypeStruct((32,), dtype))


@pytest.mark.parametrize("size", [32, np.int32(32), np.int64(32), np.uint8(32), True])
def test_any_integer_that_fits_is_taken(size):
    assert "cubind_plan_v1" in lower_launch(lambda x, out: (x, out, size))


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (lambda x, out: (x, out), r"mine: add_one takes 3 arguments \(float const\*, float\*, int\), but got 2"),
        (lambda x, out: (x, 32, out), r"argument 1 of add_one is declared float\*: it takes a buffer"),
        (lambda x, out: (out, x, 32), "mine: add_one could write the input x but only read the output out"),
        (lambda x, out: (x, out, 2**31), "2147483648 does not fit int32"),
        (lambda x, out: (x, out, 2**64), "does not fit"),
        (lambda x, out: (x, out, x.size / 2), "16 is a float"),
        (lambda x, out: (x, out, "32"), "argument 2 of add_one is str"),
        (lambda x, out: (np.zeros(32, np.float32), out, 32), "input of the op"),
        (lambda x, out: x, "pass a tuple"),
    ],
)
def test_arguments_are_checked_against_the_declaration(args, message):
    with pytest.raises(cb.InvalidArgument, match=message):
        lower_launch(args)


def test_a_buffer_of_another_type_is_refused():
    with pytest.raises(cb.InvalidArgument, match="x is bfloat16, not float32"):
        lower_launch(lambda x, out: (x, out, 32), dtype=jnp.bfloat16)


def test_a_cubin_with_a_c_symbol_gives_only_sizes():
    source = 'extern "C" __global__ void add_one(const float* x, float* out, int n) {}'
    kernel = cb.Module.from_cubin(cb.Module(source)["add_one"].compile().cubin)["add_one"]
    assert lower_launch(lambda x, out: (x, out, 32), kernel, jnp.bfloat16)
    with pytest.raises(cb.InvalidArgument, match="it has 4 bytes, but the value passed has 8"):
        lower_launch(lambda x, out: (x, out, out), kernel)


@pytest.mark.parametrize(
    ("launch", "message"),
    [
        ({"grid": 2.0}, "grid must be an integer, not 2.0"),
        ({"grid": (1, 65536)}, "put a large count in grid.x"),
        ({"grid": (1, 1, 1, 1)}, "pass one to three"),
        ({"block": 2048}, r"block.x must be within 1..1024"),
        ({"smem_bytes": 228 * 1024}, "can have 232448"),
    ],
)
def test_the_launch_is_checked_against_the_card(launch, message):
    with pytest.raises(cb.InvalidArgument, match=message):
        lower_launch(lambda x, out: (x, out, 32), **launch)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: scaled(x), "attributes by keyword"),
        (lambda x: scaled(x, x, factor=2.0), "arrays by position"),
        (lambda x: scaled([1.0], factor=2.0), "x.0 is a float"),
        (lambda x: scaled(x, factor=x[0]), "static attribute"),
        (cb.op(outputs=lambda x: x.shape)(lambda plan, x, out: None), "give a cubind.Spec"),
        (cb.op(outputs=lambda x: x)(lambda plan, x, out: None), "added no step"),
    ],
)
def test_the_call_is_checked_against_the_op(call, message):
    with pytest.raises(cb.InvalidArgument, match=message):
        lower_for_gpu(call)


def test_an_empty_call_launches_nothing():
    assert "custom_call" not in lower_for_gpu(add_one_from(module), jax.ShapeDtypeStruct((0, 64), jnp.float32))


@pytest.mark.parametrize("divide", [lambda size: size / 2, lambda size: 1 / size])
def test_an_unknown_size_makes_no_fraction(divide):
    @cb.op(outputs=lambda x: x)
    def mine(plan, x, out):
        divide(plan.sm_count)

    with pytest.raises(cb.InvalidArgument, match=r"sm_count is not known until launch.*cubind.ceil_div"):
        lower_for_gpu(mine)
