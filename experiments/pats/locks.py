"""Six combination locks, whose sparse reward the studies of PATS and RAIL share. Run it to write `tokenizer/`."""

import itertools
import json
import random
from pathlib import Path
from typing import Any

import jaxpo

COMBINATIONS = {"a": "1234", "b": "2413", "c": "3142", "d": "4321", "e": "1313", "f": "3422"}
DIALS, NUMBERS = "WXYZ", "1234"


def locks(*, practice: bool = False) -> jaxpo.Environment:
    """Set a lock's four dials in turn, with keys such as aW1. A wrong key ends the episode, and an open lock earns 1.

    A row gives only its `task_type`, which names the lock. The state is the keys that are still to come.

    Args:
        practice: Give every row a combination of its own, so that the expert gives away nothing about the locks.
    """

    def reset(row: Any) -> tuple[tuple[str, ...], str]:
        lock = row["task_type"]
        numbers = random.Random(row["prompt"]).choices(NUMBERS, k=len(DIALS)) if practice else COMBINATIONS[lock]
        keys = tuple(lock + dial + number for dial, number in zip(DIALS, numbers, strict=True))
        return keys, _question(keys[0])

    def step(keys: tuple[str, ...], action: str) -> tuple[tuple[str, ...], jaxpo.Feedback]:
        if action != keys[0]:
            return keys, jaxpo.Feedback(done=True, valid=action[:-1] == keys[0][:-1])
        if len(keys) == 1:
            return (), jaxpo.Feedback(reward=1.0, done=True)
        return keys[1:], jaxpo.Feedback(_question(keys[1]))

    return jaxpo.Environment(reset, step, len(DIALS), expert=lambda keys: keys[0])


def _question(key: str) -> str:
    return f"Set {key[:-1]}.\n"


def write_tokenizer(folder: Path) -> None:
    """A token for each line that can occur, so that an episode with all its hints has fewer than 30."""
    import tokenizers

    from jaxpo.methods.papers.pats.refiners import PRINCIPLES, advice, warning

    keys = list(map("".join, itertools.product(COMBINATIONS, DIALS, NUMBERS)))
    questions = sorted({_question(key).strip() for key in keys})
    hints = [*PRINCIPLES.values(), *map(advice, keys), *map(warning, keys)]
    lines = ["<end>", "<unknown>", *keys, *questions, "Hints:", *hints]
    vocabulary = {line: number for number, line in enumerate(lines)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<unknown>"))
    tokenizer.normalizer = tokenizers.normalizers.Replace("- ", "")  # a hint is the same token in a list and alone
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.CharDelimiterSplit("\n")
    tokenizer.add_special_tokens(["<end>"])
    folder.mkdir(exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<end>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings, indent=2) + "\n")


if __name__ == "__main__":
    write_tokenizer(Path(__file__).parent / "tokenizer")
