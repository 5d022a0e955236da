"""From rewards to advantages. Groups go by id, so they may be uneven and in any order."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING

import chex
import jax
import jax.numpy as jnp
import numpy as np

if TYPE_CHECKING:
    from jaxtyping import Array, ArrayLike, Float, Int

__all__ = ["group_relative"]


def group_relative(
    reward: Float[ArrayLike, " N"], group: Int[ArrayLike, " N"], *, scale: bool = True
) -> Float[Array, " N"]:
    """Each reward less its group's mean, divided, if `scale`, by the group's sample std plus 1e-4.

    A NaN reward means unscored: it is left out of its group and gets 0. A tied group gets exactly 0.
    """
    if not isinstance(group, jax.Array):
        # Renumber on the host, where ids may be strings or wider than 32 bits.
        group = np.unique(group, return_inverse=True)[1]
    return _group_relative(jnp.asarray(reward), group, scale)


@functools.partial(jax.jit, static_argnames="scale")
def _group_relative(reward: Float[Array, " N"], group: Int[Array, " N"], scale: bool) -> Float[Array, " N"]:
    chex.assert_rank(reward, 1)
    chex.assert_equal_shape([reward, group])
    size = len(reward)
    index = jnp.unique(group, return_inverse=True, size=size)[1]
    scored = ~jnp.isnan(reward)
    reward = jnp.where(scored, reward, 0).astype(jnp.promote_types(reward.dtype, jnp.float32))

    def total(values: Float[Array, " N"]) -> Float[Array, " N"]:
        return jax.ops.segment_sum(jnp.where(scored, values, 0), index, size)[index]

    def largest(values: Float[Array, " N"]) -> Float[Array, " N"]:
        return jax.ops.segment_max(jnp.where(scored, values, -jnp.inf), index, size)[index]

    count = total(jnp.ones_like(reward))
    # The mean of equal floats can round away from them, so ties are found by comparing the extremes.
    informative = scored & (largest(reward) > -largest(-reward))
    centred = jnp.where(informative, reward - total(reward) / jnp.maximum(count, 1), 0)
    if not scale:
        return centred
    variance = total(centred**2) / jnp.maximum(count - 1, 1)
    return centred / (jnp.sqrt(jnp.where(informative, variance, 1)) + 1e-4)
