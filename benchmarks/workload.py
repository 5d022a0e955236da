"""The fixed workloads that every side of a benchmark runs."""

import json
import os
import random
import re
import sys
from pathlib import Path
from typing import Any

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS_PER_STEP, GROUP_SIZE, PROMPT_TOKENS, NEW_TOKENS = 2, 8, 128, 64
PAIRS_PER_STEP = 4
QUESTIONS_PER_STEP, LONGEST_ANSWER = 4, 256
LEARNING_RATE = 1e-6

# Each is one token of the model's, with or without a space before it.
_WORDS = ("water", "light", "road", "city", "paper", "music", "open", "left", "blue", "old", "with", "from")


def prompts(count: int) -> list[str]:
    rng = random.Random(0)
    return [" ".join(rng.choices(_WORDS, k=PROMPT_TOKENS)) for _ in range(count)]


def vowel_share(completions: list[Any], **_: object) -> list[float]:
    """A cheap reward in TRL's style. It varies within a group, so that no advantage is 0."""
    return [sum(map(text.count, "aeiou")) / max(len(text), 1) for text in _texts(completions)]


def is_right(completions: list[Any], answer: list[str], **_: object) -> list[float]:
    """GSM8K's reward, in TRL's style: 1 if the last number is the answer."""
    numbers = [re.findall(r"-?\d+(?:\.\d+)?", text.replace(",", "")) for text in _texts(completions)]
    return [float(bool(own) and float(own[-1]) == float(right)) for own, right in zip(numbers, answer, strict=True)]


def _texts(completions: list[Any]) -> list[str]:
    return [completion if isinstance(completion, str) else completion[-1]["content"] for completion in completions]


def questions(count: int) -> list[dict[str, Any]]:
    """The first of GSM8K's training set, as conversations."""
    path = Path(os.environ.get("JAXPO_TEST_DATA", ".")) / "gsm8k" / "train.jsonl"
    if not path.exists():
        print("Skipped: JAXPO_TEST_DATA does not name a folder with gsm8k/train.jsonl.")
        sys.exit(0)
    rows = map(json.loads, path.read_text().splitlines()[:count])
    return [
        {
            "prompt": [{"role": "user", "content": row["question"]}],
            "answer": row["answer"].rpartition("#### ")[2].replace(",", ""),
        }
        for row in rows
    ]


def pairs(count: int) -> list[dict[str, str]]:
    """Each response is NEW_TOKENS long with its stop token."""
    rng = random.Random(1)

    def response() -> str:
        return "".join(f" {word}" for word in rng.choices(_WORDS, k=NEW_TOKENS - 1))

    return [{"prompt": prompt, "chosen": response(), "rejected": response()} for prompt in prompts(count)]
