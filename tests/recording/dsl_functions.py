"""PyTorch functions on a CuTe DSL kernel, in each of the ways that packages call one."""

from typing import NamedTuple

import cutlass
import torch
from cuda.bindings import driver
from cutlass import cute
from cutlass.cute.runtime import from_dlpack, make_fake_stream, make_fake_tensor, make_ptr


class Terms(NamedTuple):
    factor: cutlass.Float32
    bias: cute.Tensor | None
    offset: cutlass.Int64


@cute.kernel
def affine_kernel(x: cute.Tensor, out: cute.Tensor, factor: cutlass.Float32, offset: cutlass.Int64):
    row, column = cute.arch.block_idx()[0], cute.arch.thread_idx()[0]
    out[row, column] = x[row, column] * factor + cutlass.Float32(offset)


class Affine:
    @cute.jit
    def __call__(self, x: cute.Tensor, out: cute.Tensor, terms: Terms, width: cutlass.Constexpr[int], stream):
        affine_kernel(x, out, terms.factor, terms.offset).launch(
            grid=(x.shape[0], 1, 1), block=(width, 1, 1), stream=stream
        )


@cute.jit
def from_pointers(x: cute.Pointer, out: cute.Tensor, stream: driver.CUstream):
    terms = Terms(cutlass.Float32(0.5), None, cutlass.Int64(3))
    Affine()(cute.make_tensor(x, cute.make_layout(out.shape, stride=(64, 1))), out, terms, 32, stream)


def compile_affine(options="--enable-tvm-ffi"):
    rows = cute.sym_int()
    x, out = (make_fake_tensor(cutlass.Float32, (rows, 32), (cute.sym_int64(divisibility=4), 1)) for _ in range(2))
    terms = Terms(cutlass.Float32(0), None, cutlass.Int64(0))
    return cute.compile(Affine(), x, out, terms, 32, make_fake_stream(use_tvm_ffi_env_stream=True), options=options)


def through_tvm_ffi(x, *, rows=None, is_in_place=False):
    """The right half of x, halved, plus 3."""
    out = x[:, :32] if is_in_place else torch.empty(rows or len(x), 32, device=x.device)
    compile_affine()(x[:, 32:], terms=Terms(0.5, None, 3), out=out)
    return out


def at_once(x):
    out = torch.empty(len(x), 32, device=x.device)
    pointer = make_ptr(cutlass.Float32, x[:, 32:].data_ptr(), cutlass.AddressSpace.gmem, assumed_align=16)
    from_pointers(
        pointer, from_dlpack(out).mark_layout_dynamic(), driver.CUstream(torch.cuda.current_stream().cuda_stream)
    )
    return out
