import os
import subprocess
import sys

import pytest

from jaxpo.devices import platform
from tests import helpers


@pytest.mark.parametrize(
    ("backend", "features", "dtype"),
    [("cpu", {"avx2"}, "float32"), ("cpu", {"amx_bf16"}, "bfloat16"), ("gpu", set(), "bfloat16")],
)
def test_bfloat16_is_the_default_unless_it_would_be_emulated(monkeypatch, backend, features, dtype):
    monkeypatch.setattr("jax.default_backend", lambda: backend)
    monkeypatch.setattr(platform, "_cpu_features", lambda: frozenset(features))
    assert platform.fast_dtype() == dtype


@pytest.mark.slow
def test_a_second_process_takes_its_step_from_the_compile_cache(tmp_path, rows_file):
    environment = {name: value for name, value in os.environ.items() if name != "JAX_COMPILATION_CACHE_DIR"}
    environment |= {"XDG_CACHE_HOME": str(tmp_path / "cache"), "JAX_LOG_COMPILES": "1"}

    def hits(seed):
        options = helpers.ONE_DEVICE | {"data": rows_file, "steps": 1, "seed": seed, "out": tmp_path / str(seed)}
        command = [sys.executable, "-m", "jaxpo", "train", "sft", *helpers.flags(options)]
        done = subprocess.run(command, env=environment, capture_output=True, text=True, check=True)
        return "cache hit for 'jit_optimizer_step'" in done.stderr

    assert [hits(0), hits(1)] == [False, True]
    assert list((tmp_path / "cache" / "jaxpo").glob("xla-*/jit_optimizer_step*"))
