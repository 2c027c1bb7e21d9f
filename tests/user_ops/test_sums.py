"""An output that is summed over `...`, as a weight's gradient is."""

import math
import random
import re

import jax
import numpy as np
import pytest
import torch

import cubind as cb
from cubind._adapters.jax import partitioning
from tests.support.meshes import KINDS, collectives, constrained, make_mesh, place, run
from tests.support.transform_ops import assert_same, whole_numbers

module = cb.Module("""
__global__ void backward(const float* w, const float* x, float* dx, float* dw, float* count, long long size, int n) {
  long long i = blockIdx.x * 256ll + threadIdx.x;
  if (i >= size) return;
  dx[i] = x[i] * w[i % n];
  atomicAdd(&dw[i % n], x[i]);
  atomicAdd(count, 1.0f);
}""")


def plain(w, x):
    return x.reshape(-1, x.shape[-1]).sum(0), x * w, (x * 0 + 1).sum()


@cb.op(
    outputs=lambda w, x: (w, x, cb.Spec((), x.dtype)),
    reference=plain,
    signature="n, ... n -> sum(...) n, ... n, sum(...)",
)
def summing(plan, w, x, dw, dx, count):
    """The count would show any padding that a shard took for data."""
    plan.fill(dw, 0)
    plan.fill(count, 0)
    grid = cb.ceil_div(x.size, 256)
    plan.launch(module["backward"], grid=grid, block=256, args=(w, x, dx, dw, count, x.size, w.size))


@pytest.mark.parametrize("rows", [(), (5,), (0,), (3, 5)])
def test_results(device, rows):
    inputs = whole_numbers((8,), (*rows, 8))
    assert_same(jax.jit(summing)(*inputs), plain(*inputs))


def test_vmap_gives_each_entry_its_own_sum(device):
    w, x = whole_numbers((8,), (3, 5, 8))
    expected = jax.vmap(plain, (None, 0))(w, x)
    assert_same(jax.vmap(summing, (None, 0))(w, x), expected)
    results = torch.vmap(summing, (None, 0))(torch.tensor(w, device=device), torch.tensor(x, device=device))
    assert_same(tuple(each.cpu().numpy() for each in results), expected)


@pytest.mark.parametrize("kind", KINDS)
def test_the_reference_on_a_mesh(kind):
    mesh, (w, x) = make_mesh(kind, data=2, model=4), whole_numbers((8,), (6, 12, 8))
    results, _ = run(summing, place(mesh, w), place(mesh, x, "data", "model"))
    assert_same(results, plain(w, x))
    assert [each.is_fully_replicated for each in results] == [True, False, True]


def call_in(compiled):
    """The shapes of one shard's results."""
    (line,) = (line for line in compiled.as_text().splitlines() if " custom-call(" in line)
    return re.findall(r"f32\[([\d,]*)\]", line.partition(" custom-call(")[0])


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("spec", "copies"), [(("data", "model"), "1,1"), (("data",), "1,4"), ((None, "data"), "2,2"), ((), "2,4")]
)
def test_xla_adds_the_shards_sums_and_gathers_nothing(kind, spec, copies):
    mesh, (w, x) = make_mesh(kind, data=2, model=4), whole_numbers((8,), (6, 12, 8))
    inputs = place(mesh, w), place(mesh, x, *spec)
    with cb.emulate():
        compiled = jax.jit(summing).lower(*inputs).compile()
        assert_same(compiled(*inputs), plain(w, x))
    assert collectives(compiled) == ({"all-reduce"} if spec else set())
    assert call_in(compiled) == [f"{copies},8", f"{copies},3,3,8", f"{copies},1"]


@pytest.mark.parametrize("seed", range(8))
def test_no_sum_takes_in_the_padding_of_an_uneven_shard(seed):
    rng = random.Random(seed)
    sizes = rng.choice([(2, 3), (2, 4), (3, 2)])
    mesh = jax.sharding.Mesh(np.array(jax.devices()[: math.prod(sizes)]).reshape(sizes), ("a", "b"))
    spec = rng.choice([jax.P("a", "b"), jax.P("b", "a"), jax.P(("a", "b")), jax.P("b")])
    inputs = whole_numbers((8,), (rng.randint(2, 10), rng.randint(2, 10), 8))
    with cb.emulate():
        assert_same(jax.jit(constrained(mesh, summing, jax.P(), spec))(*inputs), plain(*inputs))


@pytest.mark.gpu
def test_a_shard_with_several_copies_of_a_sum_counts_once(monkeypatch):
    """One card gets the whole call in the form for eight, so it has every copy."""
    monkeypatch.setattr(partitioning, "device_count", lambda ctx: 8)
    program = jax.jit(lambda w, x: summing(w, x))
    assert "num_batch_dims" in program.lower(*whole_numbers((8,), (6, 12, 8))).as_text()
    for seed in range(4):
        inputs = whole_numbers((8,), (6, 12, 8), seed=seed)
        jax.block_until_ready([jax.numpy.full(size, np.nan) for size in (8, 64) * 8])  # Memory to be used again.
        assert_same(program(*inputs), plain(*inputs))


@pytest.mark.gpu
@pytest.mark.sharded
@pytest.mark.parametrize("kind", KINDS)
def test_the_gpus_compiler_gathers_nothing(kind):
    mesh = make_mesh(kind, data=2, model=4)
    w, x = (
        jax.ShapeDtypeStruct(shape, "float32", sharding=jax.NamedSharding(mesh, spec))
        for shape, spec in [((8,), jax.P()), ((6, 12, 8), jax.P("data", "model"))]
    )
    assert collectives(jax.jit(summing).lower(w, x).compile()) == {"all-reduce"}


@pytest.mark.parametrize(
    ("signature", "dtype", "message"),
    [
        ("sum(...) n -> n", "float32", "only an output can have"),
        ("m n -> sum(...) n", "float32", "no input has"),
        ("... n -> n sum(...)", "float32", "must come first"),
        ("... n -> sum(...) n", "bool", "sums out, which is bool"),
        ("... n -> sum(...)", "float32", r"out is float32\[3\]; it must be"),
    ],
)
def test_refused(signature, dtype, message):
    with pytest.raises(cb.InvalidArgument, match=message):
        cb.op(outputs=lambda x: cb.Spec(3, dtype), signature=signature)(lambda plan, x, out: None)(np.ones((2, 3)))
