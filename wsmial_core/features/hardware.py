"""Selects the device, the precision and the thread count for the backbones."""

import ctypes
import logging
import platform
import warnings
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache

import torch

from wsmial_core.messages import msg

# The upper limit bounds memory: each thread can hold a decoded photo of several hundred megabytes.
READER_THREAD_COUNT = min(torch.get_num_threads(), 8)


@cache
def get_device() -> torch.device:
    """Return the CUDA device if it can run kernels, or else the CPU."""
    with warnings.catch_warnings(action="ignore"):
        if not torch.cuda.is_available():
            return torch.device("cpu")
        # `is_available` is also True for a GPU that is too old for the installed PyTorch build.
        try:
            ones = torch.ones(1, 1, 3, 3, device="cuda")
            torch.nn.functional.conv2d(ones, ones @ ones).item()
        except RuntimeError:
            logging.getLogger(__name__).warning(
                msg("This PyTorch cannot use the graphics card, so the processor does the work.")
            )
            return torch.device("cpu")
    return torch.device("cuda")


@cache
def get_fast_dtype() -> torch.dtype:
    """Return bfloat16 if the device supports it natively, or else float32.

    Emulated bfloat16 is slower than float32.
    """
    if get_device().type == "cuda":
        is_native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        capabilities = torch.cpu.get_capabilities()
        is_native = torch.backends.cpu.get_cpu_capability() == "AVX512" and bool(
            capabilities.get("avx512_bf16") or capabilities.get("amx_bf16")
        )
    return torch.bfloat16 if is_native else torch.float32


def has_fast_int8() -> bool:
    """Return whether the CPU has VNNI instructions. Otherwise int8 is no faster than float32."""
    capabilities = torch.cpu.get_capabilities()
    if capabilities.get("avx512_vnni"):
        return torch.backends.cpu.get_cpu_capability() == "AVX512"
    return bool(capabilities.get("avx_vnni"))


def create_autocast() -> torch.autocast:
    """Create a mixed-precision context, which is enabled only with native bfloat16."""
    is_enabled = get_fast_dtype() == torch.bfloat16
    return torch.autocast(get_device().type, torch.bfloat16, enabled=is_enabled)


def release_free_memory() -> None:
    """Return free heap pages to the operating system, if the allocator is glibc's.

    Cached photos fragment the heap, so it would otherwise grow with every round.
    """
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


@contextmanager
def create_reader_pool() -> Iterator[ThreadPoolExecutor]:
    """Create a thread pool whose workers each run PyTorch on one thread.

    Processing one photo per core is faster than splitting each matrix product between cores.
    """
    thread_count = torch.get_num_threads()
    pool = ThreadPoolExecutor(READER_THREAD_COUNT, initializer=torch.set_num_threads, initargs=(1,))
    try:
        yield pool
    finally:
        pool.shutdown(cancel_futures=True)
        torch.set_num_threads(thread_count)
