"""Find a task's phases in successful episodes. Axes: S states with latents of Z numbers; P phases of M targets."""

from __future__ import annotations

import warnings
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import scipy  # its parts load on first use, and would otherwise slow every start

from jaxpo.control.trajectories import Trajectories

from .settings import Guidance

if TYPE_CHECKING:
    from jaxtyping import Float, Int

_COMPONENTS, _CLUSTERS_PER_PHASE = 8, 5
_NEAR_PERCENTILE = 70.0
_FAR = 1e4  # where unused targets stand, beyond the reach of the soft minimum


class Phases(NamedTuple):
    """The targets of each phase in order, the band of distances in which it guides, and the distance that is near.

    `near` is None for LPB, which has no next phase, and in a checkpoint of release 0.1, whose round ends as it began.
    """

    targets: Float[np.ndarray, "P M Z"]
    low: Float[np.ndarray, " P"]
    high: Float[np.ndarray, " P"]
    near: Float[np.ndarray, " P"] | None = None


def discover(
    latents: Float[np.ndarray, "S Z"], episodes: Trajectories, count: int, rng: np.random.Generator
) -> Int[np.ndarray, " S"]:
    """Each state's phase: clusters of states and their motion, ordered by mean time and merged into equal shares.

    A phase may come out empty, and then the later ones move up.
    """
    states = np.arange(len(latents))
    moving = states - (episodes.left == 0)  # an episode's last state keeps the motion that led to it
    features = np.concatenate([_components(latents), _components(latents[moving + 1] - latents[moving])], axis=1)
    cluster = _clusters(features, count * _CLUSTERS_PER_PHASE, rng)
    sizes = np.bincount(cluster)
    order = np.argsort(np.bincount(cluster, episodes.time / (episodes.time + episodes.left)) / sizes)
    phase_of = np.empty(len(sizes), int)
    phase_of[order] = (np.cumsum(sizes[order]) - sizes[order] / 2) * count // len(states)
    return np.unique(phase_of[cluster], return_inverse=True)[1]


def summarise(
    latents: Float[np.ndarray, "S Z"],
    phase: Int[np.ndarray, " S"],
    episode: Int[np.ndarray, " S"],
    size: int,
    settings: Guidance,
    rng: np.random.Generator,
) -> Phases:
    """Up to `size` of each phase's states as its targets, and its band."""
    targets, bands = np.full((phase.max() + 1, size, latents.shape[1]), _FAR, np.float32), []
    near_percentile = _NEAR_PERCENTILE if settings.near_percentile is None else settings.near_percentile
    for number in range(len(targets)):
        own = np.flatnonzero(phase == number)
        chosen = rng.permutation(own)[:size]
        targets[number, : len(chosen)] = latents[chosen]
        # A new episode has no targets on its own path. Counting those would put the band below all that it reaches.
        is_other = episode[own, None] != episode[chosen]
        squared = scipy.spatial.distance.cdist(latents[own], latents[chosen], "sqeuclidean")
        scores = np.where(is_other | ~is_other.any(1)[:, None], -squared / settings.softness, -np.inf)
        distances = -settings.softness * scipy.special.logsumexp(scores, axis=1)
        bands.append(np.percentile(distances, [settings.band_low, settings.band_high, near_percentile]))
    low, high, near = np.array(bands, np.float32).T
    low[:], high[:] = low if settings.has_lower_gate else -np.inf, high if settings.has_upper_gate else np.inf
    return Phases(targets, low, high, near if settings.guidance == "phase" else None)


def _components(values: Float[np.ndarray, "S Z"]) -> Float[np.ndarray, "S C"]:
    """The leading principal components, with a total variance of 1."""
    centred = values.astype(float) - values.mean(0)
    found = centred @ np.linalg.eigh(centred.T @ centred)[1][:, -_COMPONENTS:]
    return found / (np.sqrt(found.var(0).sum()) or 1)


def _clusters(values: Float[np.ndarray, "S C"], count: int, rng: np.random.Generator) -> Int[np.ndarray, " S"]:
    with warnings.catch_warnings(action="ignore"):  # of clusters that come out empty, which are dropped
        most = min(count, len(np.unique(values, axis=0)))
        found = scipy.cluster.vq.kmeans2(values, most, 20, minit="++", seed=rng)[1]
    return np.unique(found, return_inverse=True)[1]
