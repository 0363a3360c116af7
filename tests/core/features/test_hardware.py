"""Device selection and memory release."""

import os
import platform
import subprocess
import sys

import pytest
import torch

from wsmial_core.features import hardware

# Frees 190 MB between retained blocks, and prints the decrease of the resident set size in bytes.
RELEASE_SCRIPT = """
import psutil
from wsmial_core.features.hardware import release_free_memory
blocks = [b"x" * 50_000 + bytes([index % 256]) for index in range(4000)][::20]
initial_rss = psutil.Process().memory_info().rss
release_free_memory()
print(initial_rss - psutil.Process().memory_info().rss)
"""
ALLOCATOR_VARIABLE_PREFIXES = "MALLOC_", "GLIBC_TUNABLES", "LD_PRELOAD", "PYTHONMALLOC"


def test_get_device__falls_back_to_cpu_if_cuda_has_no_kernels(monkeypatch, caplog):
    def raise_missing_kernel(*_, **__):
        raise RuntimeError("CUDA error: no kernel image is available for execution on the device")

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch, "ones", raise_missing_kernel)
    assert hardware.get_device.__wrapped__().type == "cpu"
    (message,) = caplog.messages
    assert "graphics card" in message


@pytest.mark.parametrize(
    ("flags", "capability", "expected"),
    [
        ({}, "AVX2", False),
        ({}, "AVX512", False),
        ({"avx_vnni": True}, "AVX2", True),
        ({"avx512_vnni": True}, "AVX512", True),
        ({"avx512_vnni": True}, "AVX2", False),
    ],
)
def test_has_fast_int8__requires_usable_vnni(monkeypatch, flags, capability, expected):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: flags)
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: capability)
    assert hardware.has_fast_int8() is expected


@pytest.mark.slow
@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc's heap is trimmed")
def test_release_free_memory__returns_fragmented_heap_to_system():
    """The resident set size is process-wide, so the measurement needs an otherwise idle process.

    The decrease is zero if another test's thread trims the heap first, or if an environment
    variable selects another allocator or lowers glibc's mmap threshold.
    """
    environment = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(ALLOCATOR_VARIABLE_PREFIXES)
    }
    output = subprocess.check_output([sys.executable, "-c", RELEASE_SCRIPT], env=environment)
    assert int(output) > 100_000_000
