import os
import subprocess
import sys

import pytest

from jaxpo import InputError
from jaxpo.devices import compiler
from tests import helpers


def test_the_gpus_options_stay_off_other_devices_and_yield_to_the_users_flags(monkeypatch):
    monkeypatch.setenv("XLA_FLAGS", "--xla_gpu_autotune_level=4")
    assert compiler.options_for("cpu") == compiler.options_for("tpu") == {}
    assert compiler.GPU_OPTIONS.keys() - compiler.options_for("gpu").keys() == {"xla_gpu_autotune_level"}


def test_this_version_of_jax_knows_each_of_them(monkeypatch):
    monkeypatch.setattr("jax.default_backend", lambda: "gpu")
    assert compiler.Program(lambda x: x + 1)(1) == 2
    monkeypatch.setitem(compiler.GPU_OPTIONS, "xla_gpu_no_such_option", 1)
    with pytest.raises(Exception, match="xla_gpu_no_such_option"):
        compiler.Program(lambda x: x + 1)(1)


def test_determinism_is_refused_once_it_could_no_longer_reach_a_gpu(monkeypatch):
    helpers.small_model()
    monkeypatch.setenv("XLA_FLAGS", "")
    monkeypatch.setattr("jax.default_backend", lambda: "gpu")
    compiler.Determinism().apply()
    with pytest.raises(InputError, match="comes too late"):
        compiler.Determinism(deterministic=True).apply()
    monkeypatch.setenv("XLA_FLAGS", compiler.DETERMINISTIC_FLAG)
    compiler.Determinism(deterministic=True).apply()


@pytest.mark.integration
def test_the_deterministic_flag_reaches_xla_even_if_the_users_file_computes(tmp_path, rows_file):
    recipe = "import jax, jaxpo\njax.jit(lambda x: x + 1)(1)\ndef mine():\n    raise SystemExit\n"
    (tmp_path / "my.py").write_text(recipe)
    options = helpers.flags({"model": "tiny", "data": rows_file, "out": "run"})
    environment = os.environ | {"XLA_FLAGS": f"--xla_dump_to={tmp_path}/dump", "JAX_ENABLE_COMPILATION_CACHE": "false"}
    command = [sys.executable, "-m", "jaxpo", "train", "my.py:mine", "--deterministic", *options]
    subprocess.run(command, cwd=tmp_path, env=environment, check=False)
    assert "xla_gpu_deterministic_ops: true" in next(tmp_path.glob("dump/*lambda*debug_options")).read_text()


def test_the_cache_keeps_the_programs_that_were_used_last_and_touches_nothing_else(tmp_path):
    times = {"xla-a/old-cache": (1, 1), "xla-b/read-cache": (9, 2), "xla-a/middle-cache": (3, 3)}
    times |= {"xla-b/new-cache": (4, 4), "reference-v1.sqlite": (0, 0), "buckets/run-cache": (0, 0)}
    for name, (read, written) in times.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(bytes(100))
        os.utime(tmp_path / name, (read, written))
    compiler.trim_cache(tmp_path, 250)
    assert [name for name in times if not (tmp_path / name).exists()] == ["xla-a/old-cache", "xla-a/middle-cache"]
