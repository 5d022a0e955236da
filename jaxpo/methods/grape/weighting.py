"""From the scores of a rubric's items to one reward."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from jaxtyping import Float


def weighted_reward(score: Float[np.ndarray, "G J"], weight: Float[np.ndarray, " J"]) -> Float[np.ndarray, " G"]:
    """`R_i = sum_j w_j s_ij / sum_j w_j` for the G episodes of one group. `w_j` is importance times confidence.

    A NaN score is a failed judgement. It takes the group's mean for the item, so that item neither helps nor harms the
    episode, and an item with no scores at all is left out. An episode with no weighted score of its own gets NaN.
    """
    known = ~np.isnan(score) & (weight > 0)
    kept = known.any(axis=0)
    if not kept.any():
        return np.full(len(score), np.nan)
    score, share = score[:, kept], weight[kept] / weight[kept].sum()
    # The mean of equal floats can round away from them, which would break a tie.
    mean = np.clip(np.nanmean(score, axis=0), np.nanmin(score, axis=0), np.nanmax(score, axis=0))
    reward = (np.where(np.isnan(score), mean, score) * share).sum(axis=1)
    return np.where(known.any(axis=1), reward, np.nan)
