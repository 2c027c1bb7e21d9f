"""The cpu backend writes all of its outputs and nothing around them, whatever the mask holds."""

import numpy as np
import pytest

import cubind as cb
from cubind._adapters import frameworks
from cubind._adapters.adapter import Adapter
from tests.ops.attention.cases import assert_accurate, random_case

GUARD_BYTES = 1 << 16


class GuardedAdapter(Adapter):
    """Runs forward and backward on buffers that lie amid bytes of 0xFF, which read as NaN. Outputs start so too."""

    def __init__(self, cotangents):
        self.cotangents = cotangents

    def call(self, invocation, inputs):
        specs = self.specs_of(inputs)
        arenas, arrays = [], []
        for spec in (*specs, *invocation.output_specs(specs)):
            arenas.append(np.full(spec.size * spec.dtype.itemsize + 2 * GUARD_BYTES, 0xFF, np.uint8))
            arrays.append(arenas[-1][GUARD_BYTES:-GUARD_BYTES].view(spec.dtype).reshape(spec.shape))
        for array, given in zip(arrays, inputs, strict=False):
            array[...] = given
        invocation.cpu_call(specs).run_on_cpu([(array.ctypes.data, array.shape, array.dtype.name) for array in arrays])
        assert all((arena[:GUARD_BYTES] & arena[-GUARD_BYTES:] == 0xFF).all() for arena in arenas)
        assert all(array.tobytes() == given.tobytes() for array, given in zip(arrays, inputs, strict=False))
        return arrays[len(inputs) :]

    def with_gradient(self, function, forward, backward, *_):
        def both(*operands):
            outputs, residuals = forward(*operands)
            self.gradients = backward(residuals, self.cotangents)
            return outputs

        return both


@pytest.mark.parametrize("seed", range(64, 72))
def test_guards_stay_intact(monkeypatch, seed):
    case = random_case(seed, wild=True, d_lse=True, dim=24)
    adapter = GuardedAdapter((case.d_out, case.d_lse))
    monkeypatch.setattr(frameworks, "adapter_for", lambda *_: adapter)
    results = cb.attention(case.q, case.k, case.v, case.mask, return_lse=True, **case.options)
    named = zip(("out", "lse", "dq", "dk", "dv", "d_sinks"), (*results, *adapter.gradients), strict=False)
    assert_accurate(case, {name: result for name, result in named if result is not None})
