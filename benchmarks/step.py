"""Time `jaxpo train` and its peers back to back on one workload. Run it on an otherwise idle machine.

It fails unless jaxpo beats the fastest setting of each peer by the target.
"""

import argparse
import sys

import workload
from runs import HERE, Result, grpo_options, print_table, run_jaxpo, run_peer

LEAST_SPEED_UP = {"grpo": {"TRL": 3.0, "Tunix": 4.0}, "dpo": {"TRL": 1.5}, "gsm8k": {"TRL": 3.0}}
MOST_GIB = {"grpo": 4.0, "dpo": 4.5}
# Keeping freed memory spares PyTorch many page faults on a CPU. jaxpo runs without this.
TRL_ALLOCATOR = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**35)}
DTYPES = ["float32", "bfloat16"]


def jaxpo_side(name: str, dtype: str, steps: int) -> Result:
    shared = {"steps": steps} | ({} if dtype == "default" else {"dtype": dtype})
    if name == "dpo":
        pairs = workload.pairs(steps * workload.PAIRS_PER_STEP)
        return run_jaxpo("dpo", pairs, shared | {"batch-size": workload.PAIRS_PER_STEP})
    if name == "gsm8k":
        options = grpo_options(workload.QUESTIONS_PER_STEP, workload.LONGEST_ANSWER) | {"min-new-tokens": 0}
        return run_jaxpo("grpo", workload.questions(steps * workload.QUESTIONS_PER_STEP), shared | options)
    rows = [{"prompt": prompt} for prompt in workload.prompts(steps * workload.PROMPTS_PER_STEP)]
    return run_jaxpo("grpo", rows, shared | grpo_options(workload.PROMPTS_PER_STEP, workload.NEW_TOKENS))


def trl_side(name: str, dtype: str, steps: int) -> Result:
    label = f"TRL, {dtype}" + " mixed" * (dtype == "bfloat16")
    return run_peer(label, [sys.executable, HERE / "trl_side.py", name, dtype, steps], TRL_ALLOCATOR)


def check_lengths() -> None:
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(hf_hub_download(workload.MODEL, "tokenizer.json"))
    assert {len(tokenizer.encode(prompt)) for prompt in workload.prompts(100)} == {workload.PROMPT_TOKENS}
    responses = [pair[side] for pair in workload.pairs(100) for side in ("chosen", "rejected")]
    assert {len(tokenizer.encode(response)) + 1 for response in responses} == {workload.NEW_TOKENS}


def describe(result: Result) -> list[object]:
    first, *timed = (step["step_seconds"] for step in result.steps)
    figures = f"{result.median():.2f}", f"{min(timed):.2f}-{max(timed):.2f}", f"{result.tokens_per_second:.1f}"
    return [result.name, *figures, f"{first:.1f}", f"{result.peak_gib:.2f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=LEAST_SPEED_UP)
    parser.add_argument("--steps", type=int, default=5, help="timed steps, after one that warms up")
    parser.add_argument("--jaxpo", nargs="+", choices=["default", *DTYPES], default=["default"], help="its dtypes")
    parser.add_argument("--trl", nargs="*", choices=DTYPES, help="its precisions; by default the one that jaxpo chose")
    parser.add_argument("--tunix", metavar="PYTHON", help="an interpreter that has google-tunix, for grpo")
    parser.add_argument("--no-targets", action="store_true", help="only measure: the targets are for a CPU")
    arguments = parser.parse_args()
    name, steps = arguments.workload, arguments.steps + 1
    if arguments.tunix and name != "grpo":
        parser.error("--tunix is for the grpo workload")
    check_lengths()

    ours = [jaxpo_side(name, dtype, steps) for dtype in arguments.jaxpo]
    precisions = [dtype for dtype in DTYPES if dtype in ours[0].name] if arguments.trl is None else arguments.trl
    peers = [trl_side(name, dtype, steps) for dtype in precisions]
    if arguments.tunix:
        peers.append(run_peer("Tunix, float32", [arguments.tunix, HERE / "tunix_side.py", steps], {}))

    if name != "gsm8k":
        assert len({step["tokens"] for result in (*ours, *peers) for step in result.steps}) == 1

    header = ["", "Step, s (median)", "Range", "Tokens/s", "First step, s", "Peak GiB"]
    print_table(header, [describe(result) for result in (*ours, *peers)])
    best, misses = ours[0], []
    phases = [metric for metric in best.steps[-1] if metric.endswith("_seconds") or metric == "mfu"]
    print(f"{best.name}: " + ", ".join(f"{metric} {best.median(metric):.2f}" for metric in phases))
    for peer in peers:
        # Sampled lengths differ between the sides, so GSM8K compares all the tokens over all the time.
        ratio = best.tokens_per_second / peer.tokens_per_second if name == "gsm8k" else peer.median() / best.median()
        print(f"It is {ratio:.2f} times as fast as {peer.name}.")
        if ratio < (target := LEAST_SPEED_UP[name][peer.name.partition(",")[0]]):
            misses.append(f"{target} times the speed of {peer.name}")
    if best.peak_gib > MOST_GIB.get(name, best.peak_gib):
        misses.append(f"{MOST_GIB[name]} GiB")
    if misses and not arguments.no_targets:
        sys.exit(f"Missed the target of {', and of '.join(misses)}.")


if __name__ == "__main__":
    main()
