"""What AgentBench's two environments share: where their files lie, and splits that keep related tasks together."""

import hashlib
import json
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from jaxpo.benchmarks import files
from jaxpo.data import Row

Keys = Callable[[Row], list[Any]]  # tasks that have a key in common are related


def downloaded(relative: str, instead: str | None = None) -> Path:
    how = f"It is data/{relative} in https://github.com/THUDM/AgentBench."
    if instead:
        how += f" (benchmark:{instead} does without it.)"
    return files.downloaded(f"agentbench/{relative}", how)


def training_split(training: Iterable[Row], test: Sequence[Row], split: str, keys: Keys) -> list[Row]:
    """A tenth of the training tasks are for validation. Those that share a key with a test task are in neither."""
    taken = {_digest(key) for row in test for key in keys(row)}
    rows = [row for row in training if taken.isdisjoint(map(_digest, keys(row)))]
    return _split(rows, split, keys, ["validation", *["train"] * 9])


def resplit(rows: Sequence[Row], split: str, keys: Keys) -> list[Row]:
    return _split(rows, split, keys, ["validation", "test", "train", "train", "train"])


def _split(rows: Sequence[Row], split: str, keys: Keys, shares: Sequence[str]) -> list[Row]:
    """Each family of related tasks goes whole to one of the shares, chosen by the least of its keys' digests."""
    parents: dict[int, int] = {}

    def least(digest: int) -> int:
        while parents.setdefault(digest, digest) != digest:
            digest = parents[digest]
        return digest

    digests = [list(map(_digest, keys(row))) for row in rows]
    for own in digests:
        roots = set(map(least, own))
        parents.update(dict.fromkeys(roots, min(roots)))
    return [row for row, own in zip(rows, digests, strict=True) if shares[least(own[0]) % len(shares)] == split]


def _digest(key: Any) -> int:
    return int.from_bytes(hashlib.sha256(json.dumps(key).encode()).digest()[:8])
