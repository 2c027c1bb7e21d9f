"""What cannot be recorded is refused by name. It is never left out."""

import contextlib
import ctypes
import inspect
import os
import random
import subprocess
import sysconfig

import numpy as np
import pytest
import torch

import cubind as cb
from tests.recording import functions
from tests.recording.functions import scale

pytestmark = pytest.mark.usefixtures("for_hopper")
X = cb.Spec((16, 32), "float32")


def swallowing(x):
    y = scale(x)
    with contextlib.suppress(BaseException):
        y.item()
    return y


def through_ctypes(x):
    y = scale(x)
    ctypes.CDLL(None).strnlen(ctypes.c_void_p(y.data_ptr()), 0)
    return y


def through_the_driver(x):
    from cuda.bindings import driver

    y = scale(x)
    driver.cuLaunchKernel(0, 1, 1, 1, 1, 1, 1, 0, 0, 0, 0)
    return y


def under_autocast(x):
    with torch.autocast("cuda", torch.float16):
        return x.softmax(-1)


CALLS = []


def counting(x):
    CALLS.append(None)
    return scale(x, factor=float(len(CALLS)))


def timing(x):
    return torch.cuda.Event(enable_timing=True).elapsed_time(torch.cuda.Event())


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: scale(x, factor=x[0, 0].item()), r"test_refusals.py:\d+, it reads a tensor's values.*item"),
        (lambda x: scale(x) if x[0, 0] else x, "reads a tensor's values"),
        (lambda x: x.cpu(), r"values on the host \(cpu\)"),
        (lambda x: x.to("cpu"), r"values on the host \(to\)"),
        (lambda x: torch.empty(16, 32).copy_(x), r"values on the host \(aten.copy_"),
        (swallowing, "reads a tensor's values"),
        (lambda x: x.nonzero(), "aten.nonzero.*depends on the data"),
        (lambda x: torch.rand_like(x), "random numbers"),
        (lambda x: x @ x.t(), r"test_refusals.py:\d+, it calls aten.mm"),
        (lambda x: torch.ops.quantized.add(x, x, 1.0, 0), "quantized.add.*native code"),
        (through_ctypes, "it calls strnlen, which is native code"),
        (through_the_driver, "cuLaunchKernel, which is native code"),
        (lambda x: np.from_dlpack(torch.from_dlpack(torch.to_dlpack(x))).sum(), r"\.py:\d+, native code crashed"),
        (lambda x: functions.scale_into(x, torch.empty(512), 2.0), "scale_kernel gets a tensor that is not on the GPU"),
        (lambda x: scale(x, factor=x.data_ptr()), "address as a number"),
        (lambda x: functions.scale_kernel[(1,)](x, x, 1, 1.0, BLOCK=x.data_ptr()), "address as a number"),
        (lambda x: torch.full((1,), x.data_ptr(), device="cuda"), "aten.full.*address as a number"),
        (lambda x: torch.tensor([x.data_ptr()], device="cuda"), "copies tensors' addresses"),
        (lambda x: torch.zeros(1 << 20).cuda(), "4194304 bytes from the host"),
        (lambda x: torch.empty_like(x), "no recorded step writes its result 0"),
        (functions.with_kept_state, "scale_kernel uses a tensor that is kept between calls"),
        (functions.with_replaced_state, "kept between calls and changes"),
        (lambda x: scale(x, factor=torch.rand(()).item()), "random numbers"),
        (lambda x: scale(x, factor=random.random()), r"random numbers \(random.random"),
        (lambda x: scale(x, factor=np.random.randint(9)), r"random numbers \(numpy.random.randint"),
        (functions.with_growing_state, "kept between calls and changes"),
        (lambda x: x.view(torch.complex64).conj(), "aten._conj"),
        (counting, "changes a variable that its launches depend on"),
        (lambda x: scale(x, factor=scale(x).data_ptr() - x.data_ptr()), "subtracts two tensors' addresses"),
        (under_autocast, "under autocast"),
        (timing, "it times kernels"),
        (lambda x: os._exit(3), "ended with status 3"),
    ],
)
def test_unsupported(function, message):
    with pytest.raises(cb.Unsupported, match=message):
        cb.from_torch(function).plan(X)


def test_a_count_that_no_launch_reads_and_an_offset_within_a_tensor_are_recorded():
    def logging(x):
        CALLS.append(None)
        return scale(x, factor=float(x[1].data_ptr() - x.data_ptr()))

    assert "128" in str(cb.from_torch(logging).plan(X))


def test_an_extension_that_gets_a_tensor(tmp_path, monkeypatch):
    (tmp_path / "launcher.c").write_text("""
    #include <Python.h>
    static PyObject* launch(PyObject* self, PyObject* args) { Py_RETURN_NONE; }
    static PyMethodDef methods[] = {{"launch", launch, METH_VARARGS, "launch(out)\\n--\\n\\n"}, {NULL}};
    static PyModuleDef module = {PyModuleDef_HEAD_INIT, "launcher", NULL, -1, methods};
    PyObject* PyInit_launcher(void) { return PyModule_Create(&module); }""")
    command = ["cc", "-shared", "-fPIC", f"-I{sysconfig.get_path('include')}", "launcher.c", "-o", "launcher.so"]
    subprocess.run(command, cwd=tmp_path, check=True)

    def function(x, *, folder):
        __import__("sys").path.append(folder)
        import launcher

        assert str(inspect.signature(launcher.launch)) == "(out)"
        assert type("Holder", (), {"launch": launcher.launch})().launch.__name__ == "launch"
        launcher.launch(3)
        launcher.launch({"out": (y := scale(x))})
        return y

    with pytest.raises(cb.Unsupported, match=r"it calls launcher\.launch, which is native code"):
        cb.from_torch(function).plan(X, folder=str(tmp_path))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (functions.double_in_place, "scale_kernel may write to the input x; list that in from_torch's mutates"),
        (lambda x: x[3].zero_(), "may write to the input x"),
        (lambda x: functions.copy_tile(scale(x), x), "copy_tile_kernel may write to the input x"),
        (lambda x: (scale(x), 3), "it returns 3; return tensors"),
        (lambda x: x.view(7), "raised RuntimeError: shape"),
        (lambda: None, "raised TypeError"),
    ],
)
def test_invalid(function, message):
    with pytest.raises(cb.InvalidArgument, match=message):
        cb.from_torch(function).plan(X)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: cb.from_torch(3), "function is 3"),
        (lambda: cb.from_torch("os; x:y"), '"module:function"'),
        (lambda: cb.from_torch(scale, mutates=["y"]), r"names among \('x',\)"),
        (lambda: cb.from_torch(scale, mutates=[-1]), "positions from 0"),
        (lambda: cb.from_torch(scale, mutates=[1]).plan(X), "mutates has 1"),
        (lambda: cb.from_torch(scale, sm_count=0), "sm_count is 0"),
        (lambda: cb.from_torch(scale, reference=3), "reference is 3; pass a function"),
        (lambda: cb.from_torch(scale).plan(X, 2.0), "attributes by keyword"),
        (lambda: cb.from_torch(scale).plan(X, factor=np.ones(2)), "static attribute"),
        (lambda: cb.from_torch(lambda x, stream=(y for y in ()): x).plan(X), "cannot be sent"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(cb.InvalidArgument, match=message):
        call()
