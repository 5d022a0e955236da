"""Time the sampler and llama.cpp on the GRPO workload's batch, in float32. It skips without `llama-batched-bench`."""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import jax
import workload
from gguf_file import write_gguf
from runs import print_table

import jaxpo
from jaxpo.rollout.generate import generate

SEQUENCES = workload.PROMPTS_PER_STEP * workload.GROUP_SIZE


def llama_seconds(program: str, path: Path) -> float:
    """It shares one prompt between all the sequences, and draws no tokens. Both favour it."""
    sizes = ["-npp", workload.PROMPT_TOKENS, "-ntg", workload.NEW_TOKENS, "-npl", SEQUENCES, "-pps", "-kvu", "-c", 2048]
    command = [program, "-m", path, *sizes, "--threads", os.cpu_count(), "--output-format", "jsonl"]
    output = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=True).stdout
    return float(next(json.loads(line) for line in output.splitlines() if line.startswith("{"))["t"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=5, help="timed calls, after one that compiles")
    repeats = parser.parse_args().repeats
    if (program := shutil.which("llama-batched-bench")) is None:
        print("Skipped: llama.cpp's llama-batched-bench is not on the PATH.")
        sys.exit(0)
    ctx = jaxpo.setup(jaxpo.methods.sft(), model=workload.MODEL, data="sums:below=20", dtype="float32")
    model, groups = ctx.models["policy"], [row // workload.GROUP_SIZE for row in range(SEQUENCES)]
    prompts = [ctx.tokenizer.encode(prompt, start=True) for prompt in workload.prompts(workload.PROMPTS_PER_STEP)]
    contexts, ids = [prompts[group] for group in groups], [(1, row) for row in range(SEQUENCES)]
    sampling, key = jaxpo.Sampling(workload.NEW_TOKENS, workload.NEW_TOKENS), jax.random.key(0)

    seconds = {"jaxpo": list[float](), "llama.cpp": list[float]()}
    with tempfile.TemporaryDirectory() as folder:
        write_gguf(workload.MODEL, path := Path(folder) / "model.gguf")
        for _ in range(repeats + 1):
            started = time.perf_counter()
            generate(model, ctx.tokenizer, contexts, groups, ids, sampling, key, workload.NEW_TOKENS)
            seconds["jaxpo"].append(time.perf_counter() - started)
            seconds["llama.cpp"].append(llama_seconds(program, path))
    table = [
        [name, f"{statistics.median(timed):.2f}", f"{min(timed):.2f}-{max(timed):.2f}"]
        for name, (_, *timed) in seconds.items()
    ]
    print_table(["", "Sampling, s (median)", "Range"], table)


if __name__ == "__main__":
    main()
