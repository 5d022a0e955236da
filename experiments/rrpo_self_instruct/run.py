"""RRPO on open-ended instructions, watched by a measure that it does not train on. Prints a Markdown table.

Usage: python experiments/rrpo_self_instruct/run.py DATA OUT, where `convert.py` wrote DATA. Running it again resumes.
"""

import collections
import re
import sys
from pathlib import Path

import numpy as np
from scipy import stats

import jaxpo

SETTINGS = {
    "model": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "chat": True,
    "dtype": "float32",
    "max_new_tokens": 16,
    "strata": (0.5, "hint"),
    "projection_prompts": 32,
    "batch_size": 4,
    "steps": 8,
    "lr": 2e-5,
}
MEASURES = {
    "Score, `tau * s`": lambda sample: sample["rewards"]["score"],
    "Word F1 with the reference": lambda sample: sample["reward"],
    "Tokens": lambda sample: sample["tokens"],
}


def word_f1(episode: jaxpo.Episode) -> float:
    texts = (episode.completion, episode.task.row["completion"])
    given, right = (collections.Counter(re.findall(r"\w+", text.lower())) for text in texts)
    return 2 * (given & right).total() / max(given.total() + right.total(), 1)


if __name__ == "__main__":
    data, out = map(Path, sys.argv[1:])
    run = jaxpo.train(
        "rrpo", data=data / "train.jsonl", test_data=data / "test.jsonl", reward=word_f1, out=out, **SETTINGS
    )
    held_out = [sample for sample in run.samples if sample["split"] == "test"]
    print("| Held out | Before | After | Paired change |\n|---|---|---|---|")
    for name, measure in MEASURES.items():
        before, after = (
            np.array([measure(s) for s in held_out if s["step"] == step]) for step in (0, SETTINGS["steps"])
        )
        cells = (f"{values.mean():.3f} ± {stats.sem(values):.3f}" for values in (before, after, after - before))
        print(f"| {name} | {' | '.join(cells)} |")
