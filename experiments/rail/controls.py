"""The controls of the RAIL study: branching by a fixed rule, in the environment of `../pats/locks.py`."""

from collections.abc import Sequence
from typing import Literal

import jaxpo
from jaxpo.methods import grpo


def branch(base: jaxpo.Method = grpo, *, at: Literal["furthest", "start"] = "furthest", count: int = 8) -> jaxpo.Method:
    """Add continuations to every group.

    Args:
        base: The method whose groups are extended.
        at: The furthest state that the group reached is the best place in a lock. The start is no place at all.
        count: How many to add.
    """
    group_size = base.slots["collect"].group_size

    def collect(tasks: Sequence[jaxpo.Task], ctx: jaxpo.Context) -> list[jaxpo.Episode]:
        episodes, points = ctx.score(ctx.sample(tasks, group_size)), []
        for group in jaxpo.by_group(episodes).values():
            longest = max(group, key=lambda episode: len(episode.turns))
            points.append((longest, len(longest.turns) - 1 if at == "furthest" else 0, 0))
        return episodes + ctx.branch(points, count)

    return base.with_slots(collect=collect)
