"""Small PyTorch functions on Triton kernels, as a user's own module has them."""

import random

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor


@triton.jit
def scale_kernel(x, out, n, factor, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, factor * tl.load(x + at, mask=at < n), mask=at < n)


def scale_into(x, out, factor):
    scale_kernel[(triton.cdiv(x.numel(), 128),)](x, out, x.numel(), factor, BLOCK=128)
    return out


def scale(x, *, factor=2.0):
    assert x.is_cuda and x.device.type == "cuda"
    return scale_into(x.contiguous(), torch.empty(x.shape, dtype=x.dtype, device=x.device), factor)


def double_in_place(x):
    return scale_into(x, x, 2.0)


class Square(torch.autograd.Function):
    """As Liger's do, its backward pass writes over the cotangent."""

    @staticmethod
    def forward(ctx, x):
        ctx.twice = scale(x)
        return scale_into(x * x, torch.empty_like(x), 1.0)

    @staticmethod
    def backward(ctx, dy):
        return scale_into(dy, dy, 1.0).mul_(ctx.twice)


@torch.library.custom_op("cubind_tests::triple", mutates_args=(), device_types="cuda")
def triple(x: torch.Tensor) -> torch.Tensor:
    return scale(x.reshape(-1), factor=3.0).view(x.shape)


triple.register_autograd(lambda ctx, dy: triple(dy))

tuned_kernel = triton.autotune([triton.Config({"BLOCK": block}) for block in (32, 256)], key=["n"])(scale_kernel)


def tuned(x):
    out = torch.empty_like(x)
    tuned_kernel[lambda meta: (triton.cdiv(x.numel(), meta["BLOCK"]),)](x, out, x.numel(), 2.0)
    return out


@triton.jit
def copy_tile_kernel(source, target):
    target.store([0, 0], source.load([0, 0]))


def copy_tile(source, target):
    copy_tile_kernel[(1,)](*(TensorDescriptor.from_tensor(x, [16, 32]) for x in (source, target)))
    return target


def spread_over_sms(x):
    sums = torch.zeros(torch.cuda.get_device_properties(x.device).multi_processor_count, device=x.device)
    return scale(sums)


_kept = {}


def with_kept_table(x):
    if "table" not in _kept:
        _kept["table"] = torch.tensor([1.0, 2.0, 3.0, 4.0], device=x.device)
    return scale(_kept["table"])


def with_kept_state(x):
    return scale(double_in_place(_kept.setdefault("state", torch.zeros_like(x))))


def with_replaced_state(x):
    _kept["last"] = scale(_kept.get("last", x))
    return scale(_kept["last"])


def many_ops(x, rows):
    """Views, fills, copies, constants, indexing, reductions and ops in place, between launches."""
    padded = torch.full((x.shape[0] + 2, x.shape[1]), 0.5, device=x.device)
    padded[1:-1] = x
    padded.mul_(torch.tensor([2.0], device=x.device))
    first, second = padded.t().chunk(2)
    gaps = torch.cat([first.abs().sqrt(), second.sigmoid()]) - torch.arange(6, device=x.device) * torch.arange(3).sum()
    return {"sums": gaps.sum(0), "picked": (padded[rows.long()].cumsum(-1), None), "largest": x.max(1).values}


def random_program(x, *, seed, launch=scale):
    """Views, ops, writes and launches in a random order, on square tensors that share memory."""
    rng, tensors, n = random.Random(seed), [x.clone(), x + 1], len(x)
    for _ in range(14):
        a, b, row = rng.choice(tensors), rng.choice(tensors), rng.randrange(n)
        match rng.randrange(8):
            case 0:
                tensors.append(a.t())
            case 1:
                tensors.append(a[row].expand(n, n))
            case 2:
                tensors.append(a - b)
            case 3:
                tensors.append(a.amax(0) + b.flip(0))
            case 4:
                tensors.append(launch(a))
            case 5:
                tensors.append(a.unbind(1)[row][None] * torch.ones_like(b))
            case 6 if 0 not in a.stride():
                a[row].add_(b[:, row].clone())
            case 7 if 0 not in a.stride():
                a[:, row:].zero_()
    return tuple(tensors[-5:])
