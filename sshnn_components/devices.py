"""Device selection, mixed precision and CPU tuning."""

import ctypes
import os
import platform
from contextlib import AbstractContextManager, nullcontext

import torch

from sshnn_components.errors import InputError


def select_device(device: str | int | torch.device | None) -> torch.device:
    """Return `device` if it is usable. For None, return CUDA if it is available, and otherwise the CPU."""
    if device is None:
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        return torch.zeros(1, device=device).device
    except (RuntimeError, AssertionError, TypeError) as error:
        raise InputError(f"device {device!r} can't be used: {str(error).splitlines()[0]}") from None


def describe_device(device: torch.device) -> str:
    """Return the name of a GPU `device`, or the CPU's thread count, for reports."""
    if device.type == "cpu":
        return f"CPU threads: {torch.get_num_threads()}"
    return torch.cuda.get_device_name(device) if device.type == "cuda" else str(device)


def has_bfloat16(device: torch.device) -> bool:
    """Return whether `device` supports bfloat16 in hardware. Emulation is slower than float32."""
    if device.type == "cpu":
        return torch.cpu._is_avx512_bf16_supported()
    return device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)


def get_autocast_context(device: torch.device, bfloat16: bool) -> AbstractContextManager[object]:
    """Return an autocast context for `device` if `bfloat16` is set, and otherwise a null context."""
    return torch.autocast(device.type, torch.bfloat16) if bfloat16 else nullcontext()


def tune_cpu() -> None:
    """Change two process-wide defaults that waste time on small networks. Call it before the first convolution."""
    # oneDNN caches 1,024 compiled kernels. The supernet has more, and would recompile them all in each step.
    os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "16384")
    # glibc returns large tensors to the system when they are freed, so each batch causes page faults. It keeps them
    # only in the main arena's heap, so threads share that arena, and nothing is allocated by mmap.
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max, arena_max = -1, -4, -8
        for parameter, value in ((trim_threshold, 2**30), (mmap_max, 0), (arena_max, 1)):
            ctypes.CDLL(None).mallopt(parameter, value)
