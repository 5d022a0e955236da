"""The order of the data, as a pure function of the seed and the step: resuming needs no iterator state."""

import dataclasses
import functools
from collections.abc import Sequence

import numpy as np

from jaxpo.data.sources import Task
from jaxpo.data.store import Store


def tasks_for_step(tasks: Sequence[Task], batch_size: int, seed: int, step: int, stream: int = 0) -> list[Task]:
    """The batch of a step (the first is 1). It is always full, wrapping into the next shuffled epoch.

    Each stream has an order of its own, and ids that no other stream has.
    """
    batch, sources, weights = [], [tasks], [1.0]
    if isinstance(tasks, Store) and tasks.weights:
        sources, weights = list(tasks.by_source().values()), list(tasks.weights.values())
    for position in range((step - 1) * batch_size, step * batch_size):
        source, drawn = _source_at(position, weights)
        epoch, index = divmod(drawn, len(sources[source]))
        task = sources[source][_shuffled(len(sources[source]), seed, epoch, stream + (source << 24))[index]]
        batch.append(dataclasses.replace(task, id=position + (stream << 40)))
    return batch


def _source_at(position: int, weights: Sequence[float]) -> tuple[int, int]:
    """Which source gives the row at this position of the stream, and how many it has given before.

    A source's nth row is due at the time (n + 1/2) / weight, so every stretch of the stream keeps to the weights.
    """
    counts = [max(int(position * weight) - len(weights) - 1, 0) for weight in weights]
    while True:
        source = min(range(len(weights)), key=lambda own: (counts[own] + 0.5) / weights[own])
        if sum(counts) == position:
            return source, counts[source]
        counts[source] += 1


@functools.lru_cache(maxsize=32)
def _shuffled(size: int, seed: int, epoch: int, stream: int) -> np.ndarray:
    # RandomState's stream is frozen across NumPy releases, so a run resumes in the same order after an upgrade.
    return np.random.RandomState([seed, epoch, stream] if stream else [seed, epoch]).permutation(size)
