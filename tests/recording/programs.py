"""A case as a JAX function, and the same in PyTorch."""

import functools
import math

import jax

from cubind._base.arrays import is_differentiable
from cubind._recording import cache
from cubind._recording.footprint import Footprint
from tests.support.lowering import lower
from tests.support.saved import saved


def use_saved_recordings(monkeypatch, label):
    """For a GPU machine without CuTe DSL's compiler. `label` must tell apart the attributes of one function."""
    record = cache.recorded

    def recorded(request):
        key = label, request.name, request.specs, request.with_gradient
        return saved(key, lambda: record(request)[0]), Footprint()

    monkeypatch.setattr(cache, "recorded", recorded)


def skip_autotuning(monkeypatch):
    """Triton's autotuners take the first config that runs, as an untuned recording does. Trying all takes minutes."""
    from triton.runtime.autotuner import Autotuner

    real = Autotuner._bench

    def bench(tuner, *args, config, **keywords):
        if getattr(tuner, "has_run_for", None) is tuner.nargs:
            return [math.inf] * 3
        tuner.do_bench = lambda run, quantiles: run() or [0.0] * 3
        if (times := real(tuner, *args, config=config, **keywords))[0] == 0:
            tuner.has_run_for = tuner.nargs
        return times

    monkeypatch.setattr(Autotuner, "_bench", bench)
    monkeypatch.setattr(Autotuner, "check_disk_cache", lambda tuner, key, configs, benchmark: benchmark())


def primals_in(inputs):
    return [at for at, x in enumerate(inputs) if x is not None and is_differentiable(x)]


def results_of(case, *inputs):
    return jax.tree.leaves(case.recorded(*inputs))


def with_gradients(case, inputs, cotangents):
    """The results, and then the gradients."""
    primals = primals_in(inputs)

    def of_primals(*values):
        changed = dict(zip(primals, values, strict=True))
        return results_of(case, *(changed.get(at, x) for at, x in enumerate(inputs)))

    results, pull_back = jax.vjp(of_primals, *(inputs[at] for at in primals))
    return [*results, *pull_back([dy.astype(y.dtype) for y, dy in zip(results, cotangents, strict=True)])]


def in_pytorch(case, tensors, cotangents=None):
    """As `results_of`, or with cotangents as `with_gradients`."""
    import torch

    primals = [] if cotangents is None else [tensors[at].requires_grad_() for at in primals_in(tensors)]
    results = jax.tree.leaves(case.in_pytorch(*tensors))
    if cotangents is None:
        return results
    cotangents = [dy.to(y.dtype) for y, dy in zip(results, cotangents, strict=True)]
    kept = [y.detach() for y in results]
    found = torch.autograd.grad(results, primals, cotangents, allow_unused=True, materialize_grads=True)
    return [*kept, *found]


def lower_case(case, inputs):
    """The text of the function alone, and with its gradients."""
    function = functools.partial(results_of, case)
    texts = [lower(function, *inputs)]
    if case.has_gradient:
        texts.append(lower(functools.partial(with_gradients, case), inputs, jax.eval_shape(function, *inputs)))
    return texts
