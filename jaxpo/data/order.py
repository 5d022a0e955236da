"""The order of the data, as a pure function of the seed and the step: resuming needs no iterator state."""

import dataclasses
import functools
from collections.abc import Sequence

import numpy as np

from jaxpo.data.sources import Task


def tasks_for_step(tasks: Sequence[Task], batch_size: int, seed: int, step: int, stream: int = 0) -> list[Task]:
    """The batch of a step (the first is 1). It is always full, wrapping into the next shuffled epoch.

    Each stream has an order of its own, and ids that no other stream has.
    """
    batch = []
    for position in range((step - 1) * batch_size, step * batch_size):
        epoch, index = divmod(position, len(tasks))
        task = tasks[_shuffled(len(tasks), seed, epoch, stream)[index]]
        batch.append(dataclasses.replace(task, id=position + (stream << 40)))
    return batch


@functools.lru_cache(maxsize=32)
def _shuffled(size: int, seed: int, epoch: int, stream: int) -> np.ndarray:
    # RandomState's stream is frozen across NumPy releases, so a run resumes in the same order after an upgrade.
    return np.random.RandomState([seed, epoch, stream] if stream else [seed, epoch]).permutation(size)
