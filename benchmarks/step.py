"""Time `jaxpo train` and its peers back to back on one workload. Run it on an otherwise idle machine.

It fails unless jaxpo beats the fastest setting of each peer by the target.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import workload
from runs import HERE, Result, grpo_options, print_table, run_jaxpo, run_peer

# By workload, peer and jaxpo's dtype.
LEAST_SPEED_UP = {
    "grpo": {"TRL": {"float32": 3.0, "bfloat16": 5.0}, "Tunix": {"float32": 4.0, "bfloat16": 4.0}},
    "gsm8k": {"TRL": {"float32": 3.0, "bfloat16": 4.0}},
    "dpo": {"TRL": {"float32": 1.7, "bfloat16": 2.5}},
}
MOST_OF_TRLS_MEMORY = 1 / 3
LONGEST_WARM_START = 10.0  # seconds, besides the step
# Keeping freed memory spares PyTorch many page faults on a CPU. jaxpo runs without this.
TRL_ALLOCATOR = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**35)}
DTYPES = ["float32", "bfloat16"]


def jaxpo_side(name: str, dtype: str, steps: int, compiled: Path | None = None, skips: bool = True) -> Result:
    options: dict[str, object] = {"steps": steps} | ({} if dtype == "default" else {"dtype": dtype})
    if name == "dpo":
        pairs = workload.pairs(steps * workload.PAIRS_PER_STEP)
        return run_jaxpo("dpo", pairs, options | {"batch-size": workload.PAIRS_PER_STEP}, compiled)
    if name == "grpo":
        rows = [{"prompt": prompt} for prompt in workload.prompts(steps * workload.PROMPTS_PER_STEP)]
        return run_jaxpo("grpo", rows, options | grpo_options(workload.PROMPTS_PER_STEP, workload.NEW_TOKENS), compiled)
    options |= grpo_options(workload.QUESTIONS_PER_STEP, workload.LONGEST_ANSWER)
    options |= {"min-new-tokens": 0, "reward": f"{HERE / 'workload.py'}:is_right"}
    options |= {} if skips else {"skip-no-signal": False}
    result = run_jaxpo("grpo", workload.questions(steps * workload.QUESTIONS_PER_STEP), options, compiled)
    return result if skips else result._replace(name=f"{result.name}, skipping nothing")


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


def skipped_share(result: Result) -> float:
    timed = result.steps[1:]
    return sum(step.get("skipped_tokens", 0) * step["tokens"] for step in timed) / sum(step["tokens"] for step in timed)


def compare(name: str, ours: Result, unskipped: Result | None, peer: Result) -> list[str]:
    """Print how the two compare, and return the targets that were missed."""

    def speed_up(result: Result) -> float:
        # Sampled lengths differ between the sides, so GSM8K compares all the tokens over all the time.
        return result.tokens_per_second / peer.tokens_per_second if name == "gsm8k" else peer.median() / result.median()

    memory, misses = ours.peak_gib / peer.peak_gib, []
    print(f"It is {speed_up(ours):.2f} times as fast as {peer.name}, in {memory:.0%} of its memory.")
    if unskipped is not None:
        print(f"Skipping nothing, it is {speed_up(unskipped):.2f} times as fast.")
    (dtype,) = (dtype for dtype in DTYPES if dtype in ours.name)
    if speed_up(ours) < (target := LEAST_SPEED_UP[name][peer.name.partition(",")[0]][dtype]):
        misses.append(f"{target} times the speed of {peer.name}")
    if peer.name.startswith("TRL") and memory > MOST_OF_TRLS_MEMORY:
        misses.append(f"a third of the memory of {peer.name}")
    return misses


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

    with tempfile.TemporaryDirectory() as compiled:
        best = jaxpo_side(name, arguments.jaxpo[0], steps, Path(compiled))
        warm = jaxpo_side(name, arguments.jaxpo[0], 1, Path(compiled)) if name == "grpo" else None
    ours = [best, *(jaxpo_side(name, dtype, steps) for dtype in arguments.jaxpo[1:])]
    unskipped = jaxpo_side(name, arguments.jaxpo[0], steps, skips=False) if name == "gsm8k" else None
    precisions = [dtype for dtype in DTYPES if dtype in ours[0].name] if arguments.trl is None else arguments.trl
    peers = [trl_side(name, dtype, steps) for dtype in precisions]
    if arguments.tunix:
        peers.append(run_peer("Tunix, float32", [arguments.tunix, HERE / "tunix_side.py", steps], {}))

    if name != "gsm8k":
        assert len({step["tokens"] for result in (*ours, *peers) for step in result.steps}) == 1

    header = ["", "Step, s (median)", "Range", "Tokens/s", "First step, s", "Peak GiB"]
    print_table(header, [describe(result) for result in (*ours, unskipped, *peers) if result])
    phases = [metric for metric in best.steps[1] if metric.endswith("_seconds") or metric == "mfu"]
    print(f"{best.name}: " + ", ".join(f"{metric} {best.median(metric):.2f}" for metric in phases))
    print(f"It skipped {skipped_share(best):.0%} of the completions' tokens in the update.")
    misses = [miss for peer in peers for miss in compare(name, best, unskipped, peer)]
    if warm is not None:
        start = warm.until_first_step - best.median()
        print(
            f"From the command to the end of the first step: {best.until_first_step:.1f} s with an empty compile cache,"
            f" and {warm.until_first_step:.1f} s with a warm one, which is {start:.1f} s more than a later step."
        )
        if start > LONGEST_WARM_START:
            misses.append(f"a warm start of {LONGEST_WARM_START:.0f} s")
    if misses and not arguments.no_targets:
        sys.exit(f"Missed the target of {', and of '.join(misses)}.")


if __name__ == "__main__":
    main()
