"""Does GRPO lift a half-trained tiny model, and does it beat more SFT? Prints a Markdown table.

Usage: python experiments/warm_start_grpo/run.py OUT. Running it again resumes.
"""

import sys
from pathlib import Path

import numpy as np
from scipy import stats

import jaxpo

SEEDS = range(5)
DATA = "sums:below=50"
SHARED = {"data": DATA, "quiet": True, "save_every": 1000, "keep_checkpoints": 1}
SCORING = {"reward": "exact_match", "max_new_tokens": 4}
WARM_STEPS = (500, 800)
WARM_START = {"batch_size": 32, "lr": 1e-3, "warmup_steps": 20}
# Both arms train on 128 sequences a step, at the same rate.
FURTHER = {"steps": 100, "lr": 3e-4}


def accuracies(seed: int, warm_steps: int, out: Path) -> dict[str, float]:
    common = SHARED | {"seed": seed}
    warm = jaxpo.train("sft", model="tiny", out=out / "warm", steps=warm_steps, **common, **WARM_START)
    runs = {
        "warm start": warm,
        "then GRPO": jaxpo.train("grpo", model=warm, out=out / "grpo", batch_size=16, **common, **FURTHER, **SCORING),
        "then more SFT": jaxpo.train("sft", model=warm, out=out / "sft", batch_size=128, **common, **FURTHER),
    }
    return {name: jaxpo.evaluate(model=run, data=f"{DATA}@test", **SCORING)["reward"] for name, run in runs.items()}


def print_rows(warm_steps: int, out: Path) -> None:
    results = [accuracies(seed, warm_steps, out / f"seed{seed}") for seed in SEEDS]
    start = np.array([result["warm start"] for result in results])
    for name in results[0]:
        values = np.array([result[name] for result in results])
        gain = values - start
        half_width = stats.t.ppf(0.975, len(gain) - 1) * stats.sem(gain)
        summary = "" if name == "warm start" else f"{gain.mean():+.2f} ± {half_width:.2f}"
        print(f"| {warm_steps} | {name} | {', '.join(f'{v:.2f}' for v in values)} | {values.mean():.2f} | {summary} |")


if __name__ == "__main__":
    print("| Warm-start steps | | Test accuracy by seed | Mean | Gain, with 95% interval |\n|---|---|---|---|---|")
    for steps in WARM_STEPS:
        print_rows(steps, Path(sys.argv[1]) / f"warm{steps}")
