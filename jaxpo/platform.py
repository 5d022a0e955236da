"""What depends on the machine: the compute dtype that is fast on it, and its caches."""

import functools
import hashlib
import os
from pathlib import Path

import jax

_BFLOAT16_FEATURES = frozenset({"avx512_bf16", "amx_bf16", "bf16"})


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


def machine_id() -> str:
    """The same for CPUs that run the same code."""
    return hashlib.sha256(" ".join(sorted(_cpu_features())).encode()).hexdigest()[:12]


def _cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "jaxpo"


def default_reference_cache() -> Path:
    return _cache_folder()


def enable_compile_cache() -> None:
    """Keep compiled programs between processes, unless the user has configured JAX's cache themselves."""
    if jax.config.values["jax_compilation_cache_dir"] is not None:
        return
    # Machines that share a home folder must not load each other's CPU code.
    jax.config.update("jax_compilation_cache_dir", str(_cache_folder() / f"xla-{machine_id()}"))
    if "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS" not in os.environ:
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
