"""The GRPO workload, then with ten times its batch, and with ten times its completion length.

It fails if the time grows much faster than the arithmetic does.
"""

import argparse
import sys
from pathlib import Path

import workload
from huggingface_hub import hf_hub_download
from runs import grpo_options, print_table, run_jaxpo

from jaxpo.models import cost, families, hub

SIZES = [(1, 1), (10, 1), (1, 10)]
NOISE = 1.25


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=5, help="timed steps, after one that warms up")
    steps = parser.parse_args().steps + 1
    config = families.read_config(hub.read_json(Path(hf_hub_download(workload.MODEL, "config.json"))), workload.MODEL)

    measured = []
    for more_prompts, more_tokens in SIZES:
        prompts, length = more_prompts * workload.PROMPTS_PER_STEP, more_tokens * workload.NEW_TOKENS
        rows = [{"prompt": prompt} for prompt in workload.prompts(steps * prompts)]
        result = run_jaxpo("grpo", rows, grpo_options(prompts, length) | {"steps": steps})
        work = cost.forward_flops(config, [(workload.PROMPT_TOKENS - 1, [length] * workload.GROUP_SIZE)] * prompts)
        work *= 4 if "sampler_gap" in result.steps[-1] else 3  # a small step reuses the sampler's pass
        measured.append((f"{prompts} x {workload.GROUP_SIZE} x {length}", work, result))

    (_, least_work, least), table, is_slow = measured[0], [], False
    for label, work, result in measured:
        more_work, more_time = work / least_work, result.median() / least.median()
        seconds = (f"{result.median(f'{phase}_seconds'):.1f}" for phase in ("step", "sample", "update"))
        table.append([label, f"{more_work:.1f}", f"{more_time:.1f}", *seconds, f"{result.peak_gib:.2f}"])
        is_slow |= more_time > NOISE * more_work
    header = ["Prompts x samples x tokens", "Arithmetic", "Time", "Step, s", "Sampling, s", "Update, s", "Peak GiB"]
    print_table(header, table)
    if is_slow:
        sys.exit("The time grows faster than the arithmetic.")


if __name__ == "__main__":
    main()
