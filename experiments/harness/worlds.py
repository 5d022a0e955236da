"""A household in which what goes wrong depends on the task type, so that no one patch suits every packet."""

import dataclasses
from typing import Any

import jaxpo
from jaxpo.envs import household

# For each thing, a verb that the agent learnt and the word that this house wants instead.
WORDS = {
    "egg": ("take", "lift"),
    "cup": ("take", "grab"),
    "pen": ("put", "drop"),
    "key": ("put", "hang"),
    "hat": ("go", "walk"),
    "mug": ("take", "hold"),
    "pot": ("put", "rest"),
    "fig": ("take", "pick"),
}


def dialect(*, turns: int = 6) -> jaxpo.Environment:
    """Eight of the ten things have a verb of their own. The usual one fails, and the complaint names the right one."""
    world = household(turns=turns)

    def step(house: Any, action: str) -> tuple[Any, jaxpo.Feedback]:
        usual, wanted = WORDS.get(house.thing, ("", ""))
        verb, _, rest = action.partition(" ")
        if usual and verb == usual:
            return house, jaxpo.Feedback(f"{wanted}?", valid=False)
        return world.step(house, f"{usual} {rest}" if usual and verb == wanted else action)

    return dataclasses.replace(world, step=step, expert=None)
