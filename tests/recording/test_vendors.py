"""The public functions of five packages, with their gradients, on the card. `make save-for-gpu` records the DSL's."""

import functools
import gc
import importlib.util
import re

import jax
import numpy as np
import pytest
import torch

import cubind as cb
from cubind._adapters import frameworks
from tests import ROOT
from tests.recording import programs
from tests.recording.vendors import CASES, DSL, READ_DEVICE_DATA, TRITON, Draw
from tests.support.saved import FOLDER, needs_dsl_or_saved


@pytest.fixture
def case(request, monkeypatch):
    case = (CASES | READ_DEVICE_DATA)[request.param]
    if request.param in DSL:
        programs.use_saved_recordings(monkeypatch, request.param)
    elif importlib.util.find_spec(package := re.match(r"\w+", case.path)[0]) is None:
        pytest.skip(f"needs {package}")
    else:
        programs.skip_autotuning(monkeypatch)
    return case


def to_torch(arrays):
    return [x if x is None else frameworks.load("torch").from_host(np.asarray(x), torch.device("cuda")) for x in arrays]


def assert_matches(results, expected, case):
    """The function itself runs the same kernels, but sums in another order. The plain one computes in float32."""
    tolerance = 2**-6 if case.plain else 2**-7
    for at, (got, want) in enumerate(zip(results, expected, strict=True)):
        got, want = np.asarray(got, np.float32), want.detach().float().cpu().numpy()
        assert got.shape == want.shape and np.isfinite(want).all(), at
        assert np.linalg.norm(got - want) <= tolerance * np.linalg.norm(want), at
        assert np.abs(got - want).max() <= 4 * tolerance * np.abs(want).max(), at


def test_the_manual_lists_them():
    page = (ROOT / "docs/guides/from-torch.md").read_text()
    assert [name for name in CASES | READ_DEVICE_DATA if f"`{name.rpartition('.')[2]}`" not in page] == []


@pytest.mark.long
@pytest.mark.saves
@needs_dsl_or_saved
@pytest.mark.parametrize("case", DSL if FOLDER else ["quack.gemm", "quack.cross_entropy"], indirect=True)
def test_lowers(case, for_hopper):
    texts = programs.lower_case(case, case.inputs(Draw(0)))
    assert [text.count("custom_call @cubind_plan_v1") for text in texts] == [1, 2][: 1 + case.has_gradient]


@pytest.mark.parametrize("case", READ_DEVICE_DATA, indirect=True)
def test_those_that_read_device_data_are_refused(case, for_hopper):
    with pytest.raises(cb.Unsupported, match="reads a tensor's values on the host"):
        programs.lower_case(case, case.inputs(Draw(0)))


@pytest.mark.gpu
@pytest.mark.parametrize("case", [*(pytest.param(x, marks=needs_dsl_or_saved) for x in DSL), *TRITON], indirect=True)
def test_right_under_jit_and_in_a_graph(case, tmp_path):
    inputs = case.inputs(Draw(0))
    alone = jax.jit(functools.partial(programs.results_of, case))
    cotangents = [Draw(9).normal(*y.shape, dtype="float32") for y in jax.eval_shape(alone, *inputs)]
    compiled = alone.lower(*inputs).compile({"xla_dump_to": str(tmp_path)})
    thunks = "".join(path.read_text() for path in tmp_path.glob("*thunk_sequence*.txt"))
    assert re.search("CommandBuffer|command_buffer", thunks), thunks
    both, kept = jax.jit(functools.partial(programs.with_gradients, case)), []
    for seed in range(3):
        inputs = case.inputs(Draw(seed))
        kept.append(arrays := jax.device_put(inputs))  # Holding them moves the next ones, and so the graph's pointers.
        assert_matches(compiled(*arrays), programs.in_pytorch(case, to_torch(inputs)), case)
        if case.has_gradient:
            expected = programs.in_pytorch(case, to_torch(inputs), to_torch(cotangents))
            assert_matches(both(arrays, cotangents), expected, case)
        for array, given in zip(jax.tree.leaves(arrays), jax.tree.leaves(inputs), strict=True):
            np.testing.assert_array_equal(array, given)
        gc.collect()


@pytest.mark.gpu
@needs_dsl_or_saved
@pytest.mark.parametrize("case", ["flash_attn_func"], indirect=True)
def test_a_saved_plan_runs_with_no_framework(case, tmp_path):
    inputs = case.inputs(Draw(0))
    case.op.plan(*inputs, **case.attributes).save(tmp_path / "attention.plan")
    out = cb.Plan.load(tmp_path / "attention.plan").run(*map(cb.DeviceArray.from_numpy, inputs))
    assert_matches([out.numpy()], programs.in_pytorch(case, to_torch(inputs)), case)
