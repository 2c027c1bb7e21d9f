"""Work is ordered with the caller's in a green context, and library ops find clusters that its SMs can hold."""

import ctypes
from pathlib import Path

import numpy as np
import pytest

import cubind as cb
from cubind import _core
from tests.ops.paged_attention.cases import random_case
from tests.runtime.stream_capture import Capture, check
from tests.support.stand_in_driver import take_work

STORED = Path(__file__).parents[1] / "promises" / "golden" / "alternatives_v2.bin"
"""The Plan of `decoding_case` for sm_90a, as the first version that had alternatives wrote it."""


def decoding_case():
    """Its default cluster on Hopper has 16 blocks."""
    return random_case([8192], heads=(8, 1), page_size=64, max_pages=128)


def norm_plan(**keywords):
    return cb.mxfp8.quantize_norm.plan(cb.Spec((64, 8192), "bfloat16"), cb.Spec((8192,), "float32"), **keywords)


def pretend_green_context(sm_count, largest_cluster):
    """Its address is also that of its stream."""
    make = ctypes.CDLL("libcuda.so.1").stand_in_make_green_context
    make.restype = ctypes.c_void_p
    return make(0, sm_count, largest_cluster)


def clusters_launched(plan, stream=None):
    inputs = [cb.DeviceArray(spec) for spec in plan.inputs.values()]
    take_work()
    plan.run(*inputs, stream=stream)
    launches = [work for work in take_work() if work["kind"] == "launch"]
    assert not any(launch["cooperative"] for launch in launches)
    return [launch["cluster"][0] for launch in launches]


@pytest.mark.stand_in
@pytest.mark.parametrize("card", [16, 8])
def test_the_clusters_that_reach_the_driver(card, monkeypatch):
    monkeypatch.setenv("STAND_IN_LARGEST_CLUSTER", str(card))
    for plan, whole in [(decoding_case().plan(), 16), (cb.Plan.load(STORED), 16), (norm_plan(), 8)]:
        assert clusters_launched(plan) == [min(card, whole)]
        for largest in (8, 2):
            assert clusters_launched(plan, pretend_green_context(8, largest)) == [largest]


@pytest.mark.stand_in
def test_eager_calls_and_arrays_follow_the_context():
    torch = pytest.importorskip("torch")
    from tests.adapters.torch.pretend_cuda import Pretence, accumulate

    driver, green = ctypes.CDLL("libcuda.so.1"), pretend_green_context(8, 8)
    Pretence().stream = 0
    plan = accumulate.plan(*[cb.Spec((8,), "float32")] * 2)
    assert driver.cuCtxPushCurrent_v2(ctypes.c_void_p(green)) == 0
    for _ in ("first", "repeat"):
        accumulate(torch.zeros(8), torch.zeros(8))
        assert [work["context"] for work in take_work()] == [green] * 3
    out = plan.run(*(cb.DeviceArray(spec) for spec in plan.inputs.values()), stream=0)
    assert {work["context"] for work in take_work()} == {green}
    out.__dlpack__(stream=1)
    assert out._busy_on, "the same stream needs no wait"
    assert driver.cuCtxPopCurrent_v2(ctypes.byref(ctypes.c_void_p())) == 0
    out.__dlpack__(stream=1)
    assert not out._busy_on, "the default stream of another context must wait"


@pytest.mark.gpu
@pytest.mark.own_process
def test_work_is_ordered_with_pytorchs():
    import torch

    def direct(x):
        return torch.from_dlpack(plan.run(x)[1])

    x = torch.ones(256, 256, device="cuda", dtype=torch.bfloat16)
    plan = cb.mxfp8.quantize.plan(x)
    expected = cb.mxfp8.quantize(2 * x).scales.view(torch.uint8).cpu()
    green = torch.cuda.green_contexts.GreenContext.create(32, 0)
    green.set_context()
    for cast in [lambda x: cb.mxfp8.quantize(x).scales] * 3 + [direct] * 2:
        x.fill_(1)
        torch.cuda.synchronize()
        torch.cuda._sleep(100_000_000)
        x.fill_(2)
        assert torch.equal(cast(x).view(torch.uint8).cpu(), expected)
    green.pop_context()


@pytest.mark.gpu
@pytest.mark.own_process
def test_library_ops_run_on_8_to_64_sms():
    import torch

    def tensor(x):
        is_bf16 = x.dtype.name == "bfloat16"
        return (torch.from_numpy(x.view(np.int16)).view(torch.bfloat16) if is_bf16 else torch.from_numpy(x)).cuda()

    case = decoding_case()
    arrays = [tensor(x) for x in case.arrays()]
    torch.manual_seed(0)
    x, b = (torch.randn(rows, 8192, device="cuda", dtype=torch.bfloat16) for rows in (1024, 2048))
    q = torch.randn(1, 2048, 8, 128, device="cuda", dtype=torch.bfloat16)
    gamma, quantized = torch.ones(8192, device="cuda"), cb.mxfp8.quantize(b)

    def results():
        out, lse = cb.paged_attention(*arrays, return_lse=True)
        norms = [cb.mxfp8.quantize_norm(x, gamma, return_stats=True, config=each) for each in (None, {"cluster": 16})]
        products = [cb.mxfp8.matmul(cb.mxfp8.quantize(x[:rows]), quantized) for rows in (32, 1024)]
        found = [out, lse, *(rstd for _, rstd in norms), *products, cb.attention(q, q, q, causal=True)]
        return [each.float().cpu() for each in found]

    expected = results()
    torch.cuda.synchronize()
    contexts = {count: torch.cuda.green_contexts.GreenContext.create(count, 0) for count in (8, 16, 32, 64)}
    for count, green in contexts.items():
        with torch.cuda.stream(green.Stream()):
            on_its_stream = results()
        green.set_context()
        in_it = results()
        green.pop_context()
        for found in (on_its_stream, in_it):
            torch.testing.assert_close(
                found, expected, rtol=0.01, atol=1e-3, msg=lambda text, n=count: f"{n} SMs: {text}"
            )


@pytest.mark.gpu
def test_a_whole_h100_keeps_clusters_of_16():
    if not any(name in _core.PlanSettings.from_environment().target().name for name in ("H100", "H200")):
        pytest.skip("another card may refuse them")
    case, plan = decoding_case(), cb.Plan.load(STORED)
    inputs = [cb.DeviceArray.from_numpy(x) for x in case.arrays()]
    outputs = [cb.DeviceArray(spec) for spec in plan.outputs.values()]
    capture = Capture()
    driver = capture.driver
    try:
        check(driver.cuStreamBeginCapture_v2(capture.stream, 1))  # Only this thread's calls can break it.
        plan.run(*inputs, out=outputs, stream=capture.stream.value)
        check(driver.cuStreamEndCapture(capture.stream, ctypes.byref(capture.graph)))
        node, count, parameters = ctypes.c_void_p(), ctypes.c_size_t(1), np.zeros(32, np.uint32)
        check(driver.cuGraphGetNodes(capture.graph, ctypes.byref(node), ctypes.byref(count)))
        check(driver.cuGraphKernelNodeGetParams_v2(node, ctypes.c_void_p(parameters.ctypes.data)))
    finally:
        check(driver.cuCtxPopCurrent_v2(ctypes.byref(ctypes.c_void_p())))
    assert parameters[2] == 16  # The grid's width comes after the function.
    case.assert_accurate([x.numpy() for x in plan.run(*inputs)])
