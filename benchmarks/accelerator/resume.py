"""Take a run's last step again, from the checkpoint before it, in a new process that compiles everything anew."""

import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

from benchmarks.accelerator import workload
from benchmarks.accelerator.job import Job


def resume(job: Job, deterministic: bool) -> None:
    sizes, run = job.sizes, job.scratch / "run"
    options = {
        "model": job.scratch / sizes.small,
        "data": job.rows_file(),
        "reward": f"{workload.__file__}:odd_share",
        "batch-size": min(sizes.prompts, 4),
        "group-size": sizes.group_size,
        "max-new-tokens": sizes.new_tokens,
        "dtype": "bfloat16",
        "steps": 2,
        "save-every": 1,
        "deterministic": deterministic,
        "out": run,
    }

    def train(label: str) -> tuple[dict[str, Any], Any]:
        """The last step's metrics, and the checksums of the weights and the optimizer's state after it."""
        command = [sys.executable, "-m", "jaxpo", "train", "grpo", *(f"--{k}={v}" for k, v in options.items())]
        started = time.perf_counter()
        subprocess.run(command, env=os.environ | {"JAX_ENABLE_COMPILATION_CACHE": "false"}, check=True)
        job.record(f"{label} command, s", time.perf_counter() - started)
        return _last_line(run / "metrics.jsonl"), _last_line(run / "checkpoints/2/state/metadata")["checksums"]

    shutil.rmtree(run, ignore_errors=True)
    unbroken, unbroken_state = train("unbroken")
    shutil.rmtree(run / "checkpoints/2")
    resumed, resumed_state = train("resumed")
    shutil.rmtree(run)

    is_same = all(resumed[name] == unbroken[name] for name in ("reward", "tokens", "sampler_gap"))
    job.equals("samples and log-probs", "the same" if is_same else "different", "the same")
    job.at_most("gradient's norm, relative change", abs(resumed["grad_norm"] / unbroken["grad_norm"] - 1), 0.01)
    state = "the same" if resumed_state == unbroken_state else "different"
    if deterministic:
        job.equals("bits of the weights and moments", state, "the same")
    else:
        job.record("bits of the weights and moments", state)


def _last_line(path: Path) -> dict[str, Any]:
    return json.loads(path.read_text().splitlines()[-1])
