"""The fixed workloads that both sides of the benchmark run."""

import random

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS_PER_STEP, GROUP_SIZE, PROMPT_TOKENS, NEW_TOKENS = 2, 8, 128, 64
PAIRS_PER_STEP = 4
LEARNING_RATE = 1e-6

# Each is one token of the model's, with or without a space before it.
_WORDS = ("water", "light", "road", "city", "paper", "music", "open", "left", "blue", "old", "with", "from")


def prompts(count: int) -> list[str]:
    rng = random.Random(0)
    return [" ".join(rng.choices(_WORDS, k=PROMPT_TOKENS)) for _ in range(count)]


def vowel_share(completions: list[str], completion_ids: list[list[int]], **_: object) -> list[float]:
    """A cheap reward in TRL's style. It varies within a group, so that no advantage is 0."""
    assert {len(ids) for ids in completion_ids} == {NEW_TOKENS}
    return [sum(map(text.count, "aeiou")) / max(len(text), 1) for text in completions]


def pairs(count: int) -> list[dict[str, str]]:
    """Each response is NEW_TOKENS long with its stop token."""
    rng = random.Random(1)

    def response() -> str:
        return "".join(f" {word}" for word in rng.choices(_WORDS, k=NEW_TOKENS - 1))

    return [{"prompt": prompt, "chosen": response(), "rejected": response()} for prompt in prompts(count)]
