"""Answers the questions that PyTorch programs ask about the card, and makes streams and events do nothing.

All steps go to one stream in the order of their launches, which is an order that any use of streams allows.
"""

from __future__ import annotations

import contextlib
from typing import Any, Self

import torch

from cubind._recording.child import tape
from cubind._recording.request import Card

DEVICE = torch.device("cuda", 0)
_MEMORY_BYTES = 80 << 30
_MOST_GPCS = 8


class Properties:
    """As `torch.cuda.get_device_properties` gives them. Those that only steer a heuristic are an H100's."""

    warp_size = 32
    total_memory = _MEMORY_BYTES
    L2_cache_size = 50 << 20
    regs_per_multiprocessor = 65536
    max_threads_per_block = 1024
    shared_memory_per_block = 48 << 10
    is_integrated = is_multi_gpu_board = 0
    told_sm_count = 0

    def __init__(self, card: Card) -> None:
        self.card = card
        self.major, self.minor = card.capability
        self.name = self.gcnArchName = {9: "NVIDIA H100", 10: "NVIDIA B200"}.get(self.major, f"NVIDIA {card.arch}")
        self.shared_memory_per_block_optin = card.smem_bytes
        self.shared_memory_per_multiprocessor = card.smem_bytes + 1024
        self.max_threads_per_multi_processor = 2048 if card.smem_bytes > 100 << 10 else 1536

    @property
    def multi_processor_count(self) -> int:
        Properties.told_sm_count = self.card.sm_count
        return self.card.sm_count

    def max_active_clusters(self, size: int) -> int:
        """The fewest that a card with these SMs holds. They come in pairs, and each GPC may have some left over."""
        left_over = 0 if size <= 2 else _MOST_GPCS * (size - 2 + size % 2)
        return max((self.multi_processor_count - left_over) // size, 1)


class _Idle(contextlib.ContextDecorator):
    """A stream, an event, or a scope that selects one."""

    cuda_stream = stream_id = device_index = idx = 0
    device = DEVICE

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: Any) -> None:
        pass

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Idle)

    def __hash__(self) -> int:
        return 0

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, 0

    def elapsed_time(self, end: Any) -> float:
        tape.refuse("it times kernels, and none runs while it is recorded; tell it which config to use")

    record = wait = wait_event = wait_stream = synchronize = __init__

    def query(self) -> bool:
        return True

    def record_event(self, event: Any = None) -> _Idle:
        return _Idle()


def install(properties: Properties) -> None:
    def giving(value: Any) -> Any:
        return lambda *args, **kwargs: value

    answers = {
        **dict.fromkeys(("is_available", "is_initialized"), True),
        **dict.fromkeys(("current_device", "_exchange_device", "_maybe_exchange_device"), 0),
        **dict.fromkeys(("memory_allocated", "memory_reserved"), 0),
        **dict.fromkeys(("_lazy_init", "init", "set_device", "set_stream", "synchronize", "empty_cache")),
        **dict.fromkeys(("current_stream", "default_stream", "stream"), _Idle()),
        "device_count": 1,
        "is_current_stream_capturing": False,
        "is_bf16_supported": properties.major >= 8,
        "get_device_properties": properties,
        "get_device_capability": properties.card.capability,
        "get_device_name": properties.name,
        "mem_get_info": (_MEMORY_BYTES, _MEMORY_BYTES),
        "get_rng_state": torch.zeros(16, dtype=torch.uint8),  # Inductor puts it back. Drawing numbers is refused.
        "set_rng_state": None,
    }
    for name, answer in answers.items():
        setattr(torch.cuda, name, giving(answer))
    for name in ("Stream", "ExternalStream", "Event", "device", "device_of", "_DeviceGuard"):
        setattr(torch.cuda, name, type(name, (_Idle,), {}))
    for name in ("range_push", "range_pop", "mark"):
        setattr(torch.cuda.nvtx, name, giving(0))
    for name in ("_cuda_getCurrentRawStream", "_cuda_getDevice"):
        setattr(torch._C, name, giving(0))
    torch._C._ensureCUDADeviceGuardSet()  # With no card, it makes selecting one do nothing.
    for name, answer in {"device": DEVICE, "is_cuda": True, "is_cpu": False}.items():
        setattr(torch.Tensor, name, _on_device(name, answer))
    torch.Tensor.get_device = lambda self: -1 if self.device.index is None else self.device.index  # type: ignore[method-assign]


def _on_device(name: str, answer: Any) -> property:
    real = getattr(torch._C.TensorBase, name).__get__
    return property(lambda tensor: answer if tape.allocation_of(tensor) else real(tensor))
