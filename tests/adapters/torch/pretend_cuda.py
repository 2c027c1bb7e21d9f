"""For a process with the stand-in driver: makes PyTorch's CPU tensors look to the launcher as if they were on a GPU."""

import ctypes
import functools

import torch

import cubind as cb
from cubind._adapters.torch import eager
from cubind._base.spec import Spec

ViewOf = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.POINTER(ctypes.c_int32))
CurrentStream = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_int32, ctypes.c_int32, ctypes.POINTER(ctypes.c_size_t))


class ExchangeApi(ctypes.Structure):
    _fields_ = (("header", ctypes.c_size_t * 5), ("view_of", ViewOf), ("current_stream", CurrentStream))


class Pretence:
    """Every tensor is on `device`, whose current stream is `stream` plus the device's number."""

    def __init__(self, address=None):
        """With an `address`, every tensor seems to lie there."""
        self.device, self.stream, self.address = 0, 100, address
        python, name = ctypes.pythonapi, b"dlpack_exchange_api"
        python.PyCapsule_GetPointer.restype, python.PyCapsule_New.restype = ctypes.c_void_p, ctypes.py_object
        capsule = ctypes.py_object(torch.Tensor.__dlpack_c_exchange_api__)
        self.real = ExchangeApi.from_address(python.PyCapsule_GetPointer(capsule, name))
        self.api = ExchangeApi(self.real.header, ViewOf(self.view_of), CurrentStream(self.current_stream))
        eager.FRAMEWORK = eager.describe_framework(python.PyCapsule_New(ctypes.byref(self.api), None, None))
        eager._prepare = lambda invocation, _, layouts: self.prepare(invocation, self.device, layouts)
        eager._family = lambda invocation, _, *rest: self.family(invocation, self.device, *rest)

    def view_of(self, tensor, view):
        status = self.real.view_of(tensor, view)
        view[2], view[3] = 2, self.device
        if self.address is not None:
            view[0], view[1] = self.address, 0
        return status

    def current_stream(self, kind, device, stream):
        stream[0] = self.stream + device
        return 0

    @staticmethod
    @functools.cache
    def prepare(invocation, device, layouts):
        inputs = [Spec(*layout) for layout in layouts]
        return eager.prepare_for_gpu(invocation, torch.device("cpu", device), inputs, invocation.output_specs(inputs))

    @staticmethod
    @functools.cache
    def family(invocation, device, *rest):
        return eager.family_for(invocation, torch.device("cpu", device), *rest, None)


module = cb.Module("__global__ void run(const float4* x, float* scratch, float* out) {}")


@cb.op(outputs=lambda x, total: total, aliases={1: 0})
def accumulate(plan, x, total, out):
    scratch = plan.scratch(plan.sm_count * x.size, "float32")
    plan.fill(scratch, 0)
    plan.launch(module["run"], grid=plan.sm_count, block=32, args=(x, scratch, out))
