"""Time `jaxpo train` and TRL back to back on a GRPO or a DPO workload. Run it on an otherwise idle machine.

It fails unless jaxpo beats the fastest TRL setting that was run by the method's target, in at most 4.5 GiB.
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
LEAST_SPEED_UP = {"grpo": 2.0, "dpo": 1.5}
MOST_GIB = 4.5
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


def rows_and_options(method: str, steps: int, folder: Path) -> tuple[list[dict[str, str]], dict[str, object]]:
    if method == "dpo":
        # No pair repeats and the cache starts empty, so every step runs the reference model.
        options = {"batch-size": workload.PAIRS_PER_STEP, "reference-cache": folder / "reference"}
        return workload.pairs(steps * workload.PAIRS_PER_STEP), options
    return [{"prompt": prompt} for prompt in workload.prompts(steps * workload.PROMPTS_PER_STEP)], {
        "reward": f"{HERE / 'workload.py'}:vowel_share",
        "batch-size": workload.PROMPTS_PER_STEP,
        "group-size": workload.GROUP_SIZE,
        "max-new-tokens": workload.NEW_TOKENS,
        "min-new-tokens": workload.NEW_TOKENS,
    }


def run_jaxpo(method: str, dtype: str, steps: int, folder: Path) -> Result:
    rows, options = rows_and_options(method, steps, folder)
    (folder / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    options |= {"model": workload.MODEL, "data": folder / "rows.jsonl", "out": folder / "run"}
    options |= {"lr": workload.LEARNING_RATE, "steps": steps} | ({} if dtype == "default" else {"dtype": dtype})
    flags = [f"--{name}={value}" for name, value in options.items()]
    # An empty compile cache, so that the peak includes compiling as well as loading and saving.
    cache = {"JAX_COMPILATION_CACHE_DIR": str(folder / "cache")}
    peak = peak_gib([sys.executable, "-m", "jaxpo", "train", method, *flags], cache)
    lines = map(json.loads, (folder / "run" / "metrics.jsonl").read_text().splitlines())
    used = json.loads((folder / "run" / "config.json").read_text())["arguments"]["dtype"]
    name = f"jaxpo, {used}" + " (its default here)" * (dtype == "default")
    return Result(name, [line["step_seconds"] for line in lines], peak)


def run_trl(method: str, precision: str, steps: int, folder: Path) -> Result:
    peak = peak_gib([sys.executable, HERE / "trl_side.py", method, precision, steps, folder], TRL_ALLOCATOR)
    name = f"TRL, {precision}" + " mixed" * (precision == "bfloat16")
    return Result(name, json.loads((folder / "seconds.json").read_text()), peak)


def check_lengths() -> None:
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(hf_hub_download(workload.MODEL, "tokenizer.json"))
    assert {len(tokenizer.encode(prompt)) for prompt in workload.prompts(100)} == {workload.PROMPT_TOKENS}
    responses = [pair[side] for pair in workload.pairs(100) for side in ("chosen", "rejected")]
    assert {len(tokenizer.encode(response)) + 1 for response in responses} == {workload.NEW_TOKENS}


def main() -> None:
    dtypes = ["float32", "bfloat16"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("method", choices=LEAST_SPEED_UP)
    parser.add_argument("--steps", type=int, default=5, help="timed steps, after one that warms up")
    parser.add_argument("--jaxpo", nargs="+", choices=["default", *dtypes], default=["default"], help="its dtypes")
    parser.add_argument("--trl", nargs="+", choices=dtypes, default=dtypes, help="its precisions")
    parser.add_argument("--trl-bfloat16-steps", type=int, help="fewer, for a CPU that emulates bfloat16 in minutes")
    arguments = parser.parse_args()
    check_lengths()

    results = []
    for run, dtype in [*((run_jaxpo, d) for d in arguments.jaxpo), *((run_trl, d) for d in arguments.trl)]:
        steps = ((run, dtype) == (run_trl, "bfloat16") and arguments.trl_bfloat16_steps) or arguments.steps
        with tempfile.TemporaryDirectory() as folder:
            results.append(run(arguments.method, dtype, steps + 1, Path(folder)))

    print("| | Step, s (median) | Range | Timed steps | First step, s | Peak GiB |\n|---|---|---|---|---|---|")
    for result in results:
        first, *timed = result.seconds
        spread = f"{min(timed):.1f}-{max(timed):.1f}"
        print(f"| {result.name} | {result.step:.1f} | {spread} | {len(timed)} | {first:.1f} | {result.peak_gib:.2f} |")
    ours, peers = results[0], results[len(arguments.jaxpo) :]
    for peer in peers:
        print(f"{ours.name} is {peer.step / ours.step:.2f} times as fast as {peer.name}.")
    target = LEAST_SPEED_UP[arguments.method]
    if min(peer.step for peer in peers) < target * ours.step or ours.peak_gib > MOST_GIB:
        sys.exit(f"Missed the target of {target} times the speed in {MOST_GIB} GiB.")


if __name__ == "__main__":
    main()
