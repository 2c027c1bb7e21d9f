"""DeepSeek's sparse attention in nvidia-cudnn-frontend, recorded. Its arrays have no batch, and no axis of KV heads."""

import importlib
from typing import Any
from unittest import mock

import cubind as cb

_PACKAGE = "cudnn.deepseek_sparse_attention.sparse_attention"


def _forward(q: Any, kv: Any, indices: Any, lengths: Any) -> Any:
    """A recording has no allocator to tell about its stream, and no driver to ask about it."""
    import torch

    wrapper = importlib.import_module(f"{_PACKAGE}_forward").sparse_attention_forward_wrapper
    device = mock.patch("cuda.bindings.driver.cuStreamGetDevice", return_value=(0, q.device.index))
    with device, mock.patch.object(torch.Tensor, "record_stream"):
        results = wrapper(q, kv, indices, topk_length=lengths)
    return results["out"], results["lse"]


def _backward(q: Any, kv: Any, out: Any, d_out: Any, lse: Any, sinks: Any, indices: Any, lengths: Any) -> Any:
    """Its memsets are native calls, which cannot be recorded. So it gets its scratch zeroed, and d_sink is dropped."""
    import torch

    def zeros(_: Any, size: int, dtype: Any) -> Any:
        return torch.zeros(size, dtype=dtype, device=q.device)

    wrapper = importlib.import_module(f"{_PACKAGE}_backward").sparse_attention_backward_wrapper
    launcher = f"{_PACKAGE}_backward._interface_sm90"
    with (
        mock.patch(f"{launcher}.memset_zero_async"),
        mock.patch(f"{launcher}.WorkspaceCarver.take", zeros),
        mock.patch.object(torch.Tensor, "record_stream"),
    ):
        results = wrapper(q, kv, out, d_out, lse, sinks, indices, topk_length=lengths)
    return results["dq"], results["dkv"]


forward = cb.from_torch(f"{__name__}:_forward")
backward = cb.from_torch(f"{__name__}:_backward")
