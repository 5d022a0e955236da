"""The state that a run carries on from, which may be behind a damaged checkpoint."""

import logging
from collections.abc import Sequence
from pathlib import Path

import jax
from jax.sharding import Mesh

from jaxpo.errors import InputError
from jaxpo.runs import checkpoint, folder
from jaxpo.runs.procedure import State
from jaxpo.runs.rescue import Progress

logger = logging.getLogger("jaxpo")


def restore_newest(path: Path, steps: Sequence[int], fresh: State, mesh: Mesh) -> Progress:
    """From the newest checkpoint that can be read. Later ones are set aside, but only once that has worked."""

    def released(array: jax.Array) -> jax.ShapeDtypeStruct:
        """Two copies of the weights and the optimizer's state may not fit."""
        like = jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=array.sharding)
        array.delete()
        return like

    params, opt_state = jax.tree.map(released, (fresh.learner.params, fresh.learner.opt_state))
    like = fresh.learner._replace(params=params, opt_state=opt_state)
    problems: dict[int, str] = {}
    for step in reversed(steps):
        try:
            learner, slots, log_sizes = checkpoint.restore(path, step, like, mesh)
            break
        except checkpoint.Unreadable as error:
            if step == steps[0] or not checkpoint.can_set_aside(path):
                raise InputError(" ".join([*problems.values(), str(error)])) from error
            problems[step] = error.problem
    for later, problem in problems.items():
        folder.mark_unfinished(path)
        moved = checkpoint.set_aside(path, later)
        logger.warning("%s It is now %s, and the run goes back to step %d.", problem, moved.name, step)
    sampled_tokens, is_evaluated = checkpoint.sampled_tokens(path, step), checkpoint.is_evaluated(path, step)
    return Progress(step, State(learner, slots), log_sizes, sampled_tokens, is_evaluated)
