"""The accelerator check: is jaxpo right, and is it fast, on this machine? It needs no network and no model files.

Run it from the repository's root, as `python -m benchmarks.accelerator [PART ...]`.
"""

import argparse
import contextlib
import importlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.accelerator.job import RESULTS, Job, read_figures
from benchmarks.accelerator.workload import LORA_RANK

ROOT = Path(__file__).resolve().parents[2]


class Recipe(NamedTuple):
    function: str
    arguments: dict[str, Any] = {}  # noqa: RUF012
    xla_flags: str = ""


_SECONDS_TO_COMPARE = 30
_AUTOTUNED = "--xla_gpu_enable_triton_gemm=true --xla_gpu_autotune_level=4"
# Each job is a process, so that it has the device's memory, its peak and XLA's flags to itself.
JOBS = {
    **{f"{role}-model": Recipe("models.write", {"role": role}) for role in ("small", "main", "large")},
    "card": Recipe("speed.card"),
    "step": Recipe("speed.step", {"has_targets": True}),
    "kernels": Recipe("agreement.kernels"),
    "transformers": Recipe("pytorch_side.reference"),
    "gradients": Recipe("agreement.gradients"),
    "pytorch": Recipe("pytorch_side.step", {"compiled": False}),
    "pytorch-compiled": Recipe("pytorch_side.step", {"compiled": True}),
    "comparison": Recipe("comparison.compare"),
    "resume": Recipe("resume.resume", {"deterministic": False}),
    "resume-deterministic": Recipe("resume.resume", {"deterministic": True}),
    "step-lora": Recipe("speed.step", {"role": "large", "lora_rank": LORA_RANK}),
    "step-deterministic": Recipe("speed.step", xla_flags="--xla_gpu_deterministic_ops=true"),
    "step-plain-attention": Recipe("speed.step", {"attention": "xla"}),
    "step-autotuned": Recipe("speed.step", xla_flags=_AUTOTUNED),
}
_STEP = ["main-model", "card", "step"]
# The most telling first. A job that an earlier part has run is not run again.
PARTS = {
    "speed": _STEP,
    "agreement": ["kernels", "small-model", "transformers", "gradients"],
    "baseline": [*_STEP, "pytorch", "pytorch-compiled", "comparison"],
    "resume": ["small-model", "resume-deterministic", "resume"],
    "lora": ["card", "large-model", "step-lora"],
    "options": [*_STEP, "step-deterministic", "step-plain-attention", "step-autotuned"],
}


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.accelerator", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(PARTS)}; by default all")
    parser.add_argument("--out", type=Path, help="a new folder for the results; by default one under runs/")
    parser.add_argument("--toy", action="store_true", help="sizes that a CPU manages, to check the check")
    parser.add_argument("--minutes", type=float, default=9, help="after which a part is cut off; by default 9")
    parser.add_argument("--job", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.job:
        name, scratch = arguments.job
        module, function = JOBS[name].function.split(".")
        job = Job(name, arguments.out, Path(scratch), arguments.toy)
        getattr(importlib.import_module(f"{__package__}.{module}"), function)(job, **JOBS[name].arguments)
        return 0

    out = (arguments.out or Path("runs", time.strftime("accelerator-%Y%m%d-%H%M%S"))).resolve()
    if unknown := [part for part in arguments.parts if part not in PARTS]:
        parser.error(f"there is no part {unknown[0]!r}. The parts are {', '.join(PARTS)}.")
    if (out / RESULTS).exists():
        parser.error(f"{out} already holds results. Give a new --out.")
    if problem := _what_is_missing(arguments.toy):
        parser.error(problem)
    out.mkdir(parents=True, exist_ok=True)
    (out / RESULTS).touch()
    _run_parts(arguments.parts or list(PARTS), out, arguments.toy, 60 * arguments.minutes)

    figures = read_figures(out)
    bad = [figure for figure in figures if figure.verdict in ("FAIL", "MISSED")]
    print(f"\n{len(figures)} figures are in {out / RESULTS}; {len(bad)} failed or missed a target.", *bad, sep="\n")
    return 1 if bad else 0


def _environment(xla_flags: str = "") -> dict[str, str]:
    """The working tree and any wheels in .wheels are importable, and nothing asks a server for anything."""
    paths = [ROOT, *sorted(ROOT.glob(".wheels/*.whl")), *filter(None, [os.environ.get("PYTHONPATH")])]
    return os.environ | {
        "PYTHONPATH": os.pathsep.join(map(str, paths)),
        "HF_HUB_OFFLINE": "1",
        "XLA_FLAGS": f"{os.environ.get('XLA_FLAGS', '')} {xla_flags}".strip(),
    }


def _what_is_missing(is_toy: bool) -> str | None:
    probe = "import jax, jaxpo.commands.train, tensorboardX; print(jax.default_backend())"
    answer = subprocess.run([sys.executable, "-c", probe], env=_environment(), capture_output=True, text=True)
    if answer.returncode:
        reason = answer.stderr.strip().rpartition("\n")[2]
        return f"jaxpo does not start ({reason}). Install it, or bring the folder .wheels that `make wheels` fills."
    if answer.stdout.split()[-1] == "cpu" and not is_toy:
        return "JAX finds no accelerator. On a CPU, give --toy."
    return None


def _run_parts(parts: list[str], out: Path, is_toy: bool, seconds: float) -> None:
    done = set()
    print("| Job | Figure | Value | Wanted | Verdict |\n|---|---|---|---|---|", flush=True)
    with tempfile.TemporaryDirectory(prefix="jaxpo-check-") as scratch:
        for part in parts:
            deadline = time.monotonic() + seconds
            for name in PARTS[part]:
                # The comparison only does sums, and is wanted even if one of PyTorch's ways ran out of time.
                left = _SECONDS_TO_COMPARE if name == "comparison" else deadline - time.monotonic()
                if name not in done and _run_job(Job(name, out, Path(scratch), is_toy), left):
                    done.add(name)


def _run_job(job: Job, seconds: float) -> bool:
    """Whether it ended in time. One that fails or is cut off is recorded, and the rest go on."""
    command = [sys.executable, "-m", __package__, "--job", job.name, str(job.scratch), "--out", str(job.out)]
    if job.is_toy:
        command.append("--toy")
    # An empty cache for each check, so that a first step includes compiling.
    environment = {"JAX_COMPILATION_CACHE_DIR": str(job.scratch / "compiled")} | _environment(JOBS[job.name].xla_flags)
    process = subprocess.Popen(command, env=environment, start_new_session=True)
    try:
        if status := process.wait(max(seconds, 0)):
            job.equals("exit status", str(status), "0")
        return True
    except subprocess.TimeoutExpired:
        job.equals("time", "cut off", "finished")
        return False
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # with any command that it started
        process.wait()


if __name__ == "__main__":
    sys.exit(main())
