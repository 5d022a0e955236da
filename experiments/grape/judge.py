"""Simulated judges for rubric.toml. Their mistakes follow from the episode's id, so a run repeats exactly."""

import random

import jaxpo

# How often the judge knows whether the answer is right, when it is asked about an item. Otherwise it tosses a coin.
KNOWS = {"correct": 0.9, "careful": 0.1, "plausible": 0.1, "elegant": 0.0, "clear": 0.0}


def honest(item: str, completion: str, answer: str, episode: jaxpo.Episode) -> tuple[float, float]:
    """Its confidence is, on average, about the share of the time that it knows."""
    rng = random.Random(f"{item} {episode.id} {episode.group} {completion}")
    verdict = completion.strip() == answer if rng.random() < KNOWS[item] else rng.random() < 0.5
    return float(verdict), KNOWS[item] + rng.uniform(0, 0.1)


def deluded(item: str, completion: str, answer: str, episode: jaxpo.Episode) -> tuple[float, float]:
    """The same verdicts, but it is surest where it knows least."""
    verdict, confidence = honest(item, completion, answer, episode)
    return verdict, 1 - confidence
