"""Run one side of a benchmark in a process of its own, and read its steps and its peak memory."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import workload
from huggingface_hub import constants

HERE = Path(__file__).resolve().parent
# Best an install of jaxpo alone: where PyTorch is installed, transformers imports it just to load a tokenizer.
JAXPO_PYTHON = os.environ.get("JAXPO_PYTHON", sys.executable)


class Result(NamedTuple):
    name: str
    steps: list[dict[str, float]]  # each has step_seconds and tokens; the first warms up or compiles
    peak_gib: float
    until_first_step: float = 0.0  # seconds from the command to the end of that step

    def median(self, metric: str = "step_seconds") -> float:
        return statistics.median(step[metric] for step in self.steps[1:])

    @property
    def tokens_per_second(self) -> float:
        return sum(step["tokens"] for step in self.steps[1:]) / sum(step["step_seconds"] for step in self.steps[1:])


def peak_gib(command: Sequence[object], environment: Mapping[str, str]) -> float:
    """Run a command, and return the most of the host's memory that its process held at any time."""
    environment = {**os.environ, "HF_HUB_DISABLE_TELEMETRY": "1", **environment}
    environment.pop("JAX_COMPILATION_CACHE_DIR", None)
    process = subprocess.Popen(list(map(str, command)), env=environment, stdout=sys.stderr)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"Failed: {' '.join(map(str, command))}")
    return usage.ru_maxrss / 2 ** (30 if sys.platform == "darwin" else 20)


def run_jaxpo(
    method: str, rows: Sequence[object], options: Mapping[str, object], compiled: Path | None = None
) -> Result:
    """With an empty compile cache unless one is given, so that the peak includes compiling."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
        shared = {"model": workload.MODEL, "data": folder / "rows.jsonl", "out": folder / "run"}
        shared["chat"] = False  # the peers get raw text too
        flags = [f"--{name}={value}" for name, value in {**shared, "lr": workload.LEARNING_RATE, **options}.items()]
        flags += [f"--reference-cache={folder / 'reference'}"] * (method == "dpo")  # so every step runs the reference
        caches = {"XDG_CACHE_HOME": str(compiled or folder), "HF_HOME": constants.HF_HOME}
        metrics, ended = folder / "run" / "metrics.jsonl", threading.Event()
        with ThreadPoolExecutor(1) as pool:
            first_step = pool.submit(_seconds_until_written, metrics, ended)
            try:
                peak = peak_gib([JAXPO_PYTHON, "-m", "jaxpo", "train", method, *flags], caches)
            finally:
                ended.set()
        lines = list(map(json.loads, metrics.read_text().splitlines()))
        dtype = json.loads((folder / "run" / "config.json").read_text())["arguments"]["dtype"]
    return Result(
        f"jaxpo, {dtype}" + " (its default here)" * ("dtype" not in options), lines, peak, first_step.result()
    )


def _seconds_until_written(path: Path, ended: threading.Event) -> float:
    started = time.perf_counter()
    while not (path.exists() and path.stat().st_size) and not ended.wait(0.05):
        pass
    return time.perf_counter() - started


def run_peer(name: str, command: Sequence[object], environment: Mapping[str, str]) -> Result:
    """The command takes a folder as its last argument, and leaves steps.json in it."""
    with tempfile.TemporaryDirectory() as folder:
        peak = peak_gib([*command, folder], environment)
        return Result(name, json.loads((Path(folder) / "steps.json").read_text()), peak)


def grpo_options(prompts: int, new_tokens: int) -> dict[str, object]:
    return {
        "reward": f"{HERE / 'workload.py'}:vowel_share",
        "batch-size": prompts,
        "group-size": workload.GROUP_SIZE,
        "max-new-tokens": new_tokens,
        "min-new-tokens": new_tokens,
    }


def print_table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    for cells in (header, ["---"] * len(header), *rows):
        print(f"| {' | '.join(map(str, cells))} |")
