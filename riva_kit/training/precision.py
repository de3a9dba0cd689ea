"""Device discovery and mixed precision."""

from functools import cache

import torch


def list_devices() -> list[torch.device]:
    """Return every CUDA device, or the CPU if there is none."""
    return [torch.device("cuda", index) for index in range(torch.cuda.device_count())] or [torch.device("cpu")]


@cache
def has_native_bf16() -> bool:
    """Emulated bf16 is slower than fp32, so this is False if torch lacks `get_capabilities` or is limited to AVX2."""
    is_supported = hasattr(torch.cpu, "get_capabilities") and torch.cpu.get_capabilities().get("avx512_bf16", False)
    return is_supported and torch.ops.mkldnn._is_mkldnn_bf16_supported()


def uses_bf16(device: torch.device) -> bool:
    return device.type == "cpu" and has_native_bf16()


def enable_autocast(device: torch.device) -> torch.autocast:
    """Return a context that computes in fp16 on a GPU (a T4 has no bf16), and in bf16 on a CPU that supports it."""
    if device.type == "cuda":
        return torch.autocast("cuda", torch.float16)
    return torch.autocast("cpu", torch.bfloat16, enabled=uses_bf16(device))


def disable_autocast(device: torch.device) -> torch.autocast:
    """Return a context that restores fp32 inside `enable_autocast`, for a network's output layers."""
    return torch.autocast(device.type, enabled=False)
