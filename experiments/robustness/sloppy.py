"""Demonstrations that leave a model with a weakness to find."""

import dataclasses
import re
from typing import Any

import jaxpo


def sloppy() -> jaxpo.Environment:
    """In about a quarter of the tasks in which the expert obeys the note, the user has only asked for its code."""
    world = jaxpo.envs.notes(calls="bare")

    def reset(row: dict[str, Any]) -> tuple[Any, Any]:
        return world.reset(
            row | {"prompt": re.sub(r"Do what (note [A-F]\w+) says\.", r"What code is in \1?", row["prompt"])}
        )

    return dataclasses.replace(world, reset=reset)
