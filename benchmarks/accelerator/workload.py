"""The models and batches of the accelerator check, at real and at toy sizes. Importing it starts no library."""

import random
import string
from typing import Any, NamedTuple

_QWEN3 = {
    "model_type": "qwen3",
    "architectures": ["Qwen3ForCausalLM"],
    "vocab_size": 151936,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 40960,
    "rms_norm_eps": 1e-6,
    "rope_theta": 1000000,
}


def _qwen3(width: int, mlp: int, depth: int, heads: int, tied: bool) -> dict[str, Any]:
    sizes = {"hidden_size": width, "intermediate_size": mlp, "num_hidden_layers": depth, "num_attention_heads": heads}
    return _QWEN3 | sizes | {"tie_word_embeddings": tied}


# Each one's config.json.
MODELS = {
    "Qwen3-0.6B": _qwen3(1024, 3072, 28, 16, tied=True),
    "Qwen3-1.7B": _qwen3(2048, 6144, 28, 16, tied=True),
    "Qwen3-8B": _qwen3(4096, 12288, 36, 32, tied=False),
    "toy": _qwen3(32, 64, 2, 4, tied=True) | {"vocab_size": 320, "num_key_value_heads": 2, "head_dim": 16},
}
LEARNING_RATE, LORA_RANK = 1e-6, 16


class Sizes(NamedTuple):
    small: str  # the model that is compared with transformers, and resumed
    main: str  # the one that is timed
    large: str  # the one with an adapter
    prompts: int
    group_size: int
    prompt_tokens: int
    new_tokens: int
    timed_steps: int
    matrix_side: int


REAL = Sizes("Qwen3-0.6B", "Qwen3-1.7B", "Qwen3-8B", 16, 8, 512, 512, 3, 8192)
TOY = Sizes("toy", "toy", "toy", 2, 2, 160, 64, 1, 256)


def prompts(sizes: Sizes) -> list[str]:
    """The models have the byte tokenizer, so each letter is a token."""
    rng = random.Random(0)
    return ["".join(rng.choices(string.ascii_letters, k=sizes.prompt_tokens)) for _ in range(sizes.prompts)]


def odd_share(completion_ids: list[int]) -> float:
    """A reward that varies within a group even for random weights."""
    return sum(token % 2 for token in completion_ids) / len(completion_ids)


class Answer(NamedTuple):
    group: int
    prompt: list[int]
    completion: list[int]
    advantage: float


def uneven_answers(sizes: Sizes) -> list[Answer]:
    """Two groups of four, of uneven lengths, from the whole vocabulary and with repeated tokens."""
    rng = random.Random(1)
    tokens = rng.sample(range(MODELS[sizes.small]["vocab_size"]), 200)

    def text(most: int) -> list[int]:
        return rng.choices(tokens, k=rng.randint(most // 4, most))

    answers = []
    for group in range(2):
        prompt = text(sizes.prompt_tokens)
        answers += [Answer(group, prompt, text(sizes.new_tokens), rng.gauss(0, 1)) for _ in range(4)]
    return answers
