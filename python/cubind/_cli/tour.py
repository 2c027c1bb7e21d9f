"""What `cubind demo` shows."""

import functools
import time

import jax
import jax.numpy as jnp
import numpy as np
from rich.console import Console

import cubind as cb
from cubind import _core
from cubind._bench import runner
from cubind._bench.case import OURS, Case, Contestant, Options
from cubind._bench.jax_replay import jax_replay, random_array
from cubind._bench.peers import xla_mxfp8
from cubind._bench.suites.mxfp8 import BLOCKS, quantize_case
from cubind._cli.bench import results_table
from cubind._cli.output import console, resources_table
from cubind._tools.target import assume_a_card, plan_quantize

_SOURCE = r"""
template <int kTerms>
__global__ void polynomial(const float4* x, const float* terms, float4* out, long long count) {
  const long long at = blockIdx.x * 256ll + threadIdx.x;
  if (at >= count) return;
  const float4 v = x[at];
  float4 sum = {};
  for (int k = 0; k < kTerms; ++k) {
    sum = {sum.x * v.x + terms[k], sum.y * v.y + terms[k], sum.z * v.z + terms[k], sum.w * v.w + terms[k]};
  }
  out[at] = sum;
}"""
_module = cb.Module(_SOURCE)
_TERMS = np.array([0.25, -1, 0.5, 2], np.float32)


def _horner(x: jax.Array, terms: jax.Array) -> jax.Array:
    return functools.reduce(lambda total, term: total * x + term, terms, jnp.zeros_like(x))


@cb.op(outputs=lambda x, terms: x, reference=_horner)
def polynomial(plan: cb.PlanBuilder, x: cb.Buffer, terms: cb.Buffer, out: cb.Buffer) -> None:
    plan.require(x.size % 4 == 0, "x must have a multiple of 4 elements")
    kernel = _module[f"polynomial<{terms.size}>"]
    plan.launch(kernel, grid=cb.ceil_div(x.size, 1024), block=256, args=(x, terms, out, x.size // 4))


def run() -> None:
    out = console()
    reason = runner.why_no_gpu()
    assume_a_card()
    arch = _core.PlanSettings.from_environment().target().arch
    if reason:
        out.print(f"No GPU: {reason}.\nThe kernels run in the emulator, as {arch}. The times are those of the CPU.")
    else:
        out.print(f"Running on {jax.devices()[0].device_kind} ({arch}), under jax.jit.")
    shape = (512, 1024) if reason else (16384, 7168)
    emulated = arch if reason else None
    with cb.emulate(None):
        _users_kernel(out, shape, emulated)
        _quantizer(out, shape, emulated)
    out.print(f"\nAll checks passed {'in the emulator' if reason else 'on the GPU'}.", style="bold green")


def _users_kernel(out: Console, shape: tuple[int, int], emulated: str | None) -> None:
    out.print("\n1. A user's kernel", style="bold")
    out.print(_SOURCE + "\n")
    began, compilations = time.perf_counter(), _core.cache_stats()["compilations"]
    binary = _module[f"polynomial<{_TERMS.size}>"].compile()
    out.print(_how_made(began, compilations))
    out.print(resources_table([(binary.name, binary)]))

    x, terms = random_array(0, shape, jnp.float32), jnp.asarray(_TERMS)
    expected = np.polyval(_TERMS, np.asarray(x))
    with cb.emulate(emulated):
        wrong = ~np.isclose(np.asarray(jax.jit(polynomial)(x, terms)), expected, rtol=1e-5, atol=1e-5)
    _check(wrong, "polynomial", "numpy.polyval")
    out.print(f"\nThe kernel agrees with numpy.polyval on float32{list(shape)}.")

    sets = [(x, terms), (random_array(1, shape, jnp.float32), terms)]
    contestants = [
        Contestant(OURS, lambda: jax_replay(polynomial, sets), 2 * x.nbytes, ours=True),
        Contestant("XLA", lambda: jax_replay(_horner, sets), 2 * x.nbytes),
    ]
    _time(out, Case("polynomial", contestants, "TB/s"))


def _quantizer(out: Console, shape: tuple[int, int], emulated: str | None) -> None:
    out.print('\n2. cb.mxfp8.quantize(x, direction="both")\n', style="bold")
    began, compilations = time.perf_counter(), _core.cache_stats()["compilations"]
    choice = plan_quantize(shape, "both")
    assert choice.plan is not None
    out.print(_how_made(began, compilations) if choice.backend == "tuned" else "Compiled when cubind was built:")
    out.print(resources_table(choice.plan.binaries()))

    x = random_array(0, shape)
    with cb.emulate(emulated):
        results = jax.block_until_ready(jax.jit(lambda x: cb.mxfp8.quantize(x, "both"))(x))
    for q, block in zip(results, BLOCKS["both"], strict=True):
        expected = jax.jit(xla_mxfp8.quantize, static_argnums=1)(x, block)
        for part, ours, theirs in zip(("data", "scales"), (q.data, q.scales), expected, strict=True):
            wrong = np.asarray(ours).view(np.uint8) != np.asarray(theirs).view(np.uint8)
            _check(wrong, f"the {q.direction} {part}", "XLA's")
    out.print(
        f"\nThe {choice.backend} backend gives the same bytes as the arithmetic in XLA, on bfloat16{list(shape)}."
    )

    case = quantize_case(shape, "both", Options())
    in_jax = [each for each in case.contestants if each.ours or "XLA" in (each.name, each.setting)]
    _time(out, Case(case.name, in_jax, case.unit))


def _how_made(began: float, compilations: int) -> str:
    how = "Compiled by NVRTC" if _core.cache_stats()["compilations"] > compilations else "Fetched from the cache"
    return f"{how} in {(time.perf_counter() - began) * 1e3:.0f} ms:"


def _check(wrong: np.ndarray, what: str, reference: str) -> None:
    if wrong.any():
        first = [int(at) for at in np.unravel_index(wrong.argmax(), wrong.shape)]
        raise cb.Error(f"demo: {what} differs from {reference} in {wrong.sum()} places, first at {first}")


def _time(out: Console, case: Case) -> None:
    rows = runner.run_case(case, Options(), {})
    out.print(results_table(rows))
    if rows[0].error:
        raise cb.Error(f"demo: {case.name} could not be timed: {rows[0].error}")
