"""Environments for tests."""

import dataclasses

import jaxpo


def echo(*, turns: int = 3):
    """Even a random model gets uneven rewards, observations and numbers of turns. The state is the actions so far."""

    def step(actions, action):
        total = sum(action.encode())
        feedback = jaxpo.Feedback("<" + "ab" * (total % 13) + ">", total % 5 / 10, done=total % 4 == 0)
        return (*actions, action), feedback

    return jaxpo.Environment(
        lambda row: ((), row["prompt"]), step, turns, expert=lambda actions: "x" * (len(actions) + 1)
    )


def fussy():
    """`echo`, in which half of all actions are invalid, so that PATS has something to write about."""
    world = echo()

    def step(actions, action):
        actions, feedback = world.step(actions, action)
        return actions, dataclasses.replace(feedback, valid=sum(action.encode()) % 2 == 0)

    return dataclasses.replace(world, step=step)
