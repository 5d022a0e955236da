"""What jaxpo asks of XLA: its options on a GPU, results that repeat, and a bounded cache of compiled programs."""

import contextlib
import dataclasses
import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
from jax._src import xla_bridge

from jaxpo.devices import platform
from jaxpo.errors import require

GPU_OPTIONS: dict[str, bool | int] = {
    # cuBLAS chooses its kernels by rule. Timing candidates instead makes every new shape slow to compile, and lets two
    # processes choose kernels that round differently.
    "xla_gpu_enable_triton_gemm": False,
    "xla_gpu_autotune_level": 0,
    # It would join the matrices that share an input by copying them, again for every decoded token.
    "xla_gpu_dot_merger_threshold_mb": 0,
    # It would compute each product that the backward pass keeps twice: once to use, and once to store.
    "xla_gpu_enable_dynamic_slice_fusion": False,
}
DETERMINISTIC_FLAG = "--xla_gpu_deterministic_ops=true"
CACHE_BYTES = 4 * 2**30


def options_for(backend: str) -> dict[str, bool | int]:
    """All but those that the user has set in XLA_FLAGS."""
    if backend != "gpu":
        return {}
    return {name: value for name, value in GPU_OPTIONS.items() if name not in os.environ.get("XLA_FLAGS", "")}


class Program:
    """`jax.jit` with those options. They are chosen at the first use, because asking for the backend starts it."""

    def __init__(self, function: Callable[..., Any], **settings: Any) -> None:
        self._function, self._settings = function, settings

    @functools.cached_property
    def jitted(self) -> Any:
        return jax.jit(self._function, compiler_options=options_for(jax.default_backend()) or None, **self._settings)

    def __call__(self, *arguments: Any) -> Any:
        return self.jitted(*arguments)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Determinism:
    """Whether a run must repeat bit for bit.

    Attributes:
        deterministic: On a GPU, use only kernels whose sums have a fixed order, so that a repeated or resumed run is
            the same bit for bit. Other devices do so anyway.
    """

    deterministic: bool = False

    def apply(self) -> None:
        """XLA reads its flags once, when JAX starts. They then hold for every program, the user's own too."""
        flags = os.environ.get("XLA_FLAGS", "")
        if not self.deterministic or DETERMINISTIC_FLAG in flags.split():
            return
        require(
            not xla_bridge.backends_are_initialized() or jax.default_backend() != "gpu",
            "--deterministic comes too late: this process has already used JAX. Give it to the first run, or start "
            f"Python with XLA_FLAGS={DETERMINISTIC_FLAG}.",
        )
        os.environ["XLA_FLAGS"] = f"{flags} {DETERMINISTIC_FLAG}".lstrip()


def enable_cache() -> None:
    """Keep compiled programs between processes, unless the user has configured JAX's cache themselves."""
    # Machines that share a home folder must not load each other's CPU code.
    own = str(platform.cache_folder() / f"xla-{platform.machine_id()}")
    if jax.config.values["jax_compilation_cache_dir"] not in (None, own):
        return
    trim_cache(platform.cache_folder(), CACHE_BYTES)
    jax.config.update("jax_compilation_cache_dir", own)
    if "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS" not in os.environ:
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.01)


def trim_cache(folder: Path, most_bytes: int) -> None:
    """Delete the programs that were used longest ago, of any machine, until the rest fit.

    JAX's own limit reads every entry's record under a lock for each new one, and a kill between an entry and its record
    stops all caching from then on.
    """
    entries = []
    for path in folder.glob("xla-*/*-cache"):
        with contextlib.suppress(OSError):  # another process may be trimming too
            status = path.stat()
            entries.append((max(status.st_atime, status.st_mtime), status.st_size, path))
    kept = 0
    for _, size, path in sorted(entries, reverse=True):
        kept += size
        if kept > most_bytes:
            with contextlib.suppress(OSError):
                path.unlink()
