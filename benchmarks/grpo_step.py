"""Time `jaxpo train` and TRL back to back on one GRPO workload. Run it on an otherwise idle machine.

It fails unless jaxpo's step is at least twice as fast as the fastest TRL setting that was run, in at most 4.5 GiB.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import workload

HERE = Path(__file__).resolve().parent
LEAST_SPEED_UP, MOST_GIB = 2.0, 4.5
# Keeping freed memory spares PyTorch many page faults on a CPU. jaxpo runs without this.
TRL_ALLOCATOR = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**35)}


class Result(NamedTuple):
    name: str
    seconds: list[float]  # of each step; the first warms up or compiles
    peak_gib: float

    @property
    def step(self) -> float:
        return statistics.median(self.seconds[1:])


def peak_gib(command: list[object], environment: dict[str, str]) -> float:
    """Run a command, and return the most memory that its process held at any time."""
    environment = os.environ | {"HF_HUB_DISABLE_TELEMETRY": "1"} | environment
    process = subprocess.Popen(list(map(str, command)), env=environment, stdout=sys.stderr)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"Failed: {' '.join(map(str, command))}")
    return usage.ru_maxrss / 2 ** (30 if sys.platform == "darwin" else 20)


def run_jaxpo(dtype: str, steps: int, folder: Path) -> Result:
    rows = ({"prompt": prompt} for prompt in workload.prompts(steps * workload.PROMPTS_PER_STEP))
    (folder / "prompts.jsonl").write_text("\n".join(map(json.dumps, rows)))
    options = {
        "model": workload.MODEL,
        "data": folder / "prompts.jsonl",
        "reward": f"{HERE / 'workload.py'}:vowel_share",
        "batch-size": workload.PROMPTS_PER_STEP,
        "group-size": workload.GROUP_SIZE,
        "max-new-tokens": workload.NEW_TOKENS,
        "min-new-tokens": workload.NEW_TOKENS,
        "lr": workload.LEARNING_RATE,
        "steps": steps,
        "out": folder / "run",
    } | ({} if dtype == "default" else {"dtype": dtype})
    flags = [f"--{name}={value}" for name, value in options.items()]
    # An empty compile cache, so that the peak includes compiling as well as loading and saving.
    cache = {"JAX_COMPILATION_CACHE_DIR": str(folder / "cache")}
    peak = peak_gib([sys.executable, "-m", "jaxpo", "train", "grpo", *flags], cache)
    lines = map(json.loads, (folder / "run" / "metrics.jsonl").read_text().splitlines())
    used = json.loads((folder / "run" / "config.json").read_text())["arguments"]["dtype"]
    name = f"jaxpo, {used}" + " (its default here)" * (dtype == "default")
    return Result(name, [line["step_seconds"] for line in lines], peak)


def run_trl(precision: str, steps: int, folder: Path) -> Result:
    peak = peak_gib([sys.executable, HERE / "trl_side.py", precision, steps, folder], TRL_ALLOCATOR)
    name = f"TRL, {precision}" + " mixed" * (precision == "bfloat16")
    return Result(name, json.loads((folder / "seconds.json").read_text()), peak)


def check_prompt_length() -> None:
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(hf_hub_download(workload.MODEL, "tokenizer.json"))
    assert {len(tokenizer.encode(prompt)) for prompt in workload.prompts(100)} == {workload.PROMPT_TOKENS}


def main() -> None:
    dtypes = ["float32", "bfloat16"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=5, help="timed steps, after one that warms up")
    parser.add_argument("--jaxpo", nargs="+", choices=["default", *dtypes], default=["default"], help="its dtypes")
    parser.add_argument("--trl", nargs="+", choices=dtypes, default=dtypes, help="its precisions")
    parser.add_argument("--trl-bfloat16-steps", type=int, help="fewer, for a CPU that emulates bfloat16 in minutes")
    arguments = parser.parse_args()
    check_prompt_length()

    results = []
    for run, dtype in [*((run_jaxpo, d) for d in arguments.jaxpo), *((run_trl, d) for d in arguments.trl)]:
        steps = ((run, dtype) == (run_trl, "bfloat16") and arguments.trl_bfloat16_steps) or arguments.steps
        with tempfile.TemporaryDirectory() as folder:
            results.append(run(dtype, steps + 1, Path(folder)))

    print("| | Step, s (median) | Range | Timed steps | First step, s | Peak GiB |\n|---|---|---|---|---|---|")
    for result in results:
        first, *timed = result.seconds
        spread = f"{min(timed):.1f}-{max(timed):.1f}"
        print(f"| {result.name} | {result.step:.1f} | {spread} | {len(timed)} | {first:.1f} | {result.peak_gib:.2f} |")
    ours, peers = results[0], results[len(arguments.jaxpo) :]
    for peer in peers:
        print(f"{ours.name} is {peer.step / ours.step:.2f} times as fast as {peer.name}.")
    if min(peer.step for peer in peers) < LEAST_SPEED_UP * ours.step or ours.peak_gib > MOST_GIB:
        sys.exit(f"Missed the target of {LEAST_SPEED_UP} times the speed in {MOST_GIB} GiB.")


if __name__ == "__main__":
    main()
