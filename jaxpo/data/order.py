"""The order of the data, as a pure function of the seed and the step: resuming needs no iterator state."""

import dataclasses
import functools
from collections.abc import Sequence

import numpy as np

from jaxpo.data.sources import Task


def tasks_for_step(tasks: Sequence[Task], batch_size: int, seed: int, step: int) -> list[Task]:
    """The batch of a step (the first is 1). It is always full, wrapping into the next shuffled epoch."""
    batch = []
    for position in range((step - 1) * batch_size, step * batch_size):
        epoch, index = divmod(position, len(tasks))
        batch.append(dataclasses.replace(tasks[_shuffled(len(tasks), seed, epoch)[index]], id=position))
    return batch


@functools.lru_cache(maxsize=2)
def _shuffled(size: int, seed: int, epoch: int) -> np.ndarray:
    # RandomState's stream is frozen across NumPy releases, so a run resumes in the same order after an upgrade.
    return np.random.RandomState([seed, epoch]).permutation(size)
