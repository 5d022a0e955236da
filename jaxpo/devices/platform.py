"""What depends on the machine: the compute dtype that is fast on it, its memory and speed, and its caches."""

import ctypes
import functools
import hashlib
import os
import sys
import time
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

_BFLOAT16_FEATURES = frozenset({"avx512_bf16", "amx_bf16", "bf16"})

# What a CPU is taken to have. Larger micro-batches gain nothing there, and the same figure everywhere rounds the same.
CPU_MEMORY = 4 * 2**30


class Chip(NamedTuple):
    """The maker's figures for one device: GiB of memory, and dense bfloat16 TFLOP/s."""

    kind: str  # part of JAX's `device_kind`
    gib: int
    teraflops: float


# The first whose kind matches counts.
CHIPS = {
    "v4": Chip("TPU v4", 32, 275),
    "v5e": Chip("TPU v5 lite", 16, 197),
    "v5p": Chip("TPU v5", 95, 459),
    "v6e": Chip("TPU v6 lite", 32, 918),
    "a100-40": Chip("A100-SXM4-40GB", 40, 312),
    "a100": Chip("A100", 80, 312),
    "h100-pcie": Chip("H100 PCIe", 80, 756),
    "h100": Chip("H100", 80, 989),
    "h200": Chip("H200", 140, 989),
    "rtx4090": Chip("RTX 4090", 24, 165),
}
GPU_SHARE = 0.75  # of a GPU's memory, which JAX takes by default


@functools.cache
def _cpu_features() -> frozenset[str]:
    try:
        lines = Path("/proc/cpuinfo").read_text().splitlines()
    except OSError:
        return frozenset()
    listed = next((line for line in lines if line.startswith(("flags", "Features"))), "")
    return frozenset(listed.partition(":")[2].split())


def fast_dtype() -> str:
    """bfloat16, except on a CPU without instructions for it, where emulating it is slower than float32."""
    emulated = jax.default_backend() == "cpu" and not _cpu_features() & _BFLOAT16_FEATURES
    return "float32" if emulated else "bfloat16"


def _chip(device: Any) -> Chip | None:
    return next((chip for chip in CHIPS.values() if chip.kind in device.device_kind), None)


def device_memory(device: Any) -> int:
    """In whole GiB, so that every host plans alike."""
    if device.platform == "tpu" and (chip := _chip(device)):
        return chip.gib * 2**30
    limit = (device.memory_stats() or {}).get("bytes_limit") if device.platform != "cpu" else None
    return max(limit // 2**30, 1) * 2**30 if limit else CPU_MEMORY


@functools.cache
def peak_flops(dtype: str) -> float:
    """Of one device, in a second: the maker's figure, or else the best of a few large matrix products."""
    device = jax.local_devices()[0]
    if dtype == "bfloat16" and (chip := _chip(device)):
        return chip.teraflops * 1e12
    side = 1024 if device.platform == "cpu" else 8192
    square, seconds = jnp.ones((side, side), dtype), []
    for _ in range(5):
        started = time.perf_counter()
        jnp.matmul(square, square, precision="highest", preferred_element_type=jnp.float32).block_until_ready()
        seconds.append(time.perf_counter() - started)
    sharing = jax.local_device_count() if device.platform == "cpu" else 1  # simulated devices share the cores
    return 2 * side**3 / min(seconds) / sharing


def release_freed_memory() -> None:
    """glibc keeps what the compiler has freed, which on a CPU would add to the peak of the step that follows."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


def machine_id() -> str:
    """The same for CPUs that run the same code."""
    return hashlib.sha256(" ".join(sorted(_cpu_features())).encode()).hexdigest()[:12]


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "jaxpo"


def default_reference_cache() -> Path:
    return cache_folder()
