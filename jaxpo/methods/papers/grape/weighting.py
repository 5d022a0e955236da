"""From the scores of a rubric's items to one reward."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from jaxtyping import Float


def weighted_reward(score: Float[np.ndarray, "G J"], weight: Float[np.ndarray, " J"]) -> Float[np.ndarray, " G"]:
    """`R_i = sum_j w_j s_ij / sum_j w_j` for the G episodes of one group. `w_j` is importance times confidence.

    A NaN score is a failed judgement. It takes the group's lowest score for the item, so that breaking the judge gains
    nothing. An item with no scores at all is left out, and an episode with no weighted score of its own gets NaN.
    """
    known = ~np.isnan(score) & (weight > 0)
    kept = known.any(axis=0)
    if not kept.any():
        return np.full(len(score), np.nan)
    score, share = score[:, kept], weight[kept] / weight[kept].sum()
    reward = (np.where(np.isnan(score), np.nanmin(score, axis=0), score) * share).sum(axis=1)
    return np.where(known.any(axis=1), reward, np.nan)
