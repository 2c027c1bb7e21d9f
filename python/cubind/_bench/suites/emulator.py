"""The emulator under jax.jit: the README's kernel, and attention's forward and backward pass."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax

import cubind as cb
from cubind._bench.case import OURS, Case, Contestant, Options
from cubind._bench.jax_replay import jax_replay, random_array
from cubind._tools.timer import Replay

_module = cb.Module(r"""__global__ void scale(const float* x, float* out, long long n, float factor) {
  long long i = blockIdx.x * 256ll + threadIdx.x;
  if (i < n) out[i] = x[i] * factor;
}""")


@cb.op(outputs=lambda x: x)
def _scaled(plan: cb.PlanBuilder, x: cb.Buffer, out: cb.Buffer) -> None:
    plan.launch(_module["scale"], grid=cb.ceil_div(x.size, 256), block=256, args=(x, out, x.size, 2.0))


def _both_passes(q: jax.Array, k: jax.Array, v: jax.Array, d_out: jax.Array) -> Any:
    out, pull_back = jax.vjp(cb.attention, q, k, v)
    return out, pull_back(d_out)


def cases(options: Options) -> Iterator[Case]:
    count, tokens = (1000, 16) if options.tiny else (10**6, 256)
    yield _case(f"scale-{count}", _scaled, [(count,)], "float32")
    yield _case(f"attention-both-passes-{tokens}", _both_passes, [(1, tokens, 2, 128)] * 4, "bfloat16")


def _case(name: str, function: Callable[..., Any], shapes: Sequence[tuple[int, ...]], dtype: str) -> Case:
    def build(check_races: bool) -> Replay:
        arrays = tuple(random_array(seed, shape, dtype, on_cpu=True) for seed, shape in enumerate(shapes))
        with cb.emulate("sm_90a", check_races=check_races):
            return jax_replay(function, [arrays])

    contestants = [
        Contestant(OURS, functools.partial(build, True), ours=True),
        Contestant(f"{OURS} check_races=False", functools.partial(build, False), ours=True),
    ]
    return Case(name, contestants, rounds=3, on_host=True)
